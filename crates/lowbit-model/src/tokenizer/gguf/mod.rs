//! A tokenizer as a GGUF file's `tokenizer.*` keys.
//!
//! The standard keys are read as llama.cpp reads them. Where that would not give a folder's tokenizer back, the writer
//! adds one of our own keys, which the reader prefers, and says what llama.cpp will do differently.

mod attributes;
#[cfg(test)]
mod llama_cpp;
pub(super) mod patterns;
mod read;
pub(super) mod splits;
mod write;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
const BOS: &str = "tokenizer.ggml.bos_token_id";
const EOS: &str = "tokenizer.ggml.eos_token_id";
const EOT: &str = "tokenizer.ggml.eot_token_id";
const EOM: &str = "tokenizer.ggml.eom_token_id";
const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
const SEPARATOR: &str = "tokenizer.ggml.seperator_token_id"; // llama.cpp's spelling
const MASK: &str = "tokenizer.ggml.mask_token_id";
const PADDING: &str = "tokenizer.ggml.padding_token_id";
/// The default template. A named one has its name after this and a dot.
const TEMPLATE: &str = "tokenizer.chat_template";
const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

/// The special tokens that have both a name in templates and a key.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", BOS), ("eos_token", EOS), ("unk_token", UNKNOWN), ("pad_token", PADDING)];

/// Our own keys. Each holds JSON, in the form of `tokenizer.json` where that has one.
mod extra {
    pub const PREFIX: &str = "tokenizer.lowbit.";
    /// A whole model, if `TOKENS` and `MERGES` cannot hold it.
    pub const MODEL: &str = "tokenizer.lowbit.model";
    /// The settings of a BPE model over `TOKENS` and `MERGES`.
    pub const BPE: &str = "tokenizer.lowbit.bpe";
    pub const NORMALIZER: &str = "tokenizer.lowbit.normalizer";
    pub const PRE_TOKENIZER: &str = "tokenizer.lowbit.pre_tokenizer";
    pub const DECODER: &str = "tokenizer.lowbit.decoder";
    pub const ADDED_TOKENS: &str = "tokenizer.lowbit.added_tokens";
    pub const SPLIT_SPECIAL_TOKENS: &str = "tokenizer.lowbit.split_special_tokens";
    pub const SPECIAL_TOKENS: &str = "tokenizer.lowbit.special_tokens";
    /// The ids before a text, and those after it.
    pub const AFFIXES: &str = "tokenizer.lowbit.affixes";
    /// The ids that end a reply, beside EOS.
    pub const ENDS: &str = "tokenizer.lowbit.end_token_ids";
    pub const CHAT_ADDS_BOS: &str = "tokenizer.lowbit.chat_adds_bos";
}

/// The values of `MODEL`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// `gpt2`: BPE over bytes, in the words that `PRE` cuts.
    ByteLevel,
    /// `llama`: pieces of characters with `▁` for a space, merged by their scores.
    SentencePiece,
    /// `gemma4`: the same pieces, merged by a list.
    Gemma4,
}

/// The values of `TOKEN_TYPES`.
#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    /// Found by its spelling in any text, and printed.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl TokenType {
    fn from_number(number: i32) -> Self {
        let types = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Byte];
        types.into_iter().find(|&known| known as i32 == number).unwrap_or(Self::Unused)
    }
}

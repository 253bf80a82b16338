//! What llama.cpp makes of each token of a GGUF vocabulary. It goes by spelling as well as by the stated types and ids,
//! because converters have often got those wrong.

use std::collections::BTreeSet;

use lowbit_formats::gguf::{Metadata, Strings};
use tokenizers::AddedToken;

use super::{TOKEN_TYPES, TokenType};
use crate::{Error, Result};

/// Tokens that end generation and are control tokens, whatever the file says.
const ENDS: &[&str] = &[
    "</s>",
    "<EOT>",
    "_<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

/// A marker for filling in the middle of code. If the file has no id for it, a token of these spellings is taken for
/// it, and is a control token.
struct FimMarker {
    /// Each is `tokenizer.ggml.NAME_token_id`.
    keys: &'static [&'static str],
    /// Apart by spaces.
    spellings: &'static str,
    ends: bool,
}

const FIM_MARKERS: [FimMarker; 6] = [
    FimMarker {
        keys: &["fim_pre", "prefix"],
        spellings: "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        ends: false,
    },
    FimMarker {
        keys: &["fim_suf", "suffix"],
        spellings: "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        ends: false,
    },
    FimMarker {
        keys: &["fim_mid", "middle"],
        spellings: "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        ends: false,
    },
    FimMarker { keys: &["fim_pad"], spellings: "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]", ends: true },
    FimMarker { keys: &["fim_rep"], spellings: "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>", ends: true },
    FimMarker { keys: &["fim_sep"], spellings: "<|file_sep|>", ends: true },
];

/// The tokens that structure a reply in OpenAI's harmony format, and are printed so that it can be parsed.
const HARMONY: [&str; 4] = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"];

pub(super) struct Attributes {
    pub added: Vec<AddedToken>,
    pub unused: BTreeSet<u32>,
    pub ends: BTreeSet<u32>,
}

impl Attributes {
    /// `ends` are the ids that the file states for EOS, EOT and EOM.
    pub fn read(
        metadata: &Metadata,
        tokens: &Strings,
        id_of: impl Fn(&str) -> Option<u32>,
        mut ends: BTreeSet<u32>,
    ) -> Result<Self> {
        let count = tokens.iter().len();
        let mut types = match metadata.optional::<&[i32]>(TOKEN_TYPES)? {
            Some(types) => one_each(TOKEN_TYPES, types, count)?.iter().map(|&n| TokenType::from_number(n)).collect(),
            None => vec![TokenType::Normal; count],
        };
        let mut retype = |id: u32, new: TokenType| types[id as usize] = new;

        for marker in FIM_MARKERS {
            let stated = |key| metadata.optional::<u32>(&format!("tokenizer.ggml.{key}_token_id")).ok().flatten();
            let id =
                marker.keys.iter().find_map(stated).filter(|&id| (id as usize) < count).or_else(|| {
                    marker.spellings.split(' ').find_map(&id_of).inspect(|&id| retype(id, TokenType::Control))
                });
            ends.extend(id.filter(|_| marker.ends));
        }
        for id in ENDS.iter().copied().filter_map(&id_of) {
            retype(id, TokenType::Control);
            ends.insert(id);
        }
        HARMONY.into_iter().filter_map(&id_of).for_each(|id| retype(id, TokenType::UserDefined));

        let has_any = |spellings: &[&str]| spellings.iter().any(|spelling| id_of(spelling).is_some());
        // In harmony, `<|end|>` only closes a part of the reply. In Gemma 4 and PLaMo, `</s>` is an HTML tag.
        let is_harmony = has_any(&["<|call|>", "<|calls|>"]) && has_any(&["<|return|>", "<|flush|>"]);
        let s_is_text = has_any(&["<|tool_response>", "<|plamo:eos|>"]);
        for (applies, spelling, new) in
            [(is_harmony, "<|end|>", TokenType::UserDefined), (s_is_text, "</s>", TokenType::Normal)]
        {
            if let Some(id) = id_of(spelling).filter(|_| applies) {
                retype(id, new);
                ends.remove(&id);
            }
        }

        // Phi-3's added tokens swallow the white space after them, which GGUF has no key for.
        let name = metadata.optional::<&str>("general.name").ok().flatten().unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let mut attributes = Self { added: Vec::new(), unused: BTreeSet::new(), ends };
        for ((id, spelling), token_type) in (0..).zip(tokens.iter()).zip(types) {
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&spelling);
            let added = |special| AddedToken::from(spelling, special).normalized(false).rstrip(rstrip);
            match token_type {
                TokenType::Control | TokenType::Unknown => attributes.added.push(added(true)),
                TokenType::UserDefined => attributes.added.push(added(false)),
                TokenType::Unused => _ = attributes.unused.insert(id),
                TokenType::Normal | TokenType::Byte => {}
            }
        }
        Ok(attributes)
    }
}

/// The entry of `values` for each token.
pub(super) fn one_each<'a, T>(key: &str, values: &'a [T], tokens: usize) -> Result<&'a [T]> {
    values
        .get(..tokens)
        .ok_or_else(|| Error::Invalid(format!("{key} has {} entries for {tokens} tokens", values.len())))
}

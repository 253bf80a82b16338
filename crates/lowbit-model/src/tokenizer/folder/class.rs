//! The tokenizer classes of `transformers` that take only the vocabulary and the merges from `tokenizer.json`, and
//! bring their own normalizer and pre-tokenizer.

use serde_json::Value;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::Result;
use crate::tokenizer::gguf::splits;
use crate::tokenizer::guard::invalid;
use crate::tokenizer::pipeline::{is_byte_level, pre_tokenizer_steps};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Gpt2,
    Llama,
    Qwen2,
    /// The file is used as it is.
    Generic,
}

impl Class {
    /// The class that `AutoTokenizer` picks.
    pub fn of(settings: &Value, config: &Value) -> Self {
        let stated = settings["tokenizer_class"].as_str().or(config["tokenizer_class"].as_str());
        let name = match (config["model_type"].as_str().unwrap_or_default(), stated) {
            // For these types it does not believe the folder.
            ("qwen2", _) => "Qwen2Tokenizer",
            ("granite" | "granitemoe" | "granitemoehybrid" | "mistral" | "mixtral", _) => "",
            (_, Some(stated)) => stated.trim_end_matches("Fast"),
            ("gpt2", None) => "GPT2Tokenizer",
            ("qwen3" | "qwen3_moe", None) => "Qwen2Tokenizer",
            (_, None) => "",
        };
        match name {
            "GPT2Tokenizer" => Self::Gpt2,
            "LlamaTokenizer" => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            _ => Self::Generic,
        }
    }

    /// The special tokens that it has unless the folder names others.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Generic => &[],
        }
    }

    /// Gives `tokenizer` the class's own stages.
    ///
    /// Unlike `transformers`, we keep the file's where the class is plainly not the model's: where it spells tokens in
    /// another alphabet, and where `GPT2Tokenizer` is named beside a split of the file's own, as in SmolLM2. There the
    /// class would give tokens that the model was not trained on.
    pub fn rebuild(self, tokenizer: &mut Tokenizer, settings: &Value) -> Result<()> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return Ok(()) };
        let prefix_space = settings["add_prefix_space"].as_bool();
        let steps = pre_tokenizer_steps(tokenizer);
        let (normalizer, pre_tokenizer): (Option<NormalizerWrapper>, PreTokenizerWrapper) = match self {
            Self::Gpt2 if matches!(steps, [PreTokenizerWrapper::ByteLevel(_)]) => {
                (None, ByteLevel::new(prefix_space.unwrap_or(false), true, true).into())
            }
            Self::Qwen2 if is_byte_level(tokenizer) => {
                (Some(NFC.into()), splits::pre_tokenizer(&[splits::QWEN2], prefix_space.unwrap_or(false))?)
            }
            Self::Llama if model.byte_fallback => {
                let scheme = match (prefix_space, settings["legacy"].as_bool()) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) => PrependScheme::Always,
                    _ => PrependScheme::First,
                };
                (None, Metaspace::new('▁', scheme, false).into())
            }
            _ => return Ok(()),
        };
        if model.ignore_merges {
            let mut model = model.clone();
            model.ignore_merges = false;
            tokenizer.with_model(model);
        }
        tokenizer.with_normalizer(normalizer).map_err(invalid)?.with_pre_tokenizer(Some(pre_tokenizer));
        Ok(())
    }
}

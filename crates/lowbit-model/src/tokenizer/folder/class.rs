//! The tokenizer classes of `transformers` that take only the vocabulary and the merges from `tokenizer.json`, and
//! bring their own normalizer and pre-tokenizer.

use serde_json::Value;
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::Result;
use crate::tokenizer::gguf::patterns::{QWEN2, QWEN35};
use crate::tokenizer::gguf::splits;
use crate::tokenizer::guard::invalid;
use crate::tokenizer::pipeline::{is_byte_level, pre_tokenizer_steps};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    Qwen3_5,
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
            ("granite" | "granitemoe" | "granitemoehybrid" | "granitemoeshared", _) => "",
            ("mistral" | "mixtral" | "phi3", _) => "",
            (_, Some(stated)) => stated.trim_end_matches("Fast"),
            ("gpt2", None) => "GPT2Tokenizer",
            ("gemma3" | "gemma3_text", None) => "GemmaTokenizer",
            ("qwen3" | "qwen3_moe" | "qwen3_next", None) => "Qwen2Tokenizer",
            ("qwen3_5" | "qwen3_5_moe" | "qwen3_5_text" | "qwen4_exp", None) => "Qwen3_5Tokenizer",
            (_, None) => "",
        };
        match name {
            "GemmaTokenizer" => Self::Gemma,
            "GPT2Tokenizer" => Self::Gpt2,
            "LlamaTokenizer" => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen3_5,
            _ => Self::Generic,
        }
    }

    /// The special tokens that it has unless the folder names others.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Generic => &[],
        }
    }

    /// Gives `tokenizer` the class's own stages.
    ///
    /// Unlike `transformers`, we keep the file's where the class is plainly not the model's: where it spells tokens in
    /// another alphabet, where `GPT2Tokenizer` is named beside a split of the file's own, as in SmolLM2, and where
    /// `Qwen2Tokenizer` is named beside Qwen 3.5's. There the class would give tokens that the model was not trained on.
    pub fn rebuild(self, tokenizer: &mut Tokenizer, settings: &Value) -> Result<()> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return Ok(()) };
        let prefix_space = settings["add_prefix_space"].as_bool();
        let steps = pre_tokenizer_steps(tokenizer);
        let (normalizer, pre_tokenizer): (Option<NormalizerWrapper>, Option<PreTokenizerWrapper>) = match self {
            Self::Gpt2 if matches!(steps, [PreTokenizerWrapper::ByteLevel(_)]) => {
                (None, Some(ByteLevel::new(prefix_space.unwrap_or(false), true, true).into()))
            }
            Self::Qwen2 | Self::Qwen3_5 if is_byte_level(tokenizer) => {
                let is_newer = self == Self::Qwen3_5 || splits::patterns_of(steps).is_some_and(|own| own == [QWEN35]);
                let pattern = if is_newer { QWEN35 } else { QWEN2 };
                (Some(NFC.into()), Some(splits::pre_tokenizer(&[pattern], prefix_space.unwrap_or(false))?))
            }
            Self::Gemma if model.byte_fallback => (Some(Replace::new(" ", "▁").map_err(invalid)?.into()), None),
            Self::Llama if model.byte_fallback => {
                let scheme = match (prefix_space, settings["legacy"].as_bool()) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) => PrependScheme::Always,
                    _ => PrependScheme::First,
                };
                (None, Some(Metaspace::new('▁', scheme, false).into()))
            }
            _ => return Ok(()),
        };
        if model.ignore_merges {
            let mut model = model.clone();
            model.ignore_merges = false;
            tokenizer.with_model(model);
        }
        tokenizer.with_normalizer(normalizer).map_err(invalid)?.with_pre_tokenizer(pre_tokenizer);
        Ok(())
    }
}

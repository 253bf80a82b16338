//! The sampling that a model's makers recommend: in a folder's `generation_config.json`, or under llama.cpp's keys.

use std::path::Path;

use lowbit_formats::gguf::Metadata;
use serde::Deserialize;

use crate::Result;
use crate::folder::GENERATION_CONFIG;
use crate::text::read_optional_json;

const TEMPERATURE: &str = "general.sampling.temp";
const TOP_K: &str = "general.sampling.top_k";
const TOP_P: &str = "general.sampling.top_p";
const MIN_P: &str = "general.sampling.min_p";
const REPETITION_PENALTY: &str = "general.sampling.penalty_repeat";
pub(super) const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";

/// The settings of a [`Sampler`](crate::Sampler) that a model's files state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Recommended {
    /// Zero if the model asks not to be sampled.
    pub temperature: Option<f32>,
    /// Zero or less keeps all tokens.
    pub top_k: Option<i32>,
    /// See [`Sampler::new`](crate::Sampler::new).
    pub top_p: Option<f32>,
    /// See [`Sampler::min_p`](crate::Sampler::min_p).
    pub min_p: Option<f32>,
    /// See [`Sampler::repetition_penalty`](crate::Sampler::repetition_penalty).
    pub repetition_penalty: Option<f32>,
}

impl Recommended {
    pub(super) fn from_folder(dir: &Path) -> Result<Self> {
        #[derive(Default, Deserialize)]
        struct GenerationConfig {
            do_sample: Option<bool>,
            #[serde(flatten)]
            settings: Recommended,
        }

        let GenerationConfig { do_sample, mut settings } = read_optional_json(&dir.join(GENERATION_CONFIG))?;
        if do_sample == Some(false) {
            settings.temperature = Some(0.0);
        }
        Ok(settings)
    }

    pub(super) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        Ok(Self {
            temperature: metadata.optional(TEMPERATURE)?,
            top_k: metadata.optional(TOP_K)?,
            top_p: metadata.optional(TOP_P)?,
            min_p: metadata.optional(MIN_P)?,
            repetition_penalty: metadata.optional(REPETITION_PENALTY)?,
        })
    }

    pub(super) fn write_gguf(self, metadata: &mut Metadata) {
        let floats = [
            (TEMPERATURE, self.temperature),
            (TOP_P, self.top_p),
            (MIN_P, self.min_p),
            (REPETITION_PENALTY, self.repetition_penalty),
        ];
        for (key, value) in floats {
            if let Some(value) = value {
                metadata.insert(key, value);
            }
        }
        if let Some(top_k) = self.top_k {
            metadata.insert(TOP_K, top_k);
        }
    }
}

/// The tokens that a folder's model must never draw, such as those that stand for an image.
pub(super) fn suppressed_in_folder(dir: &Path) -> Result<Vec<i32>> {
    #[derive(Default, Deserialize)]
    struct GenerationConfig {
        suppress_tokens: Option<Vec<i32>>,
    }

    Ok(read_optional_json::<GenerationConfig>(&dir.join(GENERATION_CONFIG))?.suppress_tokens.unwrap_or_default())
}

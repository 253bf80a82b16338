//! The keys that a GGUF file has under its architecture's name.

use lowbit_formats::gguf::{self, Metadata};
use serde_json::Value;

use super::{Settings, Source};
use crate::{Error, Result};

pub(super) const ARCHITECTURE: &str = "general.architecture";

/// Keys outside the architecture's that change the result: these make llama.cpp transform the activations.
const UNIMPLEMENTED_PREFIX: &str = "prism.hadamard.";

/// Keys that change nothing when an architecture does not read them.
const IRRELEVANT: [&str; 7] = [
    "vocab_size",
    "attention.head_count",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
];

/// What the keys of a multimodal model's other parts begin with.
const OTHER_PARTS: [&str; 3] = ["vision.", "audio.", "mm."];

/// Keys for what an architecture lacks, with the values that switch it off.
const SWITCHED_OFF: [(&str, &[&str]); 13] = [
    ("attention.causal", &["true"]),
    ("attention.sliding_window", &["0"]),
    ("expert_count", &["0"]),
    ("expert_used_count", &["0"]),
    ("expert_group_count", &["0", "1"]),
    ("expert_group_used_count", &["0", "1"]),
    ("expert_shared_feed_forward_length", &["0"]),
    ("expert_weights_norm", &["true"]),
    ("expert_weights_scale", &["0", "1"]),
    ("nextn_predict_layers", &["0"]),
    ("pooling_type", &["0"]),
    ("rope.scaling.attn_factor", &["1"]),
    ("rope.scaling.type", &["none", "linear"]),
];

impl<'a> Settings<'a> {
    pub fn from_gguf(file: &'a gguf::File, model_type: &'static str, gguf_name: &'static str) -> Self {
        Self::new(Source::Gguf(file), model_type, gguf_name)
    }

    /// The name of a file's architecture, and whether it has experts.
    pub fn gguf_architecture(metadata: &Metadata) -> Result<(&str, bool)> {
        let name: &str = metadata.get(ARCHITECTURE)?;
        let experts: Option<u64> = metadata.optional(&format!("{name}.expert_count"))?;
        Ok((name, experts.is_some_and(|experts| experts > 0)))
    }

    /// A GGUF file's value for a key. It is null if the key is absent, or if these are a folder's settings.
    pub fn stored(&self, gguf_key: &str) -> Value {
        let value = self.gguf().and_then(|file| file.metadata().value(&self.full_key(gguf_key)));
        value.map_or(Value::Null, to_json)
    }

    /// Sets a key for a GGUF file of this model, and so marks it as read.
    pub fn record(&self, gguf_key: &str, value: impl Into<gguf::Value>) {
        self.record.borrow_mut().metadata.insert(self.full_key(gguf_key), value);
    }

    /// Marks keys of a GGUF file as read, which change nothing in this architecture.
    pub fn ignore(&self, gguf_keys: &[&str]) {
        let Some(file) = self.gguf() else { return };
        for key in gguf_keys {
            if let Some(value) = file.metadata().value(&self.full_key(key)) {
                self.record(key, value.clone());
            }
        }
    }

    pub(super) fn full_key(&self, gguf_key: &str) -> String {
        format!("{}.{gguf_key}", self.gguf_name)
    }

    /// Any key that is neither read nor switched off might change the result.
    pub(super) fn refuse_unread(&self, metadata: &Metadata) -> Result<()> {
        let read = &self.record.borrow().metadata;
        let prefix = self.full_key("");
        for (key, value) in metadata.iter().filter(|(key, _)| read.value(key).is_none()) {
            let is_harmless = match key.strip_prefix(&prefix) {
                Some(setting) if OTHER_PARTS.iter().any(|part| setting.starts_with(part)) => true,
                Some(setting) => IRRELEVANT.contains(&setting) || is_switched_off(setting, value),
                None => !key.starts_with(UNIMPLEMENTED_PREFIX),
            };
            if !is_harmless {
                return Err(Error::Unsupported(format!("setting {key} = {value}")));
            }
        }
        Ok(())
    }
}

fn is_switched_off(setting: &str, value: &gguf::Value) -> bool {
    SWITCHED_OFF.iter().any(|(known, off)| *known == setting && off.contains(&value.to_string().as_str()))
}

/// A NaN or an infinity becomes a text, as null would stand for an absent key.
pub(super) fn to_json(value: &gguf::Value) -> Value {
    match value.to_json() {
        Value::Null => value.to_string().into(),
        json => json,
    }
}

//! The `config.json` of a Hugging Face folder.

use serde_json::{Map, Value};

use super::{CONTEXT, Settings, Source};
use crate::{Error, Result};

/// Settings that `transformers` honours in any architecture, with the values that the runner implements, as JSON.
const IMPLEMENTED: [(&str, &[&str]); 6] = [
    ("attention_chunk_size", &[]),
    ("is_causal", &["true"]),
    ("num_kv_shared_layers", &["0"]),
    ("rope_interleaved", &["false"]),
    ("transformers_weights", &["\"model.safetensors\"", "\"model.safetensors.index.json\""]),
    ("use_mrope", &["false"]),
];

impl Settings<'_> {
    /// `defaults` is a JSON object of what absent keys mean. Each of `aliases` is a key and another name for it.
    pub fn from_json(
        mut json: Map<String, Value>,
        model_type: &'static str,
        gguf_name: &'static str,
        defaults: &str,
        aliases: &[(&str, &str)],
    ) -> Result<Self> {
        for &(key, alias) in aliases {
            let Some(value) = json.get(alias).filter(|value| !value.is_null()).cloned() else { continue };
            match json.insert(key.into(), value.clone()) {
                Some(other) if !other.is_null() && other != value => {
                    let cause = format!("{key} = {other} and {alias} = {value} name one setting, and disagree");
                    return Err(Error::Invalid(cause));
                }
                _ => {}
            }
        }
        let defaults: Map<_, _> = serde_json::from_str(defaults).expect("an architecture's defaults are an object");
        for (key, value) in defaults {
            json.entry(key).or_insert(value);
        }
        Ok(Self::new(Source::Json(json.into()), model_type, gguf_name))
    }

    /// The value in `config.json`. It is null if the key is absent, or if these are a GGUF file's settings.
    pub fn json(&self, json_key: &str) -> &Value {
        match &self.source {
            Source::Json(json) => &json[json_key],
            Source::Gguf(_) => &Value::Null,
        }
    }

    /// Refuses a key of `config.json` unless it is absent, null, or one of `accepted`, which are JSON in lower case.
    pub fn require(&self, json_key: &str, accepted: &[&str]) -> Result<()> {
        require_one_of(json_key, self.json(json_key), accepted)
    }

    /// Refuses a sliding window that is shorter than the context.
    pub fn require_no_window(&self) -> Result<()> {
        let context = self.size(CONTEXT)? as u64;
        if self.json("sliding_window").as_u64().is_some_and(|window| window >= context) {
            return Ok(());
        }
        self.require("sliding_window", &[])
    }
}

pub(super) fn require_one_of(key: &str, value: &Value, accepted: &[&str]) -> Result<()> {
    if value.is_null() || accepted.contains(&value.to_string().to_lowercase().as_str()) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("setting {key} = {value} in config.json")))
}

pub(super) fn refuse_unimplemented(json: &Value) -> Result<()> {
    for (key, accepted) in IMPLEMENTED {
        require_one_of(key, &json[key], accepted)?;
    }
    for kind in json["layer_types"].as_array().into_iter().flatten() {
        require_one_of("layer_types", kind, &["\"full_attention\""])?;
    }
    Ok(())
}

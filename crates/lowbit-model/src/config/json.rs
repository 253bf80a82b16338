//! The `config.json` of a Hugging Face folder.

use serde_json::{Map, Value};

use super::layers::LAYER_TYPES;
use super::{CONTEXT, Key, Settings, Source, whole};
use crate::{Error, Result};

const PER_LAYER: &str = "per_layer_config";

/// Settings that `transformers` honours in any architecture, with the values that the runner implements, as JSON.
const IMPLEMENTED: [(&str, &[&str]); 7] = [
    ("attention_chunk_size", &[]),
    ("is_causal", &["true"]),
    ("num_kv_shared_layers", &["0"]),
    (PER_LAYER, &["{}"]),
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
        aliases: &'static [(&str, &str)],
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
        if json.get("rope_parameters").is_some_and(Value::is_null) {
            json.remove("rope_parameters");
        }
        let defaults: Map<_, _> = serde_json::from_str(defaults).expect("an architecture's defaults are an object");
        for (key, value) in defaults {
            json.entry(key).or_insert(value);
        }
        Ok(Self { aliases, ..Self::new(Source::Json(json.into()), model_type, gguf_name) })
    }

    /// The value in `config.json`. It is null if the key is absent, or if these are a GGUF file's settings.
    pub fn json(&self, json_key: &str) -> &Value {
        match &self.source {
            Source::Json(json) => &json[json_key],
            Source::Gguf(_) => &Value::Null,
        }
    }

    /// The name by which this `config.json` has a key, or both that it could have.
    pub(super) fn json_name(&self, json_key: &str) -> String {
        match self.aliases.iter().find(|(key, _)| *key == json_key) {
            Some(&(_, alias)) if !self.json(alias).is_null() => alias.into(),
            Some(&(_, alias)) if self.json(json_key).is_null() => format!("{alias} or {json_key}"),
            _ => json_key.into(),
        }
    }

    /// A layer's own values for these sizes, if `config.json` has any that override the model's. It may override no others.
    pub fn layer_sizes<const N: usize>(&self, layer: usize, keys: [Key; N]) -> Result<Option<[usize; N]>> {
        self.json_keys_read.borrow_mut().push(PER_LAYER);
        let Some(all) = self.json(PER_LAYER).as_object() else { return Ok(None) };
        let own = all.iter().find(|(number, _)| number.parse() == Ok(layer)).map_or(&Value::Null, |(_, own)| own);
        if own.as_object().is_some_and(|own| own.keys().any(|name| keys.iter().all(|key| key.json != name))) {
            return Err(Error::Unsupported(format!("setting {PER_LAYER} = {own} for layer {layer} in config.json")));
        }
        let mut sizes = [0; N];
        for (size, Key { json, .. }) in sizes.iter_mut().zip(keys) {
            *size = whole(json, if own[json].is_null() { self.json(json) } else { &own[json] })?;
        }
        Ok(Some(sizes))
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

/// The settings of a multimodal model's text model.
pub(crate) fn text_model(mut json: Map<String, Value>) -> Map<String, Value> {
    const TIED: &str = "tie_word_embeddings";
    let Some(Value::Object(mut text)) = json.remove("text_config") else { return json };
    // Either level may say it, and an output matrix that is stored and differs is used all the same.
    if json.get(TIED).is_some_and(|tied| *tied == true) {
        text.insert(TIED.into(), true.into());
    }
    text
}

pub(super) fn require_one_of(key: &str, value: &Value, accepted: &[&str]) -> Result<()> {
    if value.is_null() || accepted.contains(&value.to_string().to_lowercase().as_str()) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("setting {key} = {value} in config.json")))
}

/// `read` are the keys that the architecture has taken care of.
pub(super) fn refuse_unimplemented(json: &Value, read: &[&str]) -> Result<()> {
    for (key, accepted) in IMPLEMENTED.into_iter().filter(|(key, _)| !read.contains(key)) {
        require_one_of(key, &json[key], accepted)?;
    }
    let layer_types = json[LAYER_TYPES].as_array().filter(|_| !read.contains(&LAYER_TYPES));
    for kind in layer_types.into_iter().flatten() {
        require_one_of(LAYER_TYPES, kind, &["\"full_attention\""])?;
    }
    Ok(())
}

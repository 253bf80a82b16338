//! The `adapter_config.json` of a PEFT adapter.

use std::path::Path;

use regex::Regex;
use serde_json::{Map, Value};

use crate::text::read_json;
use crate::{Error, Result};

/// The keys that are read, or that make no difference to a merge: the adapter's tensors show which modules it has, and
/// of what rank.
const KNOWN: [&str; 22] = [
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
    "use_dora",
    "use_rslora",
];

/// The ways to start an adapter that leave the base model as it is. PiSSA, OLoRA and others change it.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(crate) struct LoraConfig {
    alpha: f64,
    /// Other values of alpha, for the modules whose names end so.
    alpha_patterns: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
    pub is_dora: bool,
}

impl LoraConfig {
    /// Any other setting that is turned on is refused by its name, as it may be a variant that is merged otherwise.
    pub fn read(path: &Path) -> Result<Self> {
        let json: Map<String, Value> = read_json(path)?;
        let get = |key: &str| json.get(key).unwrap_or(&Value::Null);
        let refusal = |key: &str| Error::Unsupported(format!("adapter with {key} = {}", get(key)));
        if get("peft_type") != "LORA" {
            return Err(refusal("peft_type"));
        }
        for (key, value) in &json {
            let is_plain = match (&key[..], value) {
                (_, Value::Null | Value::Bool(false)) | ("init_lora_weights", Value::Bool(true)) => true,
                ("init_lora_weights", Value::String(start)) => PLAIN_STARTS.contains(&&*start.to_lowercase()),
                ("bias", value) => value == "none",
                (_, Value::Array(list)) if list.is_empty() => true,
                (_, Value::Object(keys)) if keys.is_empty() => true,
                (key, _) => KNOWN.contains(&key),
            };
            if !is_plain {
                return Err(refusal(key));
            }
        }
        let pattern = |(end, alpha): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({end})$")).ok();
            regex.zip(alpha.as_f64()).ok_or_else(|| refusal("alpha_pattern"))
        };
        Ok(Self {
            alpha: get("lora_alpha").as_f64().ok_or_else(|| refusal("lora_alpha"))?,
            alpha_patterns: get("alpha_pattern")
                .as_object()
                .into_iter()
                .flatten()
                .map(pattern)
                .collect::<Result<_>>()?,
            is_rank_stabilized: get("use_rslora") == true,
            is_dora: get("use_dora") == true,
        })
    }

    /// What multiplies `B A` in a module, which is named as in the base model.
    pub fn scale(&self, module: &str, rank: usize) -> f32 {
        let own = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        let alpha = own.map_or(self.alpha, |&(_, alpha)| alpha);
        (alpha / if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }
}

//! The `config.json` of a Hugging Face folder.

use std::f64::consts::TAU;
use std::path::Path;

use serde_json::Value;

use super::{Architecture, Config, DEFAULT_ROPE_BASE, Mixture, Multipliers, Scheme, even_share, positive, size};
use crate::text::read_json;
use crate::{Error, Result};

/// Settings that change what a model computes, with the values that the runner implements, as JSON.
/// Null and an absent key are always accepted.
const IMPLEMENTED: &[(&str, &[&str])] = &[
    ("hidden_act", &["\"silu\"", "\"swish\""]),
    ("activation_function", &["\"gelu_new\"", "\"gelu_pytorch_tanh\"", "\"gelu_fast\""]),
    ("scale_attn_weights", &["true"]),
    ("scale_attn_by_inverse_layer_idx", &["false"]),
    ("add_cross_attention", &["false"]),
    ("rope_interleaved", &["false"]),
    ("partial_rotary_factor", &["1", "1.0"]),
    ("use_sliding_window", &["false"]),
    ("use_mrope", &["false"]),
    ("is_causal", &["true"]),
    ("decoder_sparse_step", &["1"]),
    ("mlp_only_layers", &["[]"]),
    ("dual_chunk_attention_config", &[]),
];

/// What `config.json` says that a GGUF file says with its tensors instead.
pub(crate) struct FolderSettings {
    /// Whether the embedding is also the output matrix.
    pub tied: bool,
    pub rope_scaling: Option<RopeScaling>,
    pub scheme: Option<Scheme>,
}

pub(crate) enum RopeScaling {
    Linear {
        factor: f64,
    },
    /// Slows the pairs that turn fewer than `low` times in the original context, and spares those above `high`.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

impl RopeScaling {
    /// What each pair's frequency is divided by.
    pub fn divisors(&self, base: f32, head_size: usize) -> Vec<f32> {
        let divisor = |pair: usize| match *self {
            Self::Linear { factor } => factor,
            Self::Llama3 { factor, low, high, original_context } => {
                let turns = original_context * f64::from(base).powf(-2.0 * pair as f64 / head_size as f64) / TAU;
                let spared = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                1.0 / ((1.0 - spared) / factor + spared)
            }
        };
        (0..head_size / 2).map(|pair| divisor(pair) as f32).collect()
    }

    fn parse(rope: &Value) -> Result<Option<Self>> {
        let number = |key: &str| positive(&format!("RoPE's {key}"), rope[key].as_f64()).map(f64::from);
        match rope["rope_type"].as_str().or(rope["type"].as_str()).map(str::to_lowercase).as_deref() {
            Some("default") => Ok(None),
            None if rope["factor"].is_null() => Ok(None),
            Some("linear") => Ok(Some(Self::Linear { factor: number("factor")? })),
            Some("llama3") => {
                let (factor, original_context) = (number("factor")?, number("original_max_position_embeddings")?);
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if low > high {
                    return Err(Error::Invalid("RoPE's low_freq_factor is above its high_freq_factor".into()));
                }
                Ok(Some(Self::Llama3 { factor, low, high: high.max(low.next_up()), original_context }))
            }
            _ => Err(Error::Unsupported(format!("rope_scaling {rope}; linear and llama3 are implemented"))),
        }
    }
}

impl Config {
    pub(crate) fn read_json(path: &Path) -> Result<(Self, FolderSettings)> {
        Self::from_json(&read_json(path)?, path)
    }

    /// `path` is for messages.
    pub(crate) fn from_json(json: &Value, path: &Path) -> Result<(Self, FolderSettings)> {
        let name = json["model_type"].as_str().ok_or_else(|| Error::file(path, "has no model_type"))?;
        let architecture = Architecture::named(name)?;
        // Newer files keep the base and the scaling together.
        let rope = if json["rope_scaling"].is_null() { &json["rope_parameters"] } else { &json["rope_scaling"] };
        refuse_unimplemented(json)?;
        refuse_unimplemented(rope)?;

        let required = |key: &str| size(key, json[key].as_u64());
        let optional = |key: &str| (!json[key].is_null()).then(|| required(key)).transpose();
        let number = |key: &str, value: &Value, default| {
            if value.is_null() { Ok(default) } else { positive(key, value.as_f64()) }
        };
        let config = if architecture == Architecture::Gpt2 {
            let (width, heads) = (required("n_embd")?, required("n_head")?);
            Self {
                architecture,
                layers: required("n_layer")?,
                width,
                ffn_width: optional("n_inner")?.unwrap_or(4 * width),
                heads,
                kv_heads: heads,
                head_size: even_share(width, heads)?,
                vocab: required("vocab_size")?,
                context: required("n_positions")?,
                norm_epsilon: number("layer_norm_epsilon", &json["layer_norm_epsilon"], 1e-5)?,
                rope_base: None,
                mixture: None,
                multipliers: Multipliers::default(),
            }
        } else {
            let (width, heads) = (required("hidden_size")?, required("num_attention_heads")?);
            let base = if rope["rope_theta"].is_null() { &json["rope_theta"] } else { &rope["rope_theta"] };
            let granite = architecture == Architecture::GraniteMoe;
            let mixture = || -> Result<_> {
                Ok(Mixture {
                    experts: optional("num_experts")?.map_or_else(|| required("num_local_experts"), Ok)?,
                    used: required("num_experts_per_tok")?,
                    renormalize: granite || json["norm_topk_prob"] == true,
                })
            };
            let multipliers = || -> Result<_> {
                let factor = |key: &str| number(key, &json[key], 1.0);
                Ok(Multipliers {
                    embedding: factor("embedding_multiplier")?,
                    attention: Some(factor("attention_multiplier")?),
                    residual: factor("residual_multiplier")?,
                    logit_divisor: factor("logits_scaling")?,
                })
            };
            let ffn_key =
                if architecture == Architecture::Qwen3Moe { "moe_intermediate_size" } else { "intermediate_size" };
            Self {
                architecture,
                layers: required("num_hidden_layers")?,
                width,
                ffn_width: required(ffn_key)?,
                heads,
                kv_heads: optional("num_key_value_heads")?.unwrap_or(heads),
                head_size: optional("head_dim")?.map_or_else(|| even_share(width, heads), Ok)?,
                vocab: required("vocab_size")?,
                context: required("max_position_embeddings")?,
                norm_epsilon: number("rms_norm_eps", &json["rms_norm_eps"], 1e-6)?,
                rope_base: Some(number("rope_theta", base, DEFAULT_ROPE_BASE)?),
                mixture: architecture.has_experts().then(mixture).transpose()?,
                multipliers: granite.then(multipliers).transpose()?.unwrap_or_default(),
            }
        };
        let tied = json["tie_word_embeddings"].as_bool().unwrap_or(architecture == Architecture::Gpt2);
        let scheme = Scheme::parse(&json["quantization_config"])?;
        Ok((config.validated()?, FolderSettings { tied, rope_scaling: RopeScaling::parse(rope)?, scheme }))
    }
}

fn refuse_unimplemented(json: &Value) -> Result<()> {
    let refuse = |key: &str, value: &Value| Err(Error::Unsupported(format!("setting {key} = {value} in config.json")));
    for &(key, accepted) in IMPLEMENTED {
        if !json[key].is_null() && !accepted.contains(&json[key].to_string().to_lowercase().as_str()) {
            return refuse(key, &json[key]);
        }
    }
    // Qwen's files give a window's length even when it is switched off.
    let window = &json["sliding_window"];
    if !window.is_null() && !json["model_type"].as_str().is_some_and(|name| name.to_lowercase().starts_with("qwen")) {
        return refuse("sliding_window", window);
    }
    let mut kinds = json["layer_types"].as_array().into_iter().flatten();
    kinds.find(|&kind| kind != "full_attention").map_or(Ok(()), |kind| refuse("layer_types", kind))
}

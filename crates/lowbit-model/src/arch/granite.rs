//! Granite 3: Llama with constant factors on the embedding, the scores, each update and the logits.

use super::Architecture;
use super::llama::{self, LLAMA};
use crate::Result;
use crate::config::{Key, Settings};
use crate::spec::{MixerSpec, ModelSpec};

pub const GRANITE: Architecture = Architecture {
    model_type: "granite",
    gguf_name: "granite",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "attention_multiplier": 1, "logits_scaling": 1
    }"#,
    describe: |settings| with_multipliers(settings, llama::describe(settings)?),
    ..LLAMA
};

const EMBEDDING_SCALE: Key = Key { json: "embedding_multiplier", gguf: "embedding_scale" };
const ATTENTION_SCALE: Key = Key { json: "attention_multiplier", gguf: "attention.scale" };
const RESIDUAL_SCALE: Key = Key { json: "residual_multiplier", gguf: "residual_scale" };
const LOGIT_DIVISOR: Key = Key { json: "logits_scaling", gguf: "logit_scale" };

pub fn with_multipliers(settings: &Settings, mut model: ModelSpec) -> Result<ModelSpec> {
    // llama.cpp takes false here to mean that Granite has no RoPE.
    settings.implies("rope.scaling.finetuned", true)?;
    for layer in &mut model.layers {
        let MixerSpec::Attention(attention) = &mut layer.mixer;
        attention.scale = settings.factor(ATTENTION_SCALE)?;
    }
    Ok(ModelSpec {
        embedding_scale: settings.factor(EMBEDDING_SCALE)?.unwrap_or(1.0),
        residual_scale: settings.factor(RESIDUAL_SCALE)?.unwrap_or(1.0),
        logit_divisor: settings.number(LOGIT_DIVISOR)?,
        ..model
    })
}

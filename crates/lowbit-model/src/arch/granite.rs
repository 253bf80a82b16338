//! Granite 3: Llama with constant factors on the embedding, the scores, each update and the logits.

use super::Architecture;
use super::common::SHARED_WIDTH;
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
    describe,
    ..LLAMA
};

const EMBEDDING_SCALE: Key = Key { json: "embedding_multiplier", gguf: "embedding_scale" };
const ATTENTION_SCALE: Key = Key { json: "attention_multiplier", gguf: "attention.scale" };
const RESIDUAL_SCALE: Key = Key { json: "residual_multiplier", gguf: "residual_scale" };
const LOGIT_DIVISOR: Key = Key { json: "logits_scaling", gguf: "logit_scale" };
/// That is what llama.cpp takes it to mean in Granite.
const HAS_ROPE: &str = "rope.scaling.finetuned";

fn describe(settings: &Settings) -> Result<ModelSpec> {
    // Granite 4's dense MLP is its shared expert.
    settings.ignore(&[SHARED_WIDTH.gguf]);
    with_multipliers(settings, true, llama::describe(settings)?)
}

pub fn with_multipliers(settings: &Settings, has_rope: bool, mut model: ModelSpec) -> Result<ModelSpec> {
    let has_rope = has_rope && settings.stored(HAS_ROPE) != false;
    settings.record(HAS_ROPE, has_rope);
    // llama.cpp's converter writes them for Granite 4 even where no layer is of Mamba.
    settings.ignore(&["ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"]);
    for layer in &mut model.layers {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.scale = settings.factor(ATTENTION_SCALE)?;
            attention.rope = attention.rope.filter(|_| has_rope);
        }
    }
    Ok(ModelSpec {
        embedding_scale: settings.factor(EMBEDDING_SCALE)?.unwrap_or(1.0),
        residual_scale: settings.factor(RESIDUAL_SCALE)?.unwrap_or(1.0),
        logit_divisor: settings.number(LOGIT_DIVISOR)?,
        // Granite 4 does, whose GGUF files cannot be told from Granite 3's.
        overflows_f16: true,
        ..model
    })
}

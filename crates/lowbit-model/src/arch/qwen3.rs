//! Qwen 3: Llama with an RMSNorm on each head of the queries and keys.

use lowbit::Pairing;

use super::Architecture;
use super::common::{self, Biases, RMS_EPSILON};
use super::qwen2::{self, QWEN2};
use crate::Result;
use crate::config::Settings;
use crate::spec::{AttentionSpec, ModelSpec};

pub const QWEN3: Architecture = Architecture {
    model_type: "qwen3",
    gguf_name: "qwen3",
    defaults: r#"{ "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128 }"#,
    describe,
    ..QWEN2
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    common::model(settings, common::rms_norm(settings)?, |layer| {
        Ok((attention(settings, layer)?, common::mlp(settings, layer, false)?))
    })
}

pub fn attention(settings: &Settings, layer: usize) -> Result<AttentionSpec> {
    qwen2::require_plain_attention(settings)?;
    Ok(AttentionSpec {
        qk_norm: Some(settings.number(RMS_EPSILON)?),
        ..common::attention(settings, layer, Pairing::HalfSplit, Biases::stated(settings)?)?
    })
}

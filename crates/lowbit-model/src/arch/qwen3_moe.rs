//! Qwen 3 with an MoE in every layer.

use super::common::{self, EXPERT_WIDTH, FFN_WIDTH, TOP_K};
use super::qwen2::QWEN2;
use super::{Architecture, qwen3};
use crate::Result;
use crate::config::Settings;
use crate::spec::{FfnSpec, ModelSpec, MoeSpec};

pub const QWEN3_MOE: Architecture = Architecture {
    model_type: "qwen3_moe",
    gguf_name: "qwen3moe",
    has_experts: true,
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts_per_tok": 8
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    describe,
    ..QWEN2
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    let moe = FfnSpec::Moe(moe(settings, common::renormalizes(settings)?)?);
    common::model(settings, common::rms_norm(settings)?, |layer| Ok((qwen3::attention(settings, layer)?, moe)))
}

pub fn moe(settings: &Settings, renormalize: bool) -> Result<MoeSpec> {
    settings.require("decoder_sparse_step", &["1"])?;
    settings.require("mlp_only_layers", &["[]"])?;

    let width = if settings.gguf().is_some() && !settings.has(EXPERT_WIDTH) {
        settings.size(FFN_WIDTH)? / settings.size(TOP_K)?
    } else {
        settings.size(EXPERT_WIDTH)?
    };
    // No layer has this width, but GGUF files state it.
    settings.size_or(FFN_WIDTH, width)?;
    Ok(MoeSpec { renormalize, ..common::moe(settings, width)? })
}

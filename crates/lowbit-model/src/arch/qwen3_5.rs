//! Qwen 3.5 and its successors: Qwen3-Next with a tensor for each projection, and with an MLP or an MoE.

use super::qwen3_next::{self, QWEN3_NEXT};
use super::{Architecture, common};
use crate::Result;
use crate::config::Settings;
use crate::spec::{DeltaSpec, FfnSpec, HeadOrder, ModelSpec};

pub const QWEN3_5: Architecture = Architecture {
    model_type: "qwen3_5_text",
    multimodal_type: Some("qwen3_5"),
    gguf_name: "qwen35",
    has_experts: false,
    describe: |settings| model(settings, common::mlp(settings, 0, false)?),
    ..QWEN3_NEXT
};

pub const QWEN3_5_MOE: Architecture = Architecture {
    model_type: "qwen3_5_moe_text",
    multimodal_type: Some("qwen3_5_moe"),
    gguf_name: "qwen35moe",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "num_experts_per_tok": 8
    }"#,
    describe: |settings| model(settings, qwen3_next::moe(settings, true)?),
    ..QWEN3_NEXT
};

/// Which of RoPE's pairs follow an image's time, height and width. In a text all three are the token's position.
const SECTIONS: &str = "rope.dimension_sections";
const DEFAULT_SECTIONS: [i32; 3] = [11, 11, 10];

fn model(settings: &Settings, ffn: FfnSpec) -> Result<ModelSpec> {
    let stated = serde_json::from_value(settings.json("rope_parameters")["mrope_section"].clone());
    settings.record(SECTIONS, [&stated.unwrap_or(DEFAULT_SECTIONS)[..], &[0]].concat());
    settings.ignore(&[SECTIONS]);
    let order = if settings.gguf().is_some() { HeadOrder::Tiled } else { HeadOrder::GroupedUntilGguf };
    qwen3_next::model(settings, DeltaSpec { order, ..qwen3_next::delta(settings)? }, ffn)
}

//! Phi-3 and Phi-4: Llama with one tensor for the queries, keys and values and one for the gate and up projections,
//! and perhaps with partial RoPE, LongRoPE or a sliding window.

use super::Architecture;
use super::common::{self, Biases, FFN_WIDTH};
use super::llama::LLAMA;
use crate::Result;
use crate::config::{Rotary, Settings};
use crate::layout::Layout::Same;
use crate::spec::{AttentionSpec, FfnSpec, MlpActivation, MlpSpec, ModelSpec, QkvSpec};

pub const PHI3: Architecture = Architecture {
    model_type: "phi3",
    gguf_name: "phi3",
    defaults: r#"{ "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096 }"#,
    tensor_names: &[("attn_qkv", "self_attn.qkv_proj.weight", Same), ("ffn_up", "mlp.gate_up_proj.weight", Same)],
    describe,
    ..LLAMA
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    common::require_silu(settings)?;
    let window = common::window_unknown_to_llama_cpp(settings)?;
    let width = settings.size(FFN_WIDTH)?;
    let mlp = MlpSpec { width, activation: MlpActivation::FusedSwiGlu, up_bias: false, down_bias: false };
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let attention = common::attention_with(settings, layer, Rotary::Partial, Biases::None)?;
        let qkv = if settings.gguf().is_some() { attention.qkv } else { QkvSpec::Fused { bias: false } };
        Ok((AttentionSpec { qkv, window, ..attention }, FfnSpec::Mlp(mlp)))
    })
}

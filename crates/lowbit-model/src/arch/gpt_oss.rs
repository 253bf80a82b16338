//! gpt-oss: attention with sinks and, in every other layer, a window; experts with biases and a clamped SwiGLU.

use lowbit::{Gate, Pairing};

use super::Architecture;
use super::common::{self, Biases, EXPERT_WIDTH, FFN_WIDTH, WINDOW_PERIOD};
use super::llama::LLAMA;
use crate::Result;
use crate::config::Settings;
use crate::layout::Layout::{AlternateColumns, AlternateRows, Same, Transposed};
use crate::schema::OUTPUT;
use crate::spec::{AttentionSpec, FfnSpec, ModelSpec, MoeSpec};

pub const GPT_OSS: Architecture = Architecture {
    model_type: "gpt_oss",
    gguf_name: "gpt-oss",
    has_experts: true,
    defaults: r#"{
        "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "head_dim": 64, "sliding_window": 128,
        "attention_bias": true, "num_experts_per_tok": 4, "rope_theta": 150000, "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
        }
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    tensor_names: &[
        ("attn_sinks", "self_attn.sinks", Same),
        ("ffn_gate_inp", "mlp.router.weight", Same),
        ("ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias", AlternateRows(0)),
        ("ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias", AlternateRows(1)),
        ("ffn_down_exps.bias", "mlp.experts.down_proj_bias", Same),
        ("ffn_gate_exps", "mlp.experts.gate_up_proj", AlternateColumns(0)),
        ("ffn_up_exps", "mlp.experts.gate_up_proj", AlternateColumns(1)),
        ("ffn_down_exps", "mlp.experts.down_proj", Transposed),
        // In MXFP4.
        ("ffn_gate_exps", "mlp.experts.gate_up_proj_blocks", AlternateRows(0)),
        ("ffn_up_exps", "mlp.experts.gate_up_proj_blocks", AlternateRows(1)),
        ("ffn_down_exps", "mlp.experts.down_proj_blocks", Same),
    ],
    gguf_stems: &[("ffn_norm", "post_attention_norm")],
    has_native_mxfp4: true,
    describe,
    ..LLAMA
};

/// No file states these: `transformers` and llama.cpp both have them built in.
const GATE: Gate = Gate::ClampedSwiGlu { alpha: 1.702, limit: 7.0 };

fn describe(settings: &Settings) -> Result<ModelSpec> {
    settings.require("swiglu_limit", &["7", "7.0"])?;
    let window = settings.window()?;
    let has_window = settings.layer_pattern("sliding_attention", WINDOW_PERIOD.gguf, WINDOW_PERIOD, 2)?;
    let width = settings.size(FFN_WIDTH)?;
    let width = if settings.gguf().is_some() { settings.size_or(EXPERT_WIDTH, width)? } else { width };
    let moe = FfnSpec::Moe(MoeSpec { function: GATE, biases: true, ..common::moe(settings, width)? });
    let model = common::model(settings, common::rms_norm(settings)?, |layer| {
        let attention = common::attention(settings, layer, Pairing::HalfSplit, Biases::stated(settings)?)?;
        Ok((AttentionSpec { window: window.filter(|_| has_window[layer]), sinks: true, ..attention }, moe))
    })?;
    if model.tied {
        settings.caveat(&format!("llama.cpp will not load this file: its gpt-oss must have an {OUTPUT}"));
    }
    Ok(model)
}

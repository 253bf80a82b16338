//! Qwen 2 and 2.5: Llama with biases on the queries, keys and values.

use lowbit::Pairing;

use super::Architecture;
use super::common::{self, Biases, WIDTH};
use super::llama::LLAMA;
use crate::Result;
use crate::config::Settings;
use crate::spec::ModelSpec;

pub const QWEN2: Architecture = Architecture {
    model_type: "qwen2",
    gguf_name: "qwen2",
    defaults: r#"{ "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "sliding_window": 4096 }"#,
    unknown_to_llama_cpp: &[
        "rope_freqs.weight",
        "rope_factors_long.weight",
        "attn_output.bias",
        "ffn_gate.bias",
        "ffn_up.bias",
        "ffn_down.bias",
    ],
    describe,
    ..LLAMA
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    require_plain_attention(settings)?;
    let model = common::model(settings, common::rms_norm(settings)?, |layer| {
        let attention = common::attention(settings, layer, Pairing::HalfSplit, Biases::Qkv)?;
        if attention.query_width() != settings.size(WIDTH)? {
            settings.caveat("llama.cpp will not load this file: its qwen2 has heads that add up to the hidden size");
        }
        Ok((attention, common::mlp(settings, layer, false)?))
    })?;
    Ok(ModelSpec { output_bias: common::has_bias(settings, None, "output", false), ..model })
}

/// Qwen's files give a window's length even when it is switched off.
pub fn require_plain_attention(settings: &Settings) -> Result<()> {
    if settings.flag("use_sliding_window")? {
        settings.require_no_window()?;
    }
    settings.require("dual_chunk_attention_config", &[])
}

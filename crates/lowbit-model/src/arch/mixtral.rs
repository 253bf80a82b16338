//! Mixtral: Mistral with an MoE in every layer. GGUF calls it `llama`.

use super::Architecture;
use super::common::{self, Biases, FFN_WIDTH};
use super::llama::{LLAMA, attention};
use crate::Result;
use crate::config::Settings;
use crate::layout::Layout::{PerExpert, Same};
use crate::spec::{FfnSpec, ModelSpec};

pub const MIXTRAL: Architecture = Architecture {
    model_type: "mixtral",
    has_experts: true,
    defaults: r#"{
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072, "num_key_value_heads": 8,
        "num_experts_per_tok": 2
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    tensor_names: &[
        ("ffn_gate_inp", "block_sparse_moe.gate.weight", Same),
        ("ffn_gate_exps", "block_sparse_moe.experts.*.w1.weight", PerExpert),
        ("ffn_up_exps", "block_sparse_moe.experts.*.w3.weight", PerExpert),
        ("ffn_down_exps", "block_sparse_moe.experts.*.w2.weight", PerExpert),
    ],
    describe,
    ..LLAMA
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    let moe = FfnSpec::Moe(common::moe(settings, settings.size(FFN_WIDTH)?)?);
    common::model(settings, common::rms_norm(settings)?, |layer| Ok((attention(settings, layer, Biases::None)?, moe)))
}

//! Granite 3 with an MoE in every layer.

use lowbit::Pairing;

use super::Architecture;
use super::common::{self, Biases, FFN_WIDTH};
use super::granite::{self, GRANITE};
use crate::Result;
use crate::config::Settings;
use crate::layout::Layout::{HalfOfRows, PerExpert, Same};
use crate::spec::{FfnSpec, ModelSpec};

pub const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    gguf_name: "granitemoe",
    has_experts: true,
    tensor_names: &[
        ("ffn_gate_inp", "block_sparse_moe.router.layer.weight", Same),
        ("ffn_gate_exps", "block_sparse_moe.input_linear.weight", HalfOfRows(0)),
        ("ffn_up_exps", "block_sparse_moe.input_linear.weight", HalfOfRows(1)),
        ("ffn_down_exps", "block_sparse_moe.output_linear.weight", Same),
        // As `save_original_format=False` writes them.
        ("ffn_gate_inp", "block_sparse_moe.router.weight", Same),
        ("ffn_gate_exps", "block_sparse_moe.experts.gate_up_proj", HalfOfRows(0)),
        ("ffn_up_exps", "block_sparse_moe.experts.gate_up_proj", HalfOfRows(1)),
        ("ffn_down_exps", "block_sparse_moe.experts.down_proj", Same),
        // In an AWQ or ParoQuant folder.
        ("ffn_gate_exps", "block_sparse_moe.experts.*.gate_proj.weight", PerExpert),
        ("ffn_up_exps", "block_sparse_moe.experts.*.up_proj.weight", PerExpert),
        ("ffn_down_exps", "block_sparse_moe.experts.*.down_proj.weight", PerExpert),
    ],
    describe,
    ..GRANITE
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    settings.require_no_window()?;
    let moe = FfnSpec::Moe(common::moe(settings, settings.size(FFN_WIDTH)?)?);
    let model = common::model(settings, common::rms_norm(settings)?, |layer| {
        Ok((common::attention(settings, layer, Pairing::Interleaved, Biases::stated(settings)?)?, moe))
    })?;
    granite::with_multipliers(settings, model)
}

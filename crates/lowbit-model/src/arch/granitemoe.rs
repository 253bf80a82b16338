//! Granite 3 with an MoE in every layer.

use lowbit::{Gate, Pairing};

use super::Architecture;
use super::common::{self, Biases, FFN_WIDTH, SHARED_WIDTH};
use super::granite::{self, GRANITE};
use crate::Result;
use crate::config::Settings;
use crate::layout::Layout::{HalfOfRows, PerExpert, Same};
use crate::spec::{FfnSpec, MlpSpec, ModelSpec, MoeSpec, SharedExpert};

pub const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    gguf_name: "granitemoe",
    has_experts: true,
    tensor_names: &[
        ("ffn_gate_inp", "block_sparse_moe.router.layer.weight", Same),
        ("ffn_gate_exps", "block_sparse_moe.input_linear.weight", HalfOfRows(0)),
        ("ffn_up_exps", "block_sparse_moe.input_linear.weight", HalfOfRows(1)),
        ("ffn_down_exps", "block_sparse_moe.output_linear.weight", Same),
        // Granite 4's shared expert.
        ("ffn_gate_shexp", "shared_mlp.input_linear.weight", HalfOfRows(0)),
        ("ffn_up_shexp", "shared_mlp.input_linear.weight", HalfOfRows(1)),
        ("ffn_down_shexp", "shared_mlp.output_linear.weight", Same),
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

/// A GGUF file of Granite 4 has this architecture too, with a shared expert.
fn describe(settings: &Settings) -> Result<ModelSpec> {
    let shared_width = if settings.gguf().is_some() { settings.count(SHARED_WIDTH)? } else { 0 };
    with_ffn(settings, true, moe(settings, shared_width)?)
}

pub fn moe(settings: &Settings, shared_width: usize) -> Result<FfnSpec> {
    let shared = (shared_width > 0).then(|| SharedExpert::Plain(MlpSpec::gated(shared_width, Gate::SwiGlu)));
    Ok(FfnSpec::Moe(MoeSpec { shared, ..common::moe(settings, settings.size(FFN_WIDTH)?)? }))
}

pub fn with_ffn(settings: &Settings, has_rope: bool, ffn: FfnSpec) -> Result<ModelSpec> {
    settings.require_no_window()?;
    let model = common::model(settings, common::rms_norm(settings)?, |layer| {
        Ok((common::attention(settings, layer, Pairing::Interleaved, Biases::stated(settings)?)?, ffn))
    })?;
    granite::with_multipliers(settings, has_rope, model)
}

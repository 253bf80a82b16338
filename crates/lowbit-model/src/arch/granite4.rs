//! Granite 4 without Mamba layers: Granite 3 with a shared expert, which is the whole MLP of a dense model. GGUF gives
//! these Granite 3's names.

use lowbit::Gate;

use super::Architecture;
use super::common::{self, FFN_WIDTH, SHARED_WIDTH};
use super::granitemoe::{self, GRANITE_MOE};
use crate::config::{Key, Settings};
use crate::layout::Layout::{HalfOfRows, Same};
use crate::spec::{FfnSpec, MlpSpec, ModelSpec};
use crate::{Error, Result};

pub const GRANITE4_MOE: Architecture = Architecture {
    model_type: "granitemoehybrid",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "attention_multiplier": 1, "logits_scaling": 1,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024
    }"#,
    describe: |settings| {
        let shared_width = settings.count(Key { json: SHARED_MLP_WIDTH, gguf: SHARED_WIDTH.gguf })?;
        model(settings, granitemoe::moe(settings, shared_width)?)
    },
    ..GRANITE_MOE
};

pub const GRANITE4: Architecture = Architecture {
    gguf_name: "granite",
    has_experts: false,
    tensor_names: &[
        ("ffn_gate", "shared_mlp.input_linear.weight", HalfOfRows(0)),
        ("ffn_up", "shared_mlp.input_linear.weight", HalfOfRows(1)),
        ("ffn_down", "shared_mlp.output_linear.weight", Same),
    ],
    describe: |settings| {
        common::require_silu(settings)?;
        let width = settings.size(Key { json: SHARED_MLP_WIDTH, gguf: FFN_WIDTH.gguf })?;
        model(settings, FfnSpec::Mlp(MlpSpec::gated(width, Gate::SwiGlu)))
    },
    ..GRANITE4_MOE
};

const SHARED_MLP_WIDTH: &str = "shared_intermediate_size";

fn model(settings: &Settings, ffn: FfnSpec) -> Result<ModelSpec> {
    if settings.layer_types(&["mamba", "linear_attention"])?.is_none_or(|is_mamba| is_mamba.contains(&true)) {
        return Err(Error::Unsupported("Granite 4 with Mamba layers".into()));
    }
    granitemoe::with_ffn(settings, *settings.json("position_embedding_type") == "rope", ffn)
}

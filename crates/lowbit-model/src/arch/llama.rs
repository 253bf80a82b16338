//! Llama 1 to 3, and the many models of its shape: RMSNorm, RoPE, GQA and SwiGLU.

use lowbit::Pairing;

use super::Architecture;
use super::common::{self, Biases};
use crate::Result;
use crate::config::Settings;
use crate::spec::ModelSpec;

pub const LLAMA: Architecture = Architecture {
    model_type: "llama",
    gguf_name: "llama",
    has_experts: false,
    defaults: r#"{ "rms_norm_eps": 1e-6, "max_position_embeddings": 2048 }"#,
    aliases: &[],
    layers_name: "layers",
    tensor_names: &[],
    unknown_to_llama_cpp: &[],
    describe,
};

pub fn describe(settings: &Settings) -> Result<ModelSpec> {
    settings.require_no_window()?;
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let attention = common::attention(settings, layer, Pairing::Interleaved, Biases::stated(settings)?)?;
        Ok((attention, common::mlp(settings, layer, settings.flag("mlp_bias")?)?))
    })
}

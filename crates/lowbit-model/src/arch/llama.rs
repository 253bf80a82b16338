//! Llama 1 to 3, and the many models of its shape: RMSNorm, RoPE, GQA and SwiGLU, or in ProSparse FATReLU.

use lowbit::{Gate, Pairing};

use super::Architecture;
use super::common::{self, Biases};
use crate::config::Settings;
use crate::spec::{AttentionSpec, ModelSpec};
use crate::{Error, Result};

pub const LLAMA: Architecture = Architecture {
    model_type: "llama",
    multimodal_type: None,
    gguf_name: "llama",
    has_experts: false,
    defaults: r#"{ "rms_norm_eps": 1e-6, "max_position_embeddings": 2048 }"#,
    aliases: &[],
    layers_name: "layers",
    tensor_names: &[],
    norms_less_one: false,
    gguf_stems: &[],
    has_native_mxfp4: false,
    unknown_to_llama_cpp: &[],
    describe,
};

/// ProSparse's name for it.
pub const SPARSE_LLAMA: Architecture = Architecture { model_type: "sparsellama", ..LLAMA };

pub fn describe(settings: &Settings) -> Result<ModelSpec> {
    // Only a GGUF file may have a window, as that may be Mistral's.
    settings.require_no_window()?;
    let function = gate_function(settings)?;
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let mlp = common::gated_mlp(settings, layer, function, settings.flag("mlp_bias")?)?;
        Ok((attention(settings, layer, Biases::stated(settings)?)?, mlp))
    })
}

pub fn attention(settings: &Settings, layer: usize, biases: Biases) -> Result<AttentionSpec> {
    let window = common::window_unknown_to_llama_cpp(settings)?;
    Ok(AttentionSpec { window, ..common::attention(settings, layer, Pairing::Interleaved, biases)? })
}

fn gate_function(settings: &Settings) -> Result<Gate> {
    const THRESHOLD: &str = "hidden_act_param";
    let is = |name: &str| settings.json("hidden_act").as_str().is_some_and(|stated| stated.eq_ignore_ascii_case(name));
    let threshold = if is("fatrelu") {
        let stated = settings.json(THRESHOLD).as_f64().map(|threshold| threshold as f32);
        let missing = || Error::Invalid(format!("FATReLU needs its threshold, a number from 0 up, in {THRESHOLD}"));
        stated.filter(|threshold| (0.0..f32::INFINITY).contains(threshold)).ok_or_else(missing)?
    } else if is("relu") && settings.model_type == SPARSE_LLAMA.model_type {
        0.0
    } else {
        return common::require_silu(settings).map(|()| Gate::SwiGlu);
    };
    settings.not_for_gguf("GGUF cannot state FATReLU, and llama.cpp would compute SwiGLU in its place");
    Ok(Gate::FatRelu { threshold })
}

//! Qwen3-Next: three layers of a gated delta rule to one of gated attention, each with an MoE and a shared expert.

use lowbit::Gate;

use super::common::{self, Biases, FFN_WIDTH, RMS_EPSILON, SHARED_WIDTH};
use super::llama::LLAMA;
use super::{Architecture, qwen3_moe};
use crate::config::{Key, Rotary, Settings};
use crate::layout::Layout::{ExtraDimension, LogOfNegative, QkvzByKeyHead, Same};
use crate::spec::{AttentionSpec, DeltaSpec, FfnSpec, HeadOrder, MixerSpec, MlpSpec, ModelSpec, MoeSpec, SharedExpert};
use crate::{Error, Result};

pub const QWEN3_NEXT: Architecture = Architecture {
    model_type: "qwen3_next",
    gguf_name: "qwen3next",
    has_experts: true,
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "num_experts_per_tok": 10, "norm_topk_prob": true
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    tensor_names: &[
        // As Qwen 3.5 has them.
        ("attn_qkv", "linear_attn.in_proj_qkv.weight", Same),
        ("attn_gate", "linear_attn.in_proj_z.weight", Same),
        ("ssm_beta", "linear_attn.in_proj_b.weight", Same),
        ("ssm_alpha", "linear_attn.in_proj_a.weight", Same),
        // As Qwen3-Next has them.
        ("attn_qkv", "linear_attn.in_proj_qkvz.weight", QkvzByKeyHead),
        ("attn_gate", "linear_attn.in_proj_qkvz.weight", QkvzByKeyHead),
        ("ssm_ba", "linear_attn.in_proj_ba.weight", Same),
        // In both.
        ("ssm_conv1d", "linear_attn.conv1d.weight", ExtraDimension(1)),
        ("ssm_a", "linear_attn.A_log", LogOfNegative),
        ("ssm_dt.bias", "linear_attn.dt_bias", Same),
        ("ssm_norm", "linear_attn.norm.weight", Same),
        ("ssm_out", "linear_attn.out_proj.weight", Same),
        ("ffn_gate_inp_shexp", "mlp.shared_expert_gate.weight", ExtraDimension(0)),
        ("ffn_gate_shexp", "mlp.shared_expert.gate_proj.weight", Same),
        ("ffn_up_shexp", "mlp.shared_expert.up_proj.weight", Same),
        ("ffn_down_shexp", "mlp.shared_expert.down_proj.weight", Same),
    ],
    norms_less_one: true,
    gguf_stems: &[("ffn_norm", "post_attention_norm")],
    unknown_to_llama_cpp: &["rope_freqs.weight", "rope_factors_long.weight", "attn_output.bias"],
    describe,
    ..LLAMA
};

const KEY_HEADS: Key = Key { json: "linear_num_key_heads", gguf: "ssm.group_count" };
const KEY_SIZE: Key = Key { json: "linear_key_head_dim", gguf: "ssm.state_size" };
const VALUE_HEADS: Key = Key { json: "linear_num_value_heads", gguf: "ssm.time_step_rank" };
/// A folder states the size of one head, and a GGUF file that of all.
const VALUE_SIZE: Key = Key { json: "linear_value_head_dim", gguf: "ssm.inner_size" };
const CONV_WIDTH: Key = Key { json: "linear_conv_kernel_dim", gguf: "ssm.conv_kernel" };
const PERIOD: Key = Key { json: "full_attention_interval", gguf: "full_attention_interval" };

fn describe(settings: &Settings) -> Result<ModelSpec> {
    let moe = moe(settings, common::renormalizes(settings)?)?;
    model(settings, DeltaSpec { fused_gates: true, ..delta(settings)? }, moe)
}

pub fn model(settings: &Settings, delta: DeltaSpec, ffn: FfnSpec) -> Result<ModelSpec> {
    settings.require("attn_output_gate", &["true"])?;
    settings.require("output_gate_type", &["\"silu\"", "\"swish\""])?;
    let is_recurrent = settings.layer_pattern("linear_attention", "attention.recurrent_layers", PERIOD, 4)?;
    let attention = |layer| common::attention_with(settings, layer, Rotary::Partial, Biases::stated(settings)?);
    // This records attention's keys, which llama.cpp wants even if no layer has it.
    attention(0)?;
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let mixer = match is_recurrent[layer] {
            true => MixerSpec::Delta(delta),
            false => AttentionSpec { qk_norm: Some(delta.epsilon), gated: true, ..attention(layer)? }.into(),
        };
        Ok((mixer, ffn))
    })
}

pub fn delta(settings: &Settings) -> Result<DeltaSpec> {
    let (key_size, value_heads) = (settings.size(KEY_SIZE)?, settings.size(VALUE_HEADS)?);
    let stated = settings.size(VALUE_SIZE)?;
    let value_size = if settings.gguf().is_some() { stated / value_heads } else { stated };
    let value_width = u32::try_from(value_heads * value_size).ok().filter(|&width| width > 0);
    let misfit = || Error::Invalid(format!("a delta rule cannot have {value_heads} value heads of {value_size}"));
    settings.implies(VALUE_SIZE.gguf, value_width.ok_or_else(misfit)?)?;
    if value_size != key_size {
        settings.caveat("llama.cpp will not load this file: its delta rule has keys and values of one size");
    }
    Ok(DeltaSpec {
        key_heads: settings.size(KEY_HEADS)?,
        key_size,
        value_heads,
        value_size,
        conv_width: settings.size(CONV_WIDTH)?,
        epsilon: settings.number(RMS_EPSILON)?,
        order: HeadOrder::Grouped,
        fused_gates: false,
    })
}

pub fn moe(settings: &Settings, renormalize: bool) -> Result<FfnSpec> {
    let routed = qwen3_moe::moe(settings, renormalize)?;
    let shared_width = settings.size_or(SHARED_WIDTH, settings.size_or(FFN_WIDTH, routed.width)?)?;
    let shared = SharedExpert::Gated(MlpSpec::gated(shared_width, Gate::SwiGlu));
    Ok(FfnSpec::Moe(MoeSpec { shared: Some(shared), ..routed }))
}

//! LFM2: gated short convolutions with a few layers of attention between them, and in LFM2-MoE a sigmoid router.

use lowbit::{Gate, Pairing};

use super::Architecture;
use super::common::{self, Biases, EXPERT_WIDTH, FFN_WIDTH, KV_HEADS, RMS_EPSILON, WIDTH};
use super::llama::LLAMA;
use crate::config::{Key, Rotary, Settings};
use crate::layout::Layout::{ExtraDimension, HalfOfRows, PerExpert, Same};
use crate::schema::full_name;
use crate::spec::{AttentionSpec, ConvSpec, FfnSpec, MixerSpec, MlpSpec, ModelSpec, MoeSpec, Scores};
use crate::{Error, Result};

pub const LFM2: Architecture = Architecture {
    model_type: "lfm2",
    gguf_name: "lfm2",
    defaults: r#"{
        "rms_norm_eps": 1e-5, "max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": true,
        "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
    }"#,
    aliases: &[("rms_norm_eps", "norm_eps"), ("tie_word_embeddings", "tie_embedding")],
    tensor_names: &[
        ("output_norm", "embedding_norm.weight", Same),
        ("attn_norm", "operator_norm.weight", Same),
        ("attn_q_norm", "self_attn.q_layernorm.weight", Same),
        ("attn_k_norm", "self_attn.k_layernorm.weight", Same),
        ("attn_output", "self_attn.out_proj.weight", Same),
        ("shortconv.in_proj", "conv.in_proj.weight", Same),
        ("shortconv.conv", "conv.conv.weight", ExtraDimension(1)),
        ("shortconv.out_proj", "conv.out_proj.weight", Same),
        ("ffn_norm", "ffn_norm.weight", Same),
        ("ffn_gate", "feed_forward.w1.weight", Same),
        ("ffn_up", "feed_forward.w3.weight", Same),
        ("ffn_down", "feed_forward.w2.weight", Same),
        ("ffn_gate_inp", "feed_forward.gate.weight", Same),
        ("exp_probs_b.bias", "feed_forward.expert_bias", Same),
        ("ffn_gate_exps", "feed_forward.experts.*.w1.weight", PerExpert),
        ("ffn_up_exps", "feed_forward.experts.*.w3.weight", PerExpert),
        ("ffn_down_exps", "feed_forward.experts.*.w2.weight", PerExpert),
        // As `save_original_format=False` writes them.
        ("ffn_gate_exps", "feed_forward.experts.gate_up_proj", HalfOfRows(0)),
        ("ffn_up_exps", "feed_forward.experts.gate_up_proj", HalfOfRows(1)),
        ("ffn_down_exps", "feed_forward.experts.down_proj", Same),
    ],
    gguf_stems: &[("output_norm", "token_embd_norm")],
    unknown_to_llama_cpp: &["rope_freqs.weight", "rope_factors_long.weight", "shortconv.conv.bias"],
    describe,
    ..LLAMA
};

pub const LFM2_MOE: Architecture = Architecture {
    model_type: "lfm2_moe",
    gguf_name: "lfm2moe",
    has_experts: true,
    defaults: r#"{
        "rms_norm_eps": 1e-5, "max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": true,
        "conv_L_cache": 3, "num_dense_layers": 2, "num_experts_per_tok": 4, "use_expert_bias": true,
        "norm_topk_prob": true
    }"#,
    aliases: &[
        ("rms_norm_eps", "norm_eps"),
        ("tie_word_embeddings", "tie_embedding"),
        ("num_local_experts", "num_experts"),
    ],
    describe: describe_moe,
    ..LFM2
};

const CONV_WIDTH: Key = Key { json: "conv_L_cache", gguf: "shortconv.l_cache" };
/// It overrules the intermediate size.
const BLOCK_WIDTH: Key = Key { json: "block_ff_dim", gguf: FFN_WIDTH.gguf };
const DENSE_LAYERS: Key = Key { json: "num_dense_layers", gguf: "leading_dense_block_count" };
const ROUTED_SCALE: Key = Key { json: "routed_scaling_factor", gguf: "expert_weights_scale" };
/// llama.cpp's number for a sigmoid router.
const SIGMOID: u32 = 2;

fn describe(settings: &Settings) -> Result<ModelSpec> {
    let mut width = settings.size(if settings.has(BLOCK_WIDTH) { BLOCK_WIDTH } else { FFN_WIDTH })?;
    if settings.flag("block_auto_adjust_ff_dim")? {
        width = 2 * width / 3;
        if let Some(multiplier) = settings.json("block_ffn_dim_multiplier").as_f64() {
            let multiple = settings.json("block_multiple_of").as_u64().unwrap_or(0) as usize;
            width = ((multiplier * width as f64) as usize).checked_next_multiple_of(multiple).unwrap_or(0);
        }
        let adjusted = u32::try_from(width).ok().filter(|&width| width > 0);
        let none = || Error::Invalid("the block_ settings give the MLP no width that it can have".into());
        settings.record(FFN_WIDTH.gguf, adjusted.ok_or_else(none)?);
    }
    model(settings, |_| Ok(FfnSpec::Mlp(MlpSpec::gated(width, Gate::SwiGlu))))
}

fn describe_moe(settings: &Settings) -> Result<ModelSpec> {
    settings.implies("expert_gating_func", SIGMOID)?;
    let scale = settings.factor(ROUTED_SCALE)?.unwrap_or(1.0);
    if scale != 1.0 {
        settings.caveat(&format!("llama.cpp will leave out this model's {}", ROUTED_SCALE.json));
    }
    let dense_layers = settings.count(DENSE_LAYERS)?;
    let mlp = MlpSpec::gated(settings.size(FFN_WIDTH)?, Gate::SwiGlu);
    let moe = common::moe(settings, settings.size(EXPERT_WIDTH)?)?;
    let renormalize = common::renormalizes(settings)?;
    model(settings, |layer| {
        if layer < dense_layers {
            return Ok(FfnSpec::Mlp(mlp));
        }
        let selection_bias = match settings.gguf() {
            Some(file) => file.contains(&full_name(Some(layer), "exp_probs_b.bias")),
            None => settings.flag("use_expert_bias")?,
        };
        if !selection_bias {
            settings.caveat("llama.cpp will not load this file: its lfm2moe has a bias for each expert");
        }
        let scores = Scores::Sigmoid { selection_bias, epsilon: 1e-6, scale };
        Ok(FfnSpec::Moe(MoeSpec { scores, renormalize, ..moe }))
    })
}

fn model(settings: &Settings, ffn: impl Fn(usize) -> Result<FfnSpec>) -> Result<ModelSpec> {
    let kv_heads = kv_heads(settings)?;
    let head_size = common::head_size(settings)?;
    let rope = settings.rope(Rotary::Whole(Pairing::HalfSplit), head_size)?;
    let (channels, conv_width) = (settings.size(WIDTH)?, settings.size(CONV_WIDTH)?);
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let mixer = if kv_heads[layer] == 0 {
            let biases = common::has_bias(settings, Some(layer), "shortconv.conv", settings.flag("conv_bias")?);
            MixerSpec::Conv(ConvSpec { channels, conv_width, biases })
        } else {
            MixerSpec::Attention(AttentionSpec {
                qk_norm: Some(settings.number(RMS_EPSILON)?),
                rope: Some(rope),
                ..common::projections(settings, layer, kv_heads[layer], head_size, Biases::None)?
            })
        };
        Ok((mixer, ffn(layer)?))
    })
}

/// Those of each layer. As in GGUF, a convolution has none.
fn kv_heads(settings: &Settings) -> Result<Vec<usize>> {
    if settings.gguf().is_some() {
        return settings.stored_sizes(KV_HEADS.gguf);
    }
    let attending = settings.json("full_attn_idxs").as_array();
    let is_conv = match settings.layer_types(&["conv"])? {
        Some(is_conv) => is_conv,
        None => {
            (0..settings.layers()?).map(|layer| attending.is_some_and(|all| !all.contains(&layer.into()))).collect()
        }
    };
    let count = settings.size(KV_HEADS)?;
    let kv_heads = Vec::from_iter(is_conv.into_iter().map(|is_conv| if is_conv { 0 } else { count }));
    settings.record_sizes(KV_HEADS.gguf, &kv_heads);
    Ok(kv_heads)
}

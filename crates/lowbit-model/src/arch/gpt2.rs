//! GPT-2: LayerNorm, learned positions, GELU, and a bias everywhere.

use super::Architecture;
use super::common::{self, HEAD_SIZE, HEADS, KV_HEADS, VALUE_HEAD_SIZE, WIDTH};
use super::llama::LLAMA;
use crate::Result;
use crate::config::{Key, Settings};
use crate::layout::Layout::{Same, Transposed};
use crate::spec::{AttentionSpec, FfnSpec, MlpActivation, MlpSpec, ModelSpec, NormSpec, QkvSpec};

pub const GPT2: Architecture = Architecture {
    model_type: "gpt2",
    gguf_name: "gpt2",
    defaults: r#"{ "layer_norm_epsilon": 1e-5, "max_position_embeddings": 1024, "tie_word_embeddings": true }"#,
    aliases: &[
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ],
    layers_name: "h",
    tensor_names: &[
        ("token_embd", "wte.weight", Same),
        ("position_embd", "wpe.weight", Same),
        ("output_norm", "ln_f.weight", Same),
        ("attn_norm", "ln_1.weight", Same),
        ("attn_qkv", "attn.c_attn.weight", Transposed),
        ("attn_output", "attn.c_proj.weight", Transposed),
        ("ffn_norm", "ln_2.weight", Same),
        ("ffn_up", "mlp.c_fc.weight", Transposed),
        ("ffn_down", "mlp.c_proj.weight", Transposed),
    ],
    describe,
    ..LLAMA
};

const EPSILON: Key = Key { json: "layer_norm_epsilon", gguf: "attention.layer_norm_epsilon" };
const MLP_WIDTH: Key = Key { json: "n_inner", gguf: "feed_forward_length" };

fn describe(settings: &Settings) -> Result<ModelSpec> {
    settings.require("activation_function", &["\"gelu_new\"", "\"gelu_pytorch_tanh\"", "\"gelu_fast\""])?;
    settings.require("scale_attn_weights", &["true"])?;
    settings.require("scale_attn_by_inverse_layer_idx", &["false"])?;
    settings.require("add_cross_attention", &["false"])?;
    settings.require_no_window()?;

    let heads = settings.size(HEADS)?;
    let head_size = common::even_head_size(settings)?;
    settings.implies(KV_HEADS.gguf, heads as u32)?;
    settings.implies(HEAD_SIZE.gguf, head_size as u32)?;
    settings.implies(VALUE_HEAD_SIZE, head_size as u32)?;
    let attention = AttentionSpec::plain(heads, heads, head_size, QkvSpec::Fused { bias: true });
    let attention = AttentionSpec { output_bias: true, ..attention };
    let width = settings.size_or(MLP_WIDTH, 4 * settings.size(WIDTH)?)?;
    let mlp = MlpSpec { width, activation: MlpActivation::Gelu, up_bias: true, down_bias: true };
    let norm = NormSpec::Layer { epsilon: settings.number(EPSILON)? };
    Ok(ModelSpec {
        learned_positions: true,
        output_bias: common::has_bias(settings, None, "output", false),
        ..common::model(settings, norm, |_| Ok((attention, FfnSpec::Mlp(mlp))))?
    })
}

//! Gemma 3: five layers with a window to one without, GeGLU, and a norm on each side of each block.

use lowbit::Gate;

use super::Architecture;
use super::common::{self, Biases, FFN_WIDTH, HEADS, KV_HEADS, RMS_EPSILON, WIDTH, WINDOW_PERIOD};
use super::llama::LLAMA;
use crate::Result;
use crate::config::{Key, Settings, WINDOW};
use crate::layout::Layout::Same;
use crate::spec::{AttentionSpec, FfnSpec, MlpSpec, ModelSpec};

pub const GEMMA3: Architecture = Architecture {
    model_type: "gemma3_text",
    multimodal_type: Some("gemma3"),
    gguf_name: "gemma3",
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072, "sliding_window": 4096, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true
    }"#,
    tensor_names: &[
        ("post_attention_norm", "post_attention_layernorm.weight", Same),
        ("ffn_norm", "pre_feedforward_layernorm.weight", Same),
        ("post_ffw_norm", "post_feedforward_layernorm.weight", Same),
    ],
    norms_less_one: true,
    unknown_to_llama_cpp: &["rope_freqs.weight", "rope_factors_long.weight", "attn_output.bias"],
    describe,
    ..LLAMA
};

const LOGIT_CAP: Key = Key { json: "final_logit_softcapping", gguf: "final_logit_softcapping" };
/// One over the square of what multiplies the scores. llama.cpp has no key for it, so this one is lowbit's own.
const SCORE_DIVISOR: Key = Key { json: "query_pre_attn_scalar", gguf: "attention.query_pre_attn_scalar" };
/// By this llama.cpp knows the 27B model, whose scores it scales differently.
const LAYERS_OF_27B: usize = 62;

fn describe(settings: &Settings) -> Result<ModelSpec> {
    settings.require("use_bidirectional_attention", &["false"])?;
    settings.require("attn_logit_softcapping", &[])?;
    let (window, mut has_window) = (settings.window()?, windowed_layers(settings)?);
    if settings.gguf().is_some() && settings.count(WINDOW)? == 0 {
        has_window.fill(false);
    }
    let head_size = common::head_size(settings)?;
    let ropes = settings.rope_by_layer_type([head_size; 2])?;

    let is_27b = settings.layers()? == LAYERS_OF_27B;
    let assumed = if is_27b { settings.size(WIDTH)? / settings.size(HEADS)? } else { head_size } as f32;
    let divisor = settings.factor(SCORE_DIVISOR)?.unwrap_or(assumed);
    if divisor != assumed {
        settings.caveat(&format!("llama.cpp will take {assumed} for this model's {}", SCORE_DIVISOR.json));
    }

    let kv_heads = settings.size_or(KV_HEADS, settings.size(HEADS)?)?;
    let mlp = FfnSpec::Mlp(MlpSpec::gated(settings.size(FFN_WIDTH)?, Gate::GeGlu));
    model(settings, |layer| {
        let attention = AttentionSpec {
            scale: Some(divisor.sqrt().recip()),
            window: window.filter(|_| has_window[layer]),
            rope: Some(ropes[usize::from(has_window[layer])]),
            ..common::projections(settings, layer, kv_heads, head_size, Biases::stated(settings)?)?
        };
        Ok((attention, mlp))
    })
}

pub fn windowed_layers(settings: &Settings) -> Result<Vec<bool>> {
    settings.layer_pattern("sliding_attention", WINDOW_PERIOD.gguf, WINDOW_PERIOD, 6)
}

/// What every Gemma has around its layers' attention and feed-forward blocks.
pub fn model(settings: &Settings, layer: impl Fn(usize) -> Result<(AttentionSpec, FfnSpec)>) -> Result<ModelSpec> {
    settings.require("hidden_activation", &["\"gelu_pytorch_tanh\"", "\"gelu_new\""])?;
    let norm = common::rms_norm(settings)?;
    let mut model = common::model(settings, norm, |index| {
        let (attention, ffn) = layer(index)?;
        Ok((AttentionSpec { qk_norm: Some(settings.number(RMS_EPSILON)?), ..attention }, ffn))
    })?;
    model.layers.iter_mut().for_each(|layer| layer.post_norm = Some(norm));
    Ok(ModelSpec {
        embedding_scale: (model.config.width as f32).sqrt(),
        logit_cap: settings.factor(LOGIT_CAP)?,
        overflows_f16: true,
        ..model
    })
}

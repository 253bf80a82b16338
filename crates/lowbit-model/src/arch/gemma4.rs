//! Gemma 4: Gemma 3 with larger heads in the layers of full attention. Its sizes differ in what else they have: keys
//! that are also the values, last layers that share the keys and values of earlier ones, an embedding for each layer,
//! or an MoE beside the MLP.

use lowbit::Gate;

use super::Architecture;
use super::common::{
    self, Biases, EXPERT_WIDTH, EXPERTS, FFN_WIDTH, HEAD_SIZE, KV_HEADS, RMS_EPSILON, VALUE_HEAD_SIZE, WINDOW_PERIOD,
};
use super::gemma3::{self, GEMMA3};
use crate::config::{Key, Settings};
use crate::layout::Layout::{HalfOfRows, PerExpert, Same};
use crate::spec::{AttentionSpec, FfnSpec, MlpSpec, ModelSpec, MoeSpec, QkvSpec, SharedExpert};
use crate::{Error, Result};

pub const GEMMA4: Architecture = Architecture {
    model_type: "gemma4_text",
    multimodal_type: Some("gemma4"),
    gguf_name: "gemma4",
    defaults: r#"{
        "vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "global_head_dim": 512, "max_position_embeddings": 131072, "sliding_window": 512, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "hidden_size_per_layer_input": 256, "rope_parameters": {
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 }
        }
    }"#,
    aliases: &[("num_local_experts", "num_experts"), ("num_experts_per_tok", "top_k_experts")],
    tensor_names: &[
        ("post_attention_norm", "post_attention_layernorm.weight", Same),
        ("ffn_norm", "pre_feedforward_layernorm.weight", Same),
        ("post_ffw_norm", "post_feedforward_layernorm.weight", Same),
        ("layer_output_scale", "layer_scalar", Same),
        // The embeddings for each layer.
        ("per_layer_token_embd", "embed_tokens_per_layer.weight", Same),
        ("per_layer_model_proj", "per_layer_model_projection.weight", Same),
        ("per_layer_proj_norm", "per_layer_projection_norm.weight", Same),
        ("inp_gate", "per_layer_input_gate.weight", Same),
        ("proj", "per_layer_projection.weight", Same),
        ("post_norm", "post_per_layer_input_norm.weight", Same),
        // The MoE.
        ("ffn_gate_inp", "router.proj.weight", Same),
        ("ffn_gate_inp.scale", "router.scale", Same),
        ("ffn_down_exps.scale", "router.per_expert_scale", Same),
        ("pre_ffw_norm_2", "pre_feedforward_layernorm_2.weight", Same),
        ("post_ffw_norm_1", "post_feedforward_layernorm_1.weight", Same),
        ("post_ffw_norm_2", "post_feedforward_layernorm_2.weight", Same),
        ("ffn_gate_exps", "experts.gate_up_proj", HalfOfRows(0)),
        ("ffn_up_exps", "experts.gate_up_proj", HalfOfRows(1)),
        ("ffn_down_exps", "experts.down_proj", Same),
        // In an AWQ or ParoQuant folder.
        ("ffn_gate_exps", "experts.*.gate_proj.weight", PerExpert),
        ("ffn_up_exps", "experts.*.up_proj.weight", PerExpert),
        ("ffn_down_exps", "experts.*.down_proj.weight", PerExpert),
        // In some of ModelOpt's.
        ("ffn_gate_exps", "moe.experts.*.gate_proj.weight", PerExpert),
        ("ffn_up_exps", "moe.experts.*.up_proj.weight", PerExpert),
        ("ffn_down_exps", "moe.experts.*.down_proj.weight", PerExpert),
    ],
    norms_less_one: false,
    unknown_to_llama_cpp: &["attn_q.bias"],
    describe,
    ..GEMMA3
};

/// Its multimodal model has no encoders, and its text model no embeddings for each layer.
pub const GEMMA4_UNIFIED: Architecture = Architecture {
    model_type: "gemma4_unified_text",
    multimodal_type: Some("gemma4_unified"),
    defaults: r#"{
        "vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "global_head_dim": 512, "max_position_embeddings": 262144, "sliding_window": 1024, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "rope_parameters": {
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 }
        }
    }"#,
    ..GEMMA4
};

const FULL_HEAD_SIZE: Key = Key { json: "global_head_dim", gguf: HEAD_SIZE.gguf };
const WINDOW_HEAD_SIZE: Key = Key { json: HEAD_SIZE.json, gguf: "attention.key_length_swa" };
const FULL_KV_HEADS: Key = Key { json: "num_global_key_value_heads", gguf: KV_HEADS.gguf };
const SHARING_LAYERS: Key = Key { json: "num_kv_shared_layers", gguf: "attention.shared_kv_layers" };
const LAYER_EMBEDDING: Key = Key { json: "hidden_size_per_layer_input", gguf: "embedding_length_per_layer_input" };

fn describe(settings: &Settings) -> Result<ModelSpec> {
    // Only images are attended to in both directions.
    settings.require("use_bidirectional_attention", &["\"vision\""])?;
    let (window, mut has_window) = (settings.window()?, gemma3::windowed_layers(settings)?);
    let layers = has_window.len();
    if settings.gguf().is_none() {
        // `transformers` overrules the settings here.
        has_window[layers - 1] = false;
    }
    settings.record(WINDOW_PERIOD.gguf, has_window.clone());
    let first_sharing = layers.saturating_sub(settings.count(SHARING_LAYERS)?);

    let (head_sizes, kv_heads) = heads(settings, &has_window)?;
    let ropes = settings.rope_by_layer_type(head_sizes)?;
    if ropes[0].pair_factors.is_none() {
        settings.caveat("llama.cpp will not load this file: its gemma4 has proportional RoPE");
    }
    let ffn_widths = ffn_widths(settings, first_sharing)?;
    let epsilon = settings.number(RMS_EPSILON)?;
    let mut model = gemma3::model(settings, |layer| {
        // Sizes and RoPEs come in pairs: without a window, and with one.
        let kind = usize::from(has_window[layer]);
        let biases = Biases::stated(settings)?;
        let mut attention = AttentionSpec {
            scale: Some(1.0),
            window: window.filter(|_| has_window[layer]),
            value_norm: Some(epsilon),
            rope: Some(ropes[kind]),
            ..common::projections(settings, layer, kv_heads[layer], head_sizes[kind], biases)?
        };
        let bias = common::has_bias(settings, Some(layer), "attn_q", biases == Biases::All);
        if layer >= first_sharing {
            let source = has_window[..first_sharing].iter().rposition(|&other| other == has_window[layer]);
            let none = || Error::Invalid(format!("layer {layer} has no earlier one to share keys and values with"));
            let source = source.ok_or_else(none)?;
            // llama.cpp takes the last layer before those that share, or for a window the one before that.
            if source + 1 + kind != first_sharing {
                settings
                    .caveat("llama.cpp will give the last layers the keys and values of other layers than it should");
            }
            attention.qkv = QkvSpec::SharedKv { bias, layer: source };
            attention.kv_heads = kv_heads[source];
        } else if keys_are_values(settings, layer, has_window[layer])? {
            attention.qkv = QkvSpec::KeysAreValues { bias };
        }
        Ok((attention, ffn(settings, layer, ffn_widths[layer], epsilon)?))
    })?;

    let layer_embedding = Some(settings.count(LAYER_EMBEDDING)?).filter(|&width| width > 0);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.layer_embedding = layer_embedding;
        layer.output_scale = common::has_weight(settings, index, "layer_output_scale").unwrap_or(true);
    }
    Ok(model)
}

/// The head size without a window and with one, and each layer's KV heads.
fn heads(settings: &Settings, has_window: &[bool]) -> Result<([usize; 2], Vec<usize>)> {
    let mut head_sizes = [settings.size(FULL_HEAD_SIZE)?, settings.size(WINDOW_HEAD_SIZE)?];
    let mut kv_heads = Vec::new();
    if settings.gguf().is_some() {
        kv_heads = settings.stored_sizes(KV_HEADS.gguf)?;
    } else {
        let mut found = [None; 2];
        for (layer, &has_window) in has_window.iter().enumerate() {
            let kind = usize::from(has_window);
            let has_own = keys_are_values(settings, layer, has_window)? && settings.has(FULL_KV_HEADS);
            let by_kind = [head_sizes[kind], settings.size(if has_own { FULL_KV_HEADS } else { KV_HEADS })?];
            let [head_size, count] = settings.layer_sizes(layer, [HEAD_SIZE, KV_HEADS])?.unwrap_or(by_kind);
            if *found[kind].get_or_insert(head_size) != head_size {
                return Err(Error::Unsupported("layers of one type whose heads differ in size".into()));
            }
            kv_heads.push(count);
        }
        head_sizes = [0, 1].map(|kind| found[kind].unwrap_or(head_sizes[kind]));
        settings.record_sizes(KV_HEADS.gguf, &kv_heads);
    }
    let keys = [[FULL_HEAD_SIZE.gguf, VALUE_HEAD_SIZE], [WINDOW_HEAD_SIZE.gguf, "attention.value_length_swa"]];
    for (keys, head_size) in keys.into_iter().zip(head_sizes) {
        keys.into_iter().try_for_each(|key| settings.implies(key, head_size as u32))?;
    }
    Ok((head_sizes, kv_heads))
}

fn keys_are_values(settings: &Settings, layer: usize, has_window: bool) -> Result<bool> {
    let has = |stem| common::has_weight(settings, layer, stem);
    match has("attn_v") {
        Some(has_values) => Ok(!has_values && has("attn_qkv") == Some(false)),
        None => Ok(settings.flag("attention_k_eq_v")? && !has_window),
    }
}

fn ffn_widths(settings: &Settings, first_sharing: usize) -> Result<Vec<usize>> {
    if settings.gguf().is_some() {
        return settings.stored_sizes(FFN_WIDTH.gguf);
    }
    let mut widths = vec![settings.size(FFN_WIDTH)?; settings.layers()?];
    if settings.flag("use_double_wide_mlp")? {
        widths[first_sharing..].iter_mut().for_each(|width| *width *= 2);
    }
    settings.record_sizes(FFN_WIDTH.gguf, &widths);
    Ok(widths)
}

fn ffn(settings: &Settings, layer: usize, width: usize, epsilon: f32) -> Result<FfnSpec> {
    let mlp = MlpSpec::gated(width, Gate::GeGlu);
    if !common::has_weight(settings, layer, "ffn_gate_inp").map_or(settings.flag("enable_moe_block"), Ok)? {
        settings.ignore(&[EXPERTS.gguf, common::TOP_K.gguf, EXPERT_WIDTH.gguf]);
        return Ok(FfnSpec::Mlp(mlp));
    }
    Ok(FfnSpec::Moe(MoeSpec {
        function: Gate::GeGlu,
        shared: Some(SharedExpert::Beside { mlp, epsilon }),
        ..common::moe(settings, settings.size(EXPERT_WIDTH)?)?
    }))
}

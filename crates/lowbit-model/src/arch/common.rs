//! The parts of Llama, from which most architectures are put together.

use lowbit::{Gate, Pairing};

use super::TensorName;
use crate::config::{CONTEXT, Key, Rotary, Settings};
use crate::layout::Layout::{HalfOfRows, PerExpert, Same};
use crate::schema::{EMBEDDING, OUTPUT, bias_name, weight_name};
use crate::spec::{
    AttentionSpec, Config, FfnSpec, LayerSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, MoeSpec, NormSpec,
    QkvSpec, Scores,
};
use crate::{Error, Result};

pub const VOCAB: Key = Key { json: "vocab_size", gguf: "vocab_size" };
pub const WIDTH: Key = Key { json: "hidden_size", gguf: "embedding_length" };
pub const FFN_WIDTH: Key = Key { json: "intermediate_size", gguf: "feed_forward_length" };
pub const HEADS: Key = Key { json: "num_attention_heads", gguf: "attention.head_count" };
pub const KV_HEADS: Key = Key { json: "num_key_value_heads", gguf: "attention.head_count_kv" };
pub const HEAD_SIZE: Key = Key { json: "head_dim", gguf: "attention.key_length" };
pub const VALUE_HEAD_SIZE: &str = "attention.value_length";
pub const RMS_EPSILON: Key = Key { json: "rms_norm_eps", gguf: "attention.layer_norm_rms_epsilon" };
pub const EXPERTS: Key = Key { json: "num_local_experts", gguf: "expert_count" };
pub const TOP_K: Key = Key { json: "num_experts_per_tok", gguf: "expert_used_count" };
pub const EXPERT_WIDTH: Key = Key { json: "moe_intermediate_size", gguf: "expert_feed_forward_length" };
pub const SHARED_WIDTH: Key =
    Key { json: "shared_expert_intermediate_size", gguf: "expert_shared_feed_forward_length" };
pub const WINDOW_PERIOD: Key = Key { json: "sliding_window_pattern", gguf: "attention.sliding_window_pattern" };
/// llama.cpp has this key for other architectures than ours, so here it is lowbit's own.
const RENORMALIZE: &str = "expert_weights_norm";

pub const TENSOR_NAMES: &[TensorName] = &[
    ("token_embd", "embed_tokens.weight", Same),
    ("output_norm", "norm.weight", Same),
    ("output", "lm_head.weight", Same),
    ("attn_norm", "input_layernorm.weight", Same),
    ("attn_q", "self_attn.q_proj.weight", Same),
    ("attn_k", "self_attn.k_proj.weight", Same),
    ("attn_v", "self_attn.v_proj.weight", Same),
    ("attn_q_norm", "self_attn.q_norm.weight", Same),
    ("attn_k_norm", "self_attn.k_norm.weight", Same),
    ("attn_output", "self_attn.o_proj.weight", Same),
    ("ffn_norm", "post_attention_layernorm.weight", Same),
    ("ffn_gate", "mlp.gate_proj.weight", Same),
    ("ffn_up", "mlp.up_proj.weight", Same),
    ("ffn_down", "mlp.down_proj.weight", Same),
    ("ffn_gate_inp", "mlp.gate.weight", Same),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj.weight", PerExpert),
    ("ffn_up_exps", "mlp.experts.*.up_proj.weight", PerExpert),
    ("ffn_down_exps", "mlp.experts.*.down_proj.weight", PerExpert),
    // As `save_original_format=False` writes them.
    ("ffn_gate_exps", "mlp.experts.gate_up_proj", HalfOfRows(0)),
    ("ffn_up_exps", "mlp.experts.gate_up_proj", HalfOfRows(1)),
    ("ffn_down_exps", "mlp.experts.down_proj", Same),
];

/// Which of attention's projections have biases in a folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Biases {
    None,
    /// Those of the queries, keys and values.
    Qkv,
    All,
}

impl Biases {
    /// By `attention_bias`.
    pub fn stated(settings: &Settings) -> Result<Self> {
        Ok(if settings.flag("attention_bias")? { Self::All } else { Self::None })
    }
}

/// A model whose layers `layer` describes, given their numbers, with one kind of norm before each half and at the end.
pub fn model<Mixer: Into<MixerSpec>>(
    settings: &Settings,
    norm: NormSpec,
    layer: impl Fn(usize) -> Result<(Mixer, FfnSpec)>,
) -> Result<ModelSpec> {
    let layers = settings.layers()?;
    let (vocab, tied) = match settings.gguf() {
        Some(file) => (file.tensor(EMBEDDING)?.shape().first().copied().unwrap_or(0), !file.contains(OUTPUT)),
        None => (settings.size(VOCAB)?, settings.flag("tie_word_embeddings")?),
    };
    if vocab == 0 {
        return Err(Error::Invalid(format!("{EMBEDDING} has no rows")));
    }
    let layer_spec = |index| {
        let (mixer, ffn) = layer(index)?;
        Ok(LayerSpec {
            mixer_norm: norm,
            mixer: mixer.into(),
            ffn_norm: norm,
            ffn,
            post_norm: None,
            layer_embedding: None,
            output_scale: false,
        })
    };
    Ok(ModelSpec {
        config: Config {
            architecture: settings.model_type,
            layers,
            width: settings.size(WIDTH)?,
            vocab,
            context: settings.size(CONTEXT)?,
        },
        embedding_scale: 1.0,
        learned_positions: false,
        residual_scale: 1.0,
        layers: (0..layers).map(layer_spec).collect::<Result<_>>()?,
        output_norm: norm,
        tied,
        output_bias: false,
        logit_divisor: 1.0,
        logit_cap: None,
        overflows_f16: false,
    })
}

pub fn rms_norm(settings: &Settings) -> Result<NormSpec> {
    Ok(NormSpec::Rms { epsilon: settings.number(RMS_EPSILON)? })
}

/// GQA with RoPE on whole heads.
pub fn attention(settings: &Settings, layer: usize, pairing: Pairing, biases: Biases) -> Result<AttentionSpec> {
    attention_with(settings, layer, Rotary::Whole(pairing), biases)
}

pub fn attention_with(settings: &Settings, layer: usize, rotary: Rotary, biases: Biases) -> Result<AttentionSpec> {
    let kv_heads = settings.size_or(KV_HEADS, settings.size(HEADS)?)?;
    let attention = projections(settings, layer, kv_heads, head_size(settings)?, biases)?;
    Ok(AttentionSpec { rope: Some(settings.rope(rotary, attention.head_size)?), ..attention })
}

/// GQA with nothing but its projections.
pub fn projections(
    settings: &Settings,
    layer: usize,
    kv_heads: usize,
    head_size: usize,
    biases: Biases,
) -> Result<AttentionSpec> {
    let qkv_bias = |stem| has_bias(settings, Some(layer), stem, biases != Biases::None);
    let qkv = if has_weight(settings, layer, "attn_qkv") == Some(true) {
        QkvSpec::Fused { bias: qkv_bias("attn_qkv") }
    } else {
        QkvSpec::Separate {
            query_bias: qkv_bias("attn_q"),
            key_bias: qkv_bias("attn_k"),
            value_bias: qkv_bias("attn_v"),
        }
    };
    Ok(AttentionSpec {
        output_bias: has_bias(settings, Some(layer), "attn_output", biases == Biases::All),
        ..AttentionSpec::plain(settings.size(HEADS)?, kv_heads, head_size, qkv)
    })
}

/// The window that all layers have, in an architecture that llama.cpp runs without one.
pub fn window_unknown_to_llama_cpp(settings: &Settings) -> Result<Option<usize>> {
    let window = settings.window()?;
    if let Some(window) = window {
        settings.caveat(&format!("llama.cpp will attend past this model's sliding window of {window} tokens"));
    }
    Ok(window)
}

pub fn head_size(settings: &Settings) -> Result<usize> {
    let head_size = match settings.has(HEAD_SIZE) {
        true => settings.size(HEAD_SIZE)?,
        false => settings.size_or(HEAD_SIZE, even_head_size(settings)?)?,
    };
    settings.implies(VALUE_HEAD_SIZE, head_size as u32)?;
    Ok(head_size)
}

/// The head size of a model that does not state one.
pub fn even_head_size(settings: &Settings) -> Result<usize> {
    let (width, heads) = (settings.size(WIDTH)?, settings.size(HEADS)?);
    if !width.is_multiple_of(heads) {
        return Err(Error::Invalid(format!("{heads} heads do not divide {width} channels")));
    }
    Ok(width / heads)
}

/// A SwiGLU MLP. In a folder, `biases` says whether all its projections have one.
pub fn mlp(settings: &Settings, layer: usize, biases: bool) -> Result<FfnSpec> {
    require_silu(settings)?;
    gated_mlp(settings, layer, Gate::SwiGlu, biases)
}

pub fn gated_mlp(settings: &Settings, layer: usize, function: Gate, biases: bool) -> Result<FfnSpec> {
    let bias = |stem| has_bias(settings, Some(layer), stem, biases);
    Ok(FfnSpec::Mlp(MlpSpec {
        width: settings.size(FFN_WIDTH)?,
        activation: MlpActivation::Gated { function, gate_bias: bias("ffn_gate") },
        up_bias: bias("ffn_up"),
        down_bias: bias("ffn_down"),
    }))
}

/// SwiGLU experts of `width` channels, whose weights are a renormalized softmax.
pub fn moe(settings: &Settings, width: usize) -> Result<MoeSpec> {
    require_silu(settings)?;
    settings.implies(EXPERT_WIDTH.gguf, width as u32)?;
    Ok(MoeSpec {
        experts: settings.size(EXPERTS)?,
        top_k: settings.size(TOP_K)?,
        width,
        function: Gate::SwiGlu,
        biases: false,
        scores: Scores::Softmax,
        renormalize: true,
        shared: None,
    })
}

/// By `norm_topk_prob`.
pub fn renormalizes(settings: &Settings) -> Result<bool> {
    let renormalize = match settings.gguf() {
        Some(_) => settings.stored(RENORMALIZE) != false,
        None => settings.flag("norm_topk_prob")?,
    };
    if !renormalize {
        settings.record(RENORMALIZE, false);
        settings.caveat("llama.cpp will renormalize the experts' weights, which this model does not");
    }
    Ok(renormalize)
}

/// Whether a GGUF file has a layer's weight, if these are a GGUF file's settings.
pub fn has_weight(settings: &Settings, layer: usize, stem: &str) -> Option<bool> {
    settings.gguf().map(|file| file.contains(&weight_name(Some(layer), stem)))
}

/// A folder's settings say whether a weight has a bias. In a GGUF file, as for llama.cpp, the tensor's presence does.
pub fn has_bias(settings: &Settings, layer: Option<usize>, stem: &str, in_folder: bool) -> bool {
    settings.gguf().map_or(in_folder, |file| file.contains(&bias_name(layer, stem)))
}

pub fn require_silu(settings: &Settings) -> Result<()> {
    settings.require("hidden_act", &["\"silu\"", "\"swish\""])
}

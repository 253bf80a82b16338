//! The parts of Llama, from which most architectures are put together.

use lowbit::Pairing;

use super::TensorName;
use crate::config::{CONTEXT, Key, LAYERS, Settings};
use crate::layout::Layout::{HalfOfRows, PerExpert, Same};
use crate::schema::{EMBEDDING, OUTPUT, bias_name, weight_name};
use crate::spec::{
    AttentionSpec, Config, FfnSpec, LayerSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, MoeSpec, NormSpec, QkvSpec,
};
use crate::{Error, Result};

/// As many as llama.cpp runs.
const MAX_LAYERS: usize = 512;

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
pub fn model(
    settings: &Settings,
    norm: NormSpec,
    layer: impl Fn(usize) -> Result<(AttentionSpec, FfnSpec)>,
) -> Result<ModelSpec> {
    let layers = settings.size(LAYERS)?;
    if layers > MAX_LAYERS {
        return Err(Error::Unsupported(format!("model of {layers} layers; the limit is {MAX_LAYERS}")));
    }
    let (vocab, tied) = match settings.gguf() {
        Some(file) => (file.tensor(EMBEDDING)?.shape().first().copied().unwrap_or(0), !file.contains(OUTPUT)),
        None => (settings.size(VOCAB)?, settings.flag("tie_word_embeddings")?),
    };
    if vocab == 0 {
        return Err(Error::Invalid(format!("{EMBEDDING} has no rows")));
    }
    let layer_spec = |index| {
        let (attention, ffn) = layer(index)?;
        Ok(LayerSpec { mixer_norm: norm, mixer: MixerSpec::Attention(attention), ffn_norm: norm, ffn })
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
    })
}

pub fn rms_norm(settings: &Settings) -> Result<NormSpec> {
    Ok(NormSpec::Rms { epsilon: settings.number(RMS_EPSILON)? })
}

/// GQA with RoPE.
pub fn attention(settings: &Settings, layer: usize, pairing: Pairing, biases: Biases) -> Result<AttentionSpec> {
    let heads = settings.size(HEADS)?;
    let head_size = match settings.has(HEAD_SIZE) {
        true => settings.size(HEAD_SIZE)?,
        false => settings.size_or(HEAD_SIZE, even_head_size(settings)?)?,
    };
    settings.implies(VALUE_HEAD_SIZE, head_size as u32)?;

    let qkv_bias = |stem| has_bias(settings, Some(layer), stem, biases != Biases::None);
    let qkv = if settings.gguf().is_some_and(|file| file.contains(&weight_name(Some(layer), "attn_qkv"))) {
        QkvSpec::Fused { bias: qkv_bias("attn_qkv") }
    } else {
        QkvSpec::Separate {
            query_bias: qkv_bias("attn_q"),
            key_bias: qkv_bias("attn_k"),
            value_bias: qkv_bias("attn_v"),
        }
    };
    Ok(AttentionSpec {
        heads,
        kv_heads: settings.size_or(KV_HEADS, heads)?,
        head_size,
        scale: None,
        qk_norm: None,
        rope: Some(settings.rope(pairing, head_size)?),
        qkv,
        output_bias: has_bias(settings, Some(layer), "attn_output", biases == Biases::All),
    })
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
    let bias = |stem| has_bias(settings, Some(layer), stem, biases);
    Ok(FfnSpec::Mlp(MlpSpec {
        width: settings.size(FFN_WIDTH)?,
        activation: MlpActivation::SwiGlu { gate_bias: bias("ffn_gate") },
        up_bias: bias("ffn_up"),
        down_bias: bias("ffn_down"),
    }))
}

/// Experts of `width` channels, whose weights are renormalized.
pub fn moe(settings: &Settings, width: usize) -> Result<MoeSpec> {
    require_silu(settings)?;
    settings.implies(EXPERT_WIDTH.gguf, width as u32)?;
    Ok(MoeSpec { experts: settings.size(EXPERTS)?, top_k: settings.size(TOP_K)?, width, renormalize: true })
}

/// A folder's settings say whether a weight has a bias. In a GGUF file, as for llama.cpp, the tensor's presence does.
pub fn has_bias(settings: &Settings, layer: Option<usize>, stem: &str, in_folder: bool) -> bool {
    settings.gguf().map_or(in_folder, |file| file.contains(&bias_name(layer, stem)))
}

fn require_silu(settings: &Settings) -> Result<()> {
    settings.require("hidden_act", &["\"silu\"", "\"swish\""])
}

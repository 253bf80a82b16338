//! What a model computes, as data. An [architecture](crate::arch) makes a [`ModelSpec`] of a model's settings; the
//! tensors that its files must hold and the layers that run it both follow from that.

use std::f64::consts::TAU;

use lowbit::Pairing;

use crate::{Error, Result};

/// A model's architecture and overall sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The architecture, as `model_type` in `config.json` names it.
    pub architecture: &'static str,
    /// How many layers there are.
    pub layers: usize,
    /// Channels between layers: the hidden size.
    pub width: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// The most tokens in a sequence.
    pub context: usize,
}

impl Config {
    pub(crate) fn require_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(Error::Argument(format!("token {token} is outside the vocabulary of {}", self.vocab))),
            None => Ok(()),
        }
    }

    /// Refuses a sequence of more tokens than the model has positions.
    #[doc(hidden)]
    pub fn require_room(&self, tokens: usize) -> Result<()> {
        if tokens <= self.context { Ok(()) } else { Err(Error::ContextExceeded { tokens, context: self.context }) }
    }
}

/// A decoder-only transformer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModelSpec {
    pub config: Config,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Whether a learned embedding of each position is added to the token's.
    pub learned_positions: bool,
    /// Multiplies what each mixer and each feed-forward block adds to the residual stream.
    pub residual_scale: f32,
    pub layers: Vec<LayerSpec>,
    pub output_norm: NormSpec,
    /// Whether the embedding is also the output matrix.
    pub tied: bool,
    pub output_bias: bool,
    /// Divides the logits.
    pub logit_divisor: f32,
}

/// `x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    pub mixer_norm: NormSpec,
    pub mixer: MixerSpec,
    pub ffn_norm: NormSpec,
    pub ffn: FfnSpec,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NormSpec {
    /// With a weight.
    Rms { epsilon: f32 },
    /// With a weight and a bias.
    Layer { epsilon: f32 },
}

/// The half of a layer that passes information between tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
}

/// Causal attention, with GQA if there are fewer KV heads than query heads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores, in place of one over the root of the head size.
    pub scale: Option<f32>,
    /// The epsilon of an RMSNorm on each head of the queries and keys, before RoPE.
    pub qk_norm: Option<f32>,
    pub rope: Option<RopeSpec>,
    pub qkv: QkvSpec,
    pub output_bias: bool,
}

impl AttentionSpec {
    /// The channels of all query heads.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The channels of all key heads, or of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

/// How the projections of the queries, keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkvSpec {
    Fused { bias: bool },
    Separate { query_bias: bool, key_bias: bool, value_bias: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    pub base: f32,
    /// In a GGUF file. A folder always pairs channels that are half a head apart.
    pub pairing: Pairing,
    /// Divides every position.
    pub linear_factor: f32,
    /// What divides each pair's frequency besides.
    pub pair_factors: Option<PairFactors>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PairFactors {
    /// A GGUF file has them as a tensor.
    Stored,
    Llama3(Llama3Scaling),
}

/// Slows the pairs that turn fewer than `low` times in the original context by `factor`, and spares those that turn
/// more than `high` times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Llama3Scaling {
    pub factor: f64,
    pub low: f64,
    pub high: f64,
    pub original_context: f64,
}

impl Llama3Scaling {
    pub fn pair_factors(&self, base: f32, head_size: usize) -> Vec<f32> {
        let Self { factor, low, high, original_context } = *self;
        let pair_factor = |pair: usize| {
            let turns = original_context * f64::from(base).powf(-2.0 * pair as f64 / head_size as f64) / TAU;
            let spared = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 / ((1.0 - spared) / factor + spared)) as f32
        };
        (0..head_size / 2).map(pair_factor).collect()
    }
}

/// The half of a layer that works on each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FfnSpec {
    Mlp(MlpSpec),
    Moe(MoeSpec),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MlpSpec {
    /// Channels inside: the intermediate size.
    pub width: usize,
    pub activation: MlpActivation,
    pub up_bias: bool,
    pub down_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlpActivation {
    /// `silu(gate(x)) · up(x)`.
    SwiGlu { gate_bias: bool },
    /// `gelu(up(x))`, in the approximation by tanh.
    Gelu,
}

/// SwiGLU experts. A token goes to those with the largest probabilities in a softmax over all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeSpec {
    pub experts: usize,
    /// The experts that each token goes to.
    pub top_k: usize,
    /// Channels inside each expert.
    pub width: usize,
    /// Whether the chosen experts' probabilities are scaled to add up to one.
    pub renormalize: bool,
}

impl LayerSpec {
    /// Refuses sizes that contradict each other.
    pub fn validate(&self) -> Result<()> {
        let MixerSpec::Attention(AttentionSpec { heads, kv_heads, head_size, rope, .. }) = self.mixer;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Invalid(format!("{kv_heads} key/value heads do not divide {heads} query heads")));
        }
        if rope.is_some() && !head_size.is_multiple_of(2) {
            return Err(Error::Invalid(format!("RoPE rotates pairs of channels, but a head has {head_size}")));
        }
        if let FfnSpec::Moe(MoeSpec { experts, top_k, .. }) = self.ffn
            && top_k > experts
        {
            return Err(Error::Invalid(format!("a token cannot go to {top_k} of {experts} experts")));
        }
        Ok(())
    }
}

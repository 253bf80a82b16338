//! A model's architecture and sizes.

mod gguf;
mod json;
mod scheme;

pub(crate) use json::FolderSettings;
pub(crate) use scheme::Scheme;

use crate::{Error, Result};

/// A family of models that share one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// RMSNorm, RoPE, grouped-query attention and SwiGLU.
    Llama,
    /// LayerNorm, learned positions, GELU, and a bias everywhere.
    Gpt2,
    /// Llama with biases on queries, keys and values.
    Qwen2,
    /// Llama with an RMSNorm on each head of the queries and keys.
    Qwen3,
    /// Qwen 3 with a mixture of experts for each feed-forward block.
    Qwen3Moe,
    /// Llama with a mixture of experts for each feed-forward block, and [`Multipliers`].
    GraniteMoe,
}

impl Architecture {
    const ALL: [Self; 6] = [Self::Llama, Self::Gpt2, Self::Qwen2, Self::Qwen3, Self::Qwen3Moe, Self::GraniteMoe];

    /// Its name in GGUF. The one in `config.json` differs only by underscores.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Gpt2 => "gpt2",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3moe",
            Self::GraniteMoe => "granitemoe",
        }
    }

    /// Whether GGUF reorders the rows of the queries and keys, to make neighbours of the channels that RoPE pairs.
    pub(crate) fn interleaves_pairs(self) -> bool {
        matches!(self, Self::Llama | Self::GraniteMoe)
    }

    fn has_experts(self) -> bool {
        matches!(self, Self::Qwen3Moe | Self::GraniteMoe)
    }

    fn named(name: &str) -> Result<Self> {
        let plain = name.replace('_', "");
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(&plain)).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Unsupported(format!("architecture {name:?}; the known ones are {known}"))
        })
    }
}

/// A model's architecture and sizes, known to be consistent.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// What a layer does.
    pub architecture: Architecture,
    /// How many layers there are.
    pub layers: usize,
    /// Channels between layers.
    pub width: usize,
    /// Channels inside a feed-forward block, or inside each of its experts.
    pub ffn_width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, which divide the query heads.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_size: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// What a norm adds to the variance.
    pub norm_epsilon: f32,
    /// The base of RoPE's wavelengths. A model with learned positions has none.
    pub rope_base: Option<f32>,
    /// The experts of each feed-forward block, if it has any.
    pub mixture: Option<Mixture>,
    /// Constant factors on the way through the model.
    pub multipliers: Multipliers,
}

/// How tokens are routed to experts: by the largest probabilities of a softmax over all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mixture {
    /// Experts in a layer.
    pub experts: usize,
    /// Those that each token goes to.
    pub used: usize,
    /// Whether their probabilities are scaled to add up to one.
    pub renormalize: bool,
}

/// Granite's constant factors. The default, which other architectures have, changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Multipliers {
    /// Multiplies a token's embedding.
    pub embedding: f32,
    /// Multiplies attention's scores, in place of one over the root of the head size.
    pub attention: Option<f32>,
    /// Multiplies what each block adds to the residual sum.
    pub residual: f32,
    /// Divides the logits.
    pub logit_divisor: f32,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { embedding: 1.0, attention: None, residual: 1.0, logit_divisor: 1.0 }
    }
}

/// Far above any model's sizes, and small enough that no product of two overflows.
const MAX_SIZE: usize = 1 << 30;

const DEFAULT_ROPE_BASE: f32 = 10_000.0;

/// Checks a size as it is read, so that the error has the key's name.
fn size(key: &str, value: Option<u64>) -> Result<usize> {
    let size = value.and_then(|value| usize::try_from(value).ok()).filter(|size| (1..=MAX_SIZE).contains(size));
    size.ok_or_else(|| Error::Invalid(format!("{key} must be a whole number from 1 to {MAX_SIZE}")))
}

fn positive(key: &str, value: Option<f64>) -> Result<f32> {
    let value = value.map(|value| value as f32).filter(|value| value.is_finite() && *value > 0.0);
    value.ok_or_else(|| Error::Invalid(format!("{key} must be a positive number")))
}

/// The head size of a model that does not state one.
fn even_share(width: usize, heads: usize) -> Result<usize> {
    let uneven = || Error::Invalid(format!("{heads} heads do not divide {width} channels"));
    width.is_multiple_of(heads).then_some(width / heads).ok_or_else(uneven)
}

impl Config {
    pub(crate) fn require_tokens(&self, tokens: &[u32]) -> Result<()> {
        let outside =
            |token| Err(Error::Argument(format!("token {token} is outside the vocabulary of {}", self.vocab)));
        tokens.iter().find(|&&token| token as usize >= self.vocab).map_or(Ok(()), outside)
    }

    /// Refuses a sequence of more tokens than the model has positions.
    #[doc(hidden)]
    pub fn require_room(&self, tokens: usize) -> Result<()> {
        if tokens <= self.context { Ok(()) } else { Err(Error::ContextExceeded { tokens, context: self.context }) }
    }

    fn validated(self) -> Result<Self> {
        let Self { heads, kv_heads, head_size, .. } = self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Invalid(format!("{kv_heads} key/value heads do not divide {heads} query heads")));
        }
        if self.rope_base.is_some() && !head_size.is_multiple_of(2) {
            return Err(Error::Invalid(format!("RoPE turns pairs of channels, but a head has {head_size}")));
        }
        if let Some(Mixture { experts, used, .. }) = self.mixture.filter(|mixture| mixture.used > mixture.experts) {
            return Err(Error::Invalid(format!("a token cannot go to {used} of {experts} experts")));
        }
        Ok(self)
    }
}

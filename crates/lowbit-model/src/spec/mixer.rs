//! The half of a layer that passes information between tokens.

use super::RopeSpec;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    Delta(DeltaSpec),
    Conv(ConvSpec),
}

/// Causal attention, with GQA if there are fewer KV heads than query heads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores, in place of one over the root of the head size.
    pub scale: Option<f32>,
    /// How many tokens a query sees, its own included.
    pub window: Option<usize>,
    /// The epsilon of an RMSNorm on each head of the queries and keys, before RoPE.
    pub qk_norm: Option<f32>,
    /// The same for the values. This norm has no weight.
    pub value_norm: Option<f32>,
    pub rope: Option<RopeSpec>,
    /// Whether each head has a learned score for no token at all.
    pub sinks: bool,
    /// Whether each head's query is followed by as many gates, whose sigmoids multiply its result.
    pub gated: bool,
    pub qkv: QkvSpec,
    pub output_bias: bool,
}

/// Where the queries, keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkvSpec {
    /// One projection.
    Fused { bias: bool },
    /// A projection for each.
    Separate { query_bias: bool, key_bias: bool, value_bias: bool },
    /// The values are the keys before their norm and RoPE.
    KeysAreValues { bias: bool },
    /// It has only queries, and reads the keys and values of this earlier layer.
    SharedKv { bias: bool, layer: usize },
}

impl AttentionSpec {
    /// With none of the options.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize, qkv: QkvSpec) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            scale: None,
            window: None,
            qk_norm: None,
            value_norm: None,
            rope: None,
            sinks: false,
            gated: false,
            qkv,
            output_bias: false,
        }
    }

    /// The channels of all query heads.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The same with their gates.
    pub fn gated_query_width(&self) -> usize {
        if self.gated { 2 * self.query_width() } else { self.query_width() }
    }

    /// The channels of all key heads, or of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    /// The channels of all its projections of the input.
    pub fn qkv_width(&self) -> usize {
        let kv_parts = match self.qkv {
            QkvSpec::Fused { .. } | QkvSpec::Separate { .. } => 2,
            QkvSpec::KeysAreValues { .. } => 1,
            QkvSpec::SharedKv { .. } => 0,
        };
        self.gated_query_width() + kv_parts * self.kv_width()
    }

    /// Whether it has keys and values of its own in the cache.
    pub fn has_kv(&self) -> bool {
        !matches!(self.qkv, QkvSpec::SharedKv { .. })
    }
}

/// A gated delta rule, with a short convolution before it and a gated RMSNorm after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaSpec {
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
    /// The tokens that the convolution sees.
    pub conv_width: usize,
    /// That of the norm.
    pub epsilon: f32,
    pub order: HeadOrder,
    /// Whether one tensor projects to both beta and the decay, a key head at a time.
    pub fused_gates: bool,
}

/// Which value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HeadOrder {
    /// Neighbours do.
    Grouped,
    /// Those do that are as far apart as there are key heads.
    Tiled,
    /// They are grouped here, and must be tiled in a GGUF file or an importance matrix.
    GroupedUntilGguf,
}

impl DeltaSpec {
    /// The channels of all queries, or of all keys.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The channels of the queries, keys and values, which go through the convolution.
    pub fn qkv_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Those, the norm's gates, and each head's beta and decay.
    pub fn projected_width(&self) -> usize {
        self.qkv_width() + self.value_width() + 2 * self.value_heads
    }
}

/// `C · conv(B · x)`, where B, C and x are projections of the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ConvSpec {
    pub channels: usize,
    /// The tokens that the convolution sees.
    pub conv_width: usize,
    /// Whether it and both projections have biases.
    pub biases: bool,
}

impl MixerSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }

    /// Refuses sizes that contradict each other.
    pub(super) fn validate(&self) -> Result<()> {
        let (shared, sharing, cause) = match *self {
            Self::Attention(AttentionSpec { heads, kv_heads, .. }) => {
                (kv_heads, heads, format!("{kv_heads} key/value heads do not divide {heads} query heads"))
            }
            Self::Delta(DeltaSpec { key_heads, value_heads, .. }) => {
                (key_heads, value_heads, format!("{key_heads} key heads do not divide {value_heads} value heads"))
            }
            Self::Conv(_) => return Ok(()),
        };
        if sharing.is_multiple_of(shared) { Ok(()) } else { Err(Error::Invalid(cause)) }
    }
}

impl From<AttentionSpec> for MixerSpec {
    fn from(attention: AttentionSpec) -> Self {
        Self::Attention(attention)
    }
}

//! What a model computes, as data. An [architecture](crate::arch) makes a [`ModelSpec`] of a model's settings; the
//! tensors that its files must hold and the layers that run it both follow from that.

mod ffn;
mod mixer;
mod rope;

pub(crate) use self::ffn::{FfnSpec, MlpActivation, MlpSpec, MoeSpec, Scores, SharedExpert};
pub(crate) use self::mixer::{AttentionSpec, ConvSpec, DeltaSpec, HeadOrder, MixerSpec, QkvSpec};
pub(crate) use self::rope::{PairFactors, RopeSpec, Yarn, blend};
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
    /// Squeezes the logits into `cap · tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// Whether its activations are known to pass f16's largest value.
    pub overflows_f16: bool,
}

/// `x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerSpec {
    pub mixer_norm: NormSpec,
    pub mixer: MixerSpec,
    pub ffn_norm: NormSpec,
    pub ffn: FfnSpec,
    /// A norm on whatever the layer adds to the residual stream, before it is added.
    pub post_norm: Option<NormSpec>,
    /// The width of an embedding that each token has for this layer alone, which a third block gates and adds.
    pub layer_embedding: Option<usize>,
    /// Whether a learned number multiplies the residual stream at the layer's end.
    pub output_scale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NormSpec {
    /// With a weight.
    Rms { epsilon: f32 },
    /// With a weight and a bias.
    Layer { epsilon: f32 },
}

impl NormSpec {
    pub fn epsilon(self) -> f32 {
        let (Self::Rms { epsilon } | Self::Layer { epsilon }) = self;
        epsilon
    }
}

impl ModelSpec {
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.layers.iter().filter_map(|layer| layer.mixer.attention())
    }

    /// The window of the layers that have one. A model has one length for them all.
    pub fn window(&self) -> Option<usize> {
        self.attentions().find_map(|attention| attention.window)
    }

    /// The width of [`LayerSpec::layer_embedding`], which all layers have or none.
    pub fn layer_embedding(&self) -> Option<usize> {
        self.layers[0].layer_embedding
    }

    /// Refuses sizes that contradict each other.
    pub fn validate(&self) -> Result<()> {
        self.layers.iter().try_for_each(|layer| layer.mixer.validate().and(layer.ffn.validate()))
    }
}

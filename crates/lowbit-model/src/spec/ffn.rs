//! The half of a layer that works on each token alone.

use lowbit::Gate;

use crate::{Error, Result};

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
    /// A function of `gate(x)` and `up(x)`.
    Gated { function: Gate, gate_bias: bool },
    /// SwiGLU, where the gate is the first half of the up projection's tensor.
    FusedSwiGlu,
    /// `gelu(up(x))`, in the approximation by tanh.
    Gelu,
}

impl MlpSpec {
    /// Without biases.
    pub fn gated(width: usize, function: Gate) -> Self {
        let activation = MlpActivation::Gated { function, gate_bias: false };
        Self { width, activation, up_bias: false, down_bias: false }
    }
}

/// Gated MLPs, of which a token goes to those with the best scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeSpec {
    pub experts: usize,
    /// The experts that each token goes to.
    pub top_k: usize,
    /// Channels inside each expert.
    pub width: usize,
    pub function: Gate,
    /// Whether the router and the experts have biases.
    pub biases: bool,
    pub scores: Scores,
    /// Whether the chosen experts' scores are scaled to add up to one.
    pub renormalize: bool,
    /// What every token goes through besides.
    pub shared: Option<SharedExpert>,
}

/// What a router makes of its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scores {
    Softmax,
    Sigmoid {
        /// Whether each expert has a bias that counts for the choice, but not for the weight.
        selection_bias: bool,
        /// What renormalizing adds to the sum.
        epsilon: f32,
        /// Multiplies the weights in the end.
        scale: f32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SharedExpert {
    /// Its result is added as it is.
    Plain(MlpSpec),
    /// The sigmoid of one more logit of the router multiplies its result.
    Gated(MlpSpec),
    /// It is the layer's MLP, and the experts stand beside it as in Gemma 4: they and the router have RMSNorms of their
    /// own before them, each of the two results has one after it, and each expert has a scale.
    Beside { mlp: MlpSpec, epsilon: f32 },
}

impl FfnSpec {
    /// Refuses sizes that contradict each other.
    pub(super) fn validate(&self) -> Result<()> {
        match *self {
            Self::Moe(MoeSpec { experts, top_k, .. }) if top_k > experts => {
                Err(Error::Invalid(format!("a token cannot go to {top_k} of {experts} experts")))
            }
            Self::Mlp(mlp) | Self::Moe(MoeSpec { shared: Some(SharedExpert::Beside { mlp, .. }), .. })
                if mlp.width == 0 =>
            {
                Err(Error::Invalid("an MLP has no channels".into()))
            }
            _ => Ok(()),
        }
    }
}

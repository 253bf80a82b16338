//! The feed-forward block of a layer: one network, or a mixture of experts.

use lowbit::{
    Activations, DType, ExpertLinear, Experts, Gelu, Producer, Rotation, Router, Stream, SwiGlu, Tensor, View, ViewMut,
};

use super::Model;
use super::layer::{Buffers, Norm, Projection, Sums};
use crate::Result;

pub(super) enum FeedForward {
    Dense(Dense),
    Mixed(Box<Mixed>),
}

pub(super) struct Dense {
    /// The gate, if there is one, and the up projection: side by side if they are rotated, and otherwise gated.
    pub expand: Projection,
    pub contract: Projection,
}

pub(super) struct Mixed {
    /// Gives a logit for each expert.
    pub scorer: Projection,
    pub router: Router,
    pub expand: Expansion,
    pub contract: ExpertProduct,
}

/// The experts' gates and up projections, which take one pass if they have one format.
pub(super) enum Expansion {
    Fused(Box<ExpertProduct>),
    Apart(Box<[ExpertProduct; 2]>),
}

pub(super) struct ExpertProduct {
    pub experts: Experts,
    pub rotation: Option<Rotation>,
    pub activations: Activations,
}

/// What the block works in. A buffer that the model has no use for is empty.
pub(super) struct Scratch {
    /// For each token, or each of its experts, the gate and the up projection where they are stored before they meet.
    expanded: Tensor,
    /// The input of the contraction: `[tokens, channels]`, or `[tokens, experts used, channels]`.
    pub activated: Tensor,
    /// The experts that each token goes to.
    pub chosen: Tensor,
    logits: Tensor,
    shares: Tensor,
    outputs: Tensor,
}

impl Scratch {
    pub fn new(stream: &Stream, model: &Model, rows: usize) -> Result<Self> {
        let config = &model.config;
        let (experts, used) = config.mixture.map_or((0, 0), |mixture| (mixture.experts, mixture.used));
        let stored = model.layers.iter().map(|layer| layer.ffn.stored_expansions()).max().unwrap_or(0);
        let (expanded, activated) = match config.mixture {
            None => (vec![rows, stored * config.ffn_width], vec![rows, config.ffn_width]),
            Some(_) => (vec![stored, rows, used, config.ffn_width], vec![rows, used, config.ffn_width]),
        };
        Ok(Self {
            expanded: Tensor::zeros(stream, model.dtype, expanded)?,
            activated: Tensor::zeros(stream, model.dtype, activated)?,
            chosen: Tensor::zeros(stream, DType::U32, [rows, used])?,
            logits: Tensor::zeros(stream, DType::F32, [rows, experts])?,
            shares: Tensor::zeros(stream, DType::F32, [rows, used])?,
            outputs: Tensor::zeros(stream, DType::F32, [rows, used, config.width])?,
        })
    }
}

impl FeedForward {
    /// From the sum, through its norm, to the next `update`.
    pub fn run(&self, stream: &Stream, norm: &Norm, Buffers { sums, ffn: scratch, .. }: &mut Buffers) -> Result<()> {
        match self {
            Self::Dense(dense) => dense.run(stream, norm, sums, scratch),
            Self::Mixed(mixed) => {
                norm.run(stream, true, sums)?;
                mixed.run(stream, sums.normed.view(), scratch, sums.update.view_mut())
            }
        }
    }

    pub fn projections(&self) -> Vec<&Projection> {
        match self {
            Self::Dense(dense) => vec![&dense.expand, &dense.contract],
            Self::Mixed(mixed) => vec![&mixed.scorer],
        }
    }

    /// How many of the gate and the up projection pass through [`Scratch::expanded`].
    fn stored_expansions(&self) -> usize {
        match self {
            Self::Dense(dense) if dense.expand.gated => 0,
            Self::Dense(dense) => dense.expand.rows() / dense.contract.first_weight().columns(),
            Self::Mixed(mixed) if matches!(mixed.expand, Expansion::Apart(_)) => 2,
            Self::Mixed(_) => 0,
        }
    }
}

impl Dense {
    fn run(&self, stream: &Stream, norm: &Norm, sums: &mut Sums, scratch: &mut Scratch) -> Result<()> {
        let Scratch { expanded, activated, .. } = scratch;
        if self.expand.gated {
            norm.feed(stream, true, sums, &self.expand, activated.view_mut())?;
            return self.contract.run(stream, activated.view(), sums.update.view_mut());
        }
        norm.feed(stream, true, sums, &self.expand, expanded.view_mut())?;
        let (expanded, width, y) = (expanded.view(), activated.shape()[1], sums.update.view_mut());
        if expanded.shape()[1] == width {
            Gelu::Tanh.run(stream, expanded, &mut *activated)?;
            return self.contract.run(stream, activated.view(), y);
        }
        let (gate, up) = (expanded.narrow(1, 0..width)?, expanded.narrow(1, width..2 * width)?);
        self.contract.run_after(stream, Producer::silu_mul(gate, up), activated.view_mut(), y)
    }
}

impl Mixed {
    fn run(&self, stream: &Stream, x: View, scratch: &mut Scratch, y: ViewMut) -> Result<()> {
        let Scratch { expanded, activated, chosen, logits, shares, outputs } = scratch;
        self.scorer.run(stream, x, logits.view_mut())?;
        self.router.run(stream, &*logits, &mut *chosen, &mut *shares)?;
        match &self.expand {
            Expansion::Fused(both) => both.run(stream, x, chosen, activated.view_mut())?,
            Expansion::Apart(parts) => {
                for (index, part) in parts.iter().enumerate() {
                    part.run(stream, x, chosen, expanded.view_mut().select(0, index)?)?;
                }
                let (gate, up) = (expanded.view().select(0, 0)?, expanded.view().select(0, 1)?);
                SwiGlu::new().run(stream, gate, up, &mut *activated)?;
            }
        }
        self.contract.run(stream, activated.view(), chosen, outputs.view_mut())?;
        Ok(lowbit::combine(stream, &*outputs, &*shares, y)?)
    }
}

impl ExpertProduct {
    fn run(&self, stream: &Stream, x: View, chosen: &Tensor, y: ViewMut) -> Result<()> {
        let product = self.rotation.iter().fold(ExpertLinear::new(&self.experts), ExpertLinear::rotation);
        Ok(product.activations(self.activations).run(stream, x, chosen, y)?)
    }
}

//! The feed-forward block of a layer: one network, or a mixture of experts.

use lowbit::{DType, Gelu, Stream, SwiGlu, Tensor, View, ViewMut};

use super::Model;
use super::layer::Projection;
use crate::Result;

pub(super) enum FeedForward {
    Dense(Dense),
}

pub(super) struct Dense {
    /// The gate, if there is one, and the up projection, side by side.
    pub expand: Projection,
    pub contract: Projection,
}

/// What the block works in. A buffer that the model has no use for is empty.
pub(super) struct Scratch {
    /// For each token, or each of its experts, the gate and the up projection where they are stored before they meet.
    expanded: Tensor,
    /// The input of the contraction: `[tokens, channels]`, or `[tokens, experts used, channels]`.
    pub activated: Tensor,
    /// The experts that each token goes to.
    pub chosen: Tensor,
}

impl Scratch {
    pub fn new(stream: &Stream, model: &Model, rows: usize) -> Result<Self> {
        let config = &model.config;
        let used = config.mixture.map_or(0, |mixture| mixture.used);
        let stored = model.layers.iter().map(|layer| layer.ffn.stored_expansions()).max().unwrap_or(0);
        let (expanded, activated) = match config.mixture {
            None => (vec![rows, stored * config.ffn_width], vec![rows, config.ffn_width]),
            Some(_) => (vec![stored, rows, used, config.ffn_width], vec![rows, used, config.ffn_width]),
        };
        Ok(Self {
            expanded: Tensor::zeros(stream, model.dtype, expanded)?,
            activated: Tensor::zeros(stream, model.dtype, activated)?,
            chosen: Tensor::zeros(stream, DType::U32, [rows, used])?,
        })
    }
}

impl FeedForward {
    pub fn run(&self, stream: &Stream, x: View, scratch: &mut Scratch, y: ViewMut) -> Result<()> {
        match self {
            Self::Dense(dense) => dense.run(stream, x, scratch, y),
        }
    }

    /// How many of the gate and the up projection pass through [`Scratch::expanded`].
    fn stored_expansions(&self) -> usize {
        match self {
            Self::Dense(dense) => dense.expand.rows() / dense.contract.first_weight().columns(),
        }
    }
}

impl Dense {
    fn run(&self, stream: &Stream, x: View, scratch: &mut Scratch, y: ViewMut) -> Result<()> {
        let Scratch { expanded, activated, .. } = scratch;
        self.expand.run(stream, x, expanded.view_mut())?;
        let (expanded, width) = (expanded.view(), activated.shape()[1]);
        if expanded.shape()[1] == width {
            Gelu::Tanh.run(stream, expanded, &mut *activated)?;
        } else {
            let (gate, up) = (expanded.narrow(1, 0..width)?, expanded.narrow(1, width..2 * width)?);
            SwiGlu::new().run(stream, gate, up, &mut *activated)?;
        }
        self.contract.run(stream, activated.view(), y)
    }
}

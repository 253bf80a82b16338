//! The dense feed-forward block.

use lowbit::{DType, Gelu, Producer, Stream, View};

use super::{Buffer, Hidden, Loader, Norm, Projection};
use crate::Result;
use crate::spec::{MlpActivation, MlpSpec};

pub(super) struct Mlp {
    width: usize,
    /// The gate, if there is one, and the up projection.
    pub gate_up: Projection,
    activation: Activation,
    pub down: Projection,
}

/// The activation, and the launch that computes it.
#[derive(Clone, Copy)]
enum Activation {
    /// In the epilogue of `gate_up`.
    SwiGluInEpilogue,
    /// In the prologue that rotates the input of `down`.
    SwiGluInPrologue,
    /// In a launch of its own.
    Gelu,
}

pub(super) struct Buffers {
    /// The results of `gate_up`, where they are stored before the activation.
    gate_up: Buffer,
    activated: Buffer,
}

impl Buffers {
    pub fn new(stream: &Stream, layers: &[&Mlp], dtype: DType, max_tokens: usize) -> Result<Self> {
        Ok(Self {
            gate_up: Buffer::new(stream, dtype, max_tokens, layers.iter().map(|mlp| mlp.stored_width()))?,
            activated: Buffer::new(stream, dtype, max_tokens, layers.iter().map(|mlp| mlp.width))?,
        })
    }
}

impl Mlp {
    pub fn load(loader: &Loader, spec: MlpSpec) -> Result<Self> {
        let up = ("ffn_up", spec.up_bias);
        let (gate_up, activation) = match spec.activation {
            MlpActivation::Gelu => (loader.projection(&[up])?, Activation::Gelu),
            MlpActivation::SwiGlu { gate_bias } => {
                let gate = ("ffn_gate", gate_bias);
                if loader.is_rotated(loader.weight(gate.0)?) || loader.is_rotated(loader.weight(up.0)?) {
                    (loader.projection(&[gate, up])?, Activation::SwiGluInPrologue)
                } else {
                    (loader.gated_projection(gate, up)?, Activation::SwiGluInEpilogue)
                }
            }
        };
        Ok(Self { width: spec.width, gate_up, activation, down: loader.projection(&[("ffn_down", spec.down_bias)])? })
    }

    pub fn run(&self, stream: &Stream, norm: &Norm, hidden: &mut Hidden, buffers: &mut Buffers) -> Result<()> {
        let tokens = hidden.tokens();
        let stored_shape = [tokens, self.stored_width()];
        let activated = buffers.activated.view_mut([tokens, self.width])?;
        match self.activation {
            Activation::SwiGluInEpilogue => norm.project(stream, hidden, &self.gate_up, activated)?,
            Activation::Gelu => {
                norm.project(stream, hidden, &self.gate_up, buffers.gate_up.view_mut(stored_shape)?)?;
                Gelu::Tanh.run(stream, buffers.gate_up.view(stored_shape)?, activated)?;
            }
            Activation::SwiGluInPrologue => {
                norm.project(stream, hidden, &self.gate_up, buffers.gate_up.view_mut(stored_shape)?)?;
                let both = buffers.gate_up.view([tokens, 2, self.width])?;
                let swiglu = Producer::silu_mul(both.select(1, 0)?, both.select(1, 1)?);
                return self.down.run_after(stream, swiglu, activated, hidden.update()?);
            }
        }
        self.down.run(stream, self.activated(buffers, tokens)?, hidden.update()?)
    }

    /// The input of the down projection.
    pub fn activated<'a>(&self, buffers: &'a Buffers, tokens: usize) -> Result<View<'a>> {
        buffers.activated.view([tokens, self.width])
    }

    /// The channels that pass through [`Buffers::gate_up`].
    fn stored_width(&self) -> usize {
        match self.activation {
            Activation::SwiGluInEpilogue => 0,
            Activation::SwiGluInPrologue => 2 * self.width,
            Activation::Gelu => self.width,
        }
    }
}

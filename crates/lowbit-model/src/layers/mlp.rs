//! The dense feed-forward block.

use lowbit::{DType, Gate, Gelu, Producer, Stream};

use super::{Buffer, Hidden, Loader, Norm, Pass, Projection};
use crate::Result;
use crate::schema::MlpStems;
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
    GateInEpilogue,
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
    pub fn load(loader: &Loader, [gate, up, down]: MlpStems, spec: MlpSpec) -> Result<Self> {
        let is_rotated = |stem| loader.weight(stem).map(|entry| loader.is_rotated(entry));
        let up = (up, spec.up_bias);
        let (gate_up, activation) = match spec.activation {
            MlpActivation::Gelu => (loader.projection(&[up])?, Activation::Gelu),
            MlpActivation::FusedSwiGlu => match loader.gated_halves(up.0)? {
                Some(gated) => (gated, Activation::GateInEpilogue),
                None => (loader.projection(&[up])?, Activation::SwiGluInPrologue),
            },
            MlpActivation::Gated { function, gate_bias } => {
                let order = |stem| loader.weight(stem).map(|entry| loader.column_order(entry));
                let inputs_differ = is_rotated(gate)? || is_rotated(up.0)? || order(gate)? != order(up.0)?;
                if function == Gate::SwiGlu && inputs_differ {
                    (loader.projection(&[(gate, gate_bias), up])?, Activation::SwiGluInPrologue)
                } else {
                    (loader.gated_projection((gate, gate_bias), up, function)?, Activation::GateInEpilogue)
                }
            }
        };
        Ok(Self { width: spec.width, gate_up, activation, down: loader.projection(&[(down, spec.down_bias)])? })
    }

    /// From the residual stream through `norm`, or else from the latest norm's result, to the next update.
    pub fn run(&self, pass: &Pass, norm: Option<&Norm>, hidden: &mut Hidden, buffers: &mut Buffers) -> Result<()> {
        let tokens = hidden.tokens();
        let (stored, activated) = ([tokens, self.stored_width()], [tokens, self.width]);
        let projected = match self.activation {
            Activation::GateInEpilogue => buffers.activated.view_mut(activated)?,
            Activation::SwiGluInPrologue | Activation::Gelu => buffers.gate_up.view_mut(stored)?,
        };
        match norm {
            Some(norm) => norm.project(pass, hidden, &self.gate_up, projected)?,
            None => self.gate_up.run(pass, hidden.normed()?, projected)?,
        }
        match self.activation {
            Activation::GateInEpilogue => {}
            Activation::Gelu => {
                Gelu::Tanh.run(pass.stream, buffers.gate_up.view(stored)?, buffers.activated.view_mut(activated)?)?;
            }
            Activation::SwiGluInPrologue => {
                let both = buffers.gate_up.view([tokens, 2, self.width])?;
                let swiglu = Producer::silu_mul(both.select(1, 0)?, both.select(1, 1)?);
                return self.down.run_after(pass, swiglu, buffers.activated.view_mut(activated)?, hidden.update()?);
            }
        }
        self.down.run(pass, buffers.activated.view(activated)?, hidden.update()?)
    }

    /// The channels that pass through [`Buffers::gate_up`].
    fn stored_width(&self) -> usize {
        match self.activation {
            Activation::GateInEpilogue => 0,
            Activation::SwiGluInPrologue => 2 * self.width,
            Activation::Gelu => self.width,
        }
    }
}

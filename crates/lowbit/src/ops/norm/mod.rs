//! Normalising rows, with or without a residual add before it or a gate after it.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
pub(super) mod cpu;
mod gpu;

use crate::error::require;
use crate::kernel::fold::fold;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Result, Stream, View, ViewMut};

/// `y = x / √(mean(x²) + ε) · weight`, over the last dimension.
///
/// ```
/// # use lowbit::{Device, RmsNorm, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (x, weight) = (Tensor::from_slice(&stream, &[4f32, -4.0], [2])?, Tensor::from_slice(&stream, &[1f32, 3.0], [2])?);
/// let mut y = Tensor::from_slice(&stream, &[0f32; 2], [2])?;
/// RmsNorm::new(0.0).weight(&weight).run(&stream, &x, &mut y)?;
/// assert_eq!(y.view().to_vec::<f32>(&stream)?, [1.0, -3.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a>(pub(super) Norm<'a>);

/// `y = (x − mean(x)) / √(variance(x) + ε) · weight + bias`, over the last dimension.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm<'a>(Norm<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Norm<'a> {
    /// Whether the mean is taken off first.
    centred: bool,
    pub epsilon: f32,
    pub weight: Option<View<'a>>,
    bias: Option<View<'a>>,
    /// Whether a gate passes through the sigmoid, rather than SiLU.
    pub sigmoid_gate: bool,
}

/// Views of one shape, which has three dimensions and is not empty. Without `x`, the input is `y`.
struct Operands<'a> {
    x: Option<View<'a>>,
    residual: Option<ViewMut<'a>>,
    /// No call has both this and a residual.
    gate: Option<View<'a>>,
    y: ViewMut<'a>,
}

macro_rules! common_to_norms {
    ($Norm:ident, $op:literal, centred: $centred:literal) => {
        impl<'a> $Norm<'a> {
            /// A norm with this ε and no weight.
            pub fn new(epsilon: f32) -> Self {
                Self(Norm { centred: $centred, epsilon, weight: None, bias: None, sigmoid_gate: false })
            }

            /// Multiplies by a weight of shape `[D]`, in any float type.
            pub fn weight(self, weight: impl Into<View<'a>>) -> Self {
                Self(Norm { weight: Some(weight.into()), ..self.0 })
            }

            /// `x` and `y` are `[…, D]`, each f32, f16 or bf16.
            pub fn run<'b>(&self, stream: &Stream, x: impl Into<View<'b>>, y: impl Into<ViewMut<'b>>) -> Result<()> {
                self.0.run($op, stream, Operands { x: Some(x.into()), residual: None, gate: None, y: y.into() })
            }

            /// Replaces each row of `x` with its norm.
            pub fn run_in_place<'b>(&self, stream: &Stream, x: impl Into<ViewMut<'b>>) -> Result<()> {
                self.0.run($op, stream, Operands { x: None, residual: None, gate: None, y: x.into() })
            }

            /// Adds `x` to `residual`, and writes the norm of the rounded sum to `y`, in one launch.
            pub fn run_with_residual<'b>(
                &self,
                stream: &Stream,
                x: impl Into<View<'b>>,
                residual: impl Into<ViewMut<'b>>,
                y: impl Into<ViewMut<'b>>,
            ) -> Result<()> {
                let residual = Some(residual.into());
                self.0.run($op, stream, Operands { x: Some(x.into()), residual, gate: None, y: y.into() })
            }
        }
    };
}
common_to_norms!(RmsNorm, "rms_norm", centred: false);
common_to_norms!(LayerNorm, "layer_norm", centred: true);

impl RmsNorm<'_> {
    /// Has [`run_gated`](Self::run_gated) multiply by `sigmoid(gate)`.
    pub fn sigmoid_gate(self) -> Self {
        Self(Norm { sigmoid_gate: true, ..self.0 })
    }

    /// Writes the norm of `x` times `silu(gate)`, in one launch. All three are `[…, D]`, each f32, f16 or bf16.
    pub fn run_gated<'b>(
        &self,
        stream: &Stream,
        x: impl Into<View<'b>>,
        gate: impl Into<View<'b>>,
        y: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let operands = Operands { x: Some(x.into()), residual: None, gate: Some(gate.into()), y: y.into() };
        self.0.run("rms_norm", stream, operands)
    }
}

impl<'a> LayerNorm<'a> {
    /// Adds a bias of shape `[D]`, in any float type.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self(Norm { bias: Some(bias.into()), ..self.0 })
    }
}

impl Norm<'_> {
    /// Refuses settings that do not fit rows of `d`.
    pub fn check(&self, op: &'static str, stream: &Stream, d: usize) -> Result<()> {
        require!(d <= MAX_EXTENT, Shape, op, "rows are {d} long; the limit is {MAX_EXTENT}");
        let epsilon = self.epsilon;
        require!(epsilon.is_finite() && epsilon >= 0.0, Argument, op, "epsilon is {epsilon}, not a number from 0 up");
        for (name, vector) in [("the norm's weight", self.weight), ("the norm's bias", self.bias)] {
            let Some(vector) = vector else { continue };
            vector.require_floats(stream, op, name)?;
            require!(vector.shape() == [d], Shape, op, "{name} is {:?}, but rows are {d} long", vector.shape());
        }
        Ok(())
    }

    fn run(&self, op: &'static str, stream: &Stream, Operands { x, residual, gate, y }: Operands) -> Result<()> {
        let views = [x, residual.as_ref().map(ViewMut::view), gate, Some(y.view())];
        super::require_alike(op, stream, ["x", "residual", "gate", if x.is_some() { "y" } else { "x" }], &views)?;
        let shape = fold::<3, _>(op, &views)?;
        self.check(op, stream, shape[2])?;
        let operands = Operands {
            x: x.map(|x| x.reshape(shape)).transpose()?,
            residual: residual.map(|residual| residual.reshape(shape)).transpose()?,
            gate: gate.map(|gate| gate.reshape(shape)).transpose()?,
            y: y.reshape(shape)?,
        };
        match &stream.queue {
            _ if shape.contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self, operands),
            Queue::Gpu(queue) => gpu::run(queue, self, operands),
        }
    }
}

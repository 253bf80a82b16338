//! The functions that join a gate and an up projection.

use crate::Result;
use crate::cpu::math::{gated, gelu_tanh};
use crate::error::require;

/// The function of a gated linear unit. It is an op of its own, and a setting of the gated matmuls:
/// [`Linear::gate`](crate::Linear::gate), [`MergedLinear::gate`](crate::MergedLinear::gate) and
/// [`ExpertLinear::gate`](crate::ExpertLinear::gate).
///
/// ```
/// # use lowbit::{DType, Device, Gate, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let gate = Tensor::from_slice(&stream, &[0f32], [1, 1])?;
/// let up = Tensor::from_slice(&stream, &[2f32, 6.0], [1, 2])?;
/// let mut out = Tensor::zeros(&stream, DType::F32, [1, 2])?;
/// Gate::Sigmoid.run(&stream, &gate, &up, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [1.0, 3.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Gate {
    /// `silu(gate) · up`.
    #[default]
    SwiGlu,
    /// `gelu(gate) · up`, with the tanh approximation, as in Gemma.
    GeGlu,
    /// `g · sigmoid(alpha · g) · (u + 1)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, as in gpt-oss.
    ClampedSwiGlu {
        /// It is finite; gpt-oss has 1.702.
        alpha: f32,
        /// It is not negative; gpt-oss has 7.
        limit: f32,
    },
    /// `gate · up` where the gate is above the threshold, and zero elsewhere, as in ProSparse.
    FatRelu {
        /// With zero it is ReGLU.
        threshold: f32,
    },
    /// `sigmoid(gate) · up`, as in Qwen 3.5's attention output and shared expert.
    Sigmoid,
}

impl Gate {
    pub(crate) fn check(self, op: &'static str) -> Result<()> {
        match self {
            Self::ClampedSwiGlu { alpha, limit } => {
                require!(alpha.is_finite(), Argument, op, "the gate's alpha is {alpha}");
                require!(limit >= 0.0, Argument, op, "the gate's limit is {limit}, not zero or more");
            }
            Self::FatRelu { threshold } => require!(!threshold.is_nan(), Argument, op, "the threshold is NaN"),
            Self::SwiGlu | Self::GeGlu | Self::Sigmoid => {}
        }
        Ok(())
    }

    /// Checks the setting of a matmul. One that is not gated would ignore it, and so takes only the default.
    pub(crate) fn check_setting(self, op: &'static str, is_gated: bool) -> Result<()> {
        require!(is_gated || self == Self::default(), Argument, op, "the gate is {self:?}, but nothing is gated");
        self.check(op)
    }

    /// Replaces each of `gates` with its result, on the CPU. The gate has been checked.
    #[inline(always)]
    pub(crate) fn apply(self, gates: &mut [f32], ups: &[f32]) {
        #[inline(always)]
        fn each(gates: &mut [f32], ups: &[f32], function: impl Fn(f32, f32) -> f32) {
            for (gate, &up) in gates.iter_mut().zip(ups) {
                *gate = function(*gate, up);
            }
        }
        match self {
            Self::SwiGlu => each(gates, ups, |gate, up| gated(gate, gate) * up),
            Self::GeGlu => each(gates, ups, |gate, up| gelu_tanh(gate) * up),
            Self::ClampedSwiGlu { alpha, limit } => each(gates, ups, |gate, up| {
                // `min` would lose a NaN.
                let gate = if gate > limit { limit } else { gate };
                gated(gate, alpha * gate) * (up.clamp(-limit, limit) + 1.0)
            }),
            Self::FatRelu { threshold } => each(gates, ups, |gate, up| if gate <= threshold { 0.0 } else { gate } * up),
            Self::Sigmoid => each(gates, ups, |gate, up| gated(1.0, gate) * up),
        }
    }
}

//! Functions of one element.

use super::{Function, Gelu, Map, Source, require_same_shape};
use crate::{Result, Stream, View, ViewMut};

/// A function of each element, with PyTorch's meaning. The operands may have any types of number.
///
/// Those from `Neg` to `Affine` also compute in integers, which wrap. The others need an output of floats.
///
/// ```
/// # use lowbit::{Device, Tensor, Unary};
/// # let stream = Device::cpu().stream()?;
/// let mut x = Tensor::from_slice(&stream, &[4f32, 9.0], [2])?;
/// Unary::Sqrt.run_in_place(&stream, &mut x)?;
/// assert_eq!(x.view().to_vec::<f32>(&stream)?, [2.0, 3.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unary {
    /// `−x`.
    Neg,
    /// `|x|`.
    Abs,
    /// −1, 0 or 1. A NaN gives 0.
    Sign,
    /// `x²`.
    Sqr,
    /// The nearest whole number below.
    Floor,
    /// The nearest whole number above.
    Ceil,
    /// The nearest whole number, and of two the even one.
    Round,
    /// `max(x, 0)`. A NaN stays a NaN.
    Relu,
    /// `scale · x + shift`.
    #[allow(missing_docs, reason = "the formula names them")]
    Affine { scale: f64, shift: f64 },
    /// `1 / x`.
    Recip,
    /// `√x`.
    Sqrt,
    /// `eˣ`.
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The hyperbolic tangent.
    Tanh,
    /// The error function.
    Erf,
    /// `x` above zero, and elsewhere `eˣ − 1` times this α.
    Elu(f64),
    /// `x · Φ(x)`.
    Gelu(Gelu),
    /// `x · sigmoid(x)`.
    Silu,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x` to this power.
    Powf(f64),
}

impl Unary {
    /// `x` and `out` have one shape.
    pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
        let (x, out) = (x.into(), out.into());
        require_same_shape("unary", &x, &out)?;
        self.map().run(stream, &[Source::Named("x", x)], out)
    }

    /// Replaces each element of `x` with its result.
    pub fn run_in_place<'a>(&self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
        self.map().run(stream, &[Source::Output], x.into())
    }

    fn map(self) -> Map {
        let map = |function| Map::new("unary", function);
        match self {
            Self::Neg => map(Function::Neg),
            Self::Abs => map(Function::Abs),
            Self::Sign => map(Function::Sign),
            Self::Sqr => map(Function::Sqr),
            Self::Floor => map(Function::Floor),
            Self::Ceil => map(Function::Ceil),
            Self::Round => map(Function::Round),
            Self::Relu => map(Function::Relu),
            Self::Affine { scale, shift } => map(Function::Affine).with([scale, shift]),
            Self::Recip | Self::Powf(-1.0) => map(Function::Recip),
            Self::Sqrt | Self::Powf(0.5) => map(Function::Sqrt),
            Self::Exp => map(Function::Exp),
            Self::Log => map(Function::Log),
            Self::Sin => map(Function::Sin),
            Self::Cos => map(Function::Cos),
            Self::Tanh => map(Function::Tanh),
            Self::Erf => map(Function::Erf),
            Self::Elu(alpha) => map(Function::Elu).with([alpha, 0.0]),
            Self::Gelu(gelu) => map(gelu.map().function),
            Self::Silu => map(Function::Silu),
            Self::Sigmoid => map(Function::Sigmoid),
            Self::Powf(exponent) => map(Function::Powf).with([exponent, 0.0]),
        }
    }
}

//! The product of activations with a weight.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
pub(crate) mod cpu;
pub(crate) mod gpu;
mod input;

use std::fmt;
use std::str::FromStr;

pub use input::{Encoded, Input};

use crate::error::require;
use crate::weight::{MAX_EXTENT, Placed};
use crate::{DeviceKind, Error, Format, Result, Stream, View, ViewMut, Weight};

/// What the activations are rounded to before they meet the weight. Sums are always exact integers or f32.
///
/// It displays in lower case and parses in any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// `Int8` for a block format on the CPU, and otherwise `Native`.
    #[default]
    Auto,
    /// Floats of at least 16 bits, for a relative error under 5e-3. An f32 weight times f32 activations stays in f32.
    Native,
    /// 8-bit integers with a scale for each 32, for a relative error under 1.2e-2. Block formats only.
    Int8,
}

/// `y = x Wᵀ + bias`, for a weight of N rows and K columns.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    weight: &'a Weight,
    bias: Option<View<'a>>,
    activations: Activations,
    exact: bool,
    /// Tests and benchmarks set this to reach a kernel that would not be chosen.
    pub(crate) tiling: Option<gpu::Tiling>,
}

/// The checked operands of a product: `x` is `[M, K]`, `y` is `[M, N]` and not empty, and `bias` is `[N]`.
pub(crate) struct Operands<'a> {
    pub x: Input<'a>,
    pub y: ViewMut<'a>,
    pub bias: Option<View<'a>>,
    /// Whether the activations are encoded to int8.
    pub int8: bool,
    /// Whether the weight must not be rounded.
    pub exact: bool,
}

impl<'a> Linear<'a> {
    /// A product with no bias and [`Activations::Auto`].
    pub fn new(weight: &'a Weight) -> Self {
        Self { weight, bias: None, activations: Activations::Auto, exact: false, tiling: None }
    }

    /// Adds a bias of shape `[N]`, in any float type, before the result is rounded.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Chooses the precision of the activations.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Multiplies by the weight's exact values, as the CPU and int8 activations always do.
    ///
    /// Otherwise a GPU rounds each to the activations' 16 bits, which a model notices most in its output layer. This
    /// costs little for a few tokens, and several times the time for many.
    pub fn exact_weights(self) -> Self {
        Self { exact: true, ..self }
    }

    /// `x` is `[…, K]` and `y` is `[…, N]`, each f32, f16 or bf16, with any strides that make them matrices.
    /// `x` may also be [`Encoded`].
    pub fn run<'b>(&self, stream: &Stream, x: impl Into<Input<'b>>, y: impl Into<ViewMut<'b>>) -> Result<()> {
        const OP: &str = "linear";
        let (x, y, weight) = (x.into(), y.into(), self.weight);
        let placed = weight.on(stream, OP)?;
        let n = weight.rows();
        x.require_columns(stream, OP, weight.columns())?;
        y.require_floats(stream, OP, "y")?;
        let fits = y.shape().split_last() == Some((&n, x.leading()));
        require!(fits, Shape, OP, "y is {:?}, but x is {x} and the weight has {n} rows", y.shape());
        if let Some(bias) = &self.bias {
            bias.require_floats(stream, OP, "bias")?;
            require!(bias.shape() == [n], Shape, OP, "bias is {:?}, but the weight has {n} rows", bias.shape());
        }
        let int8 = x.is_int8(stream, OP, self.activations, weight.format())?;

        let operands = Operands { x: x.rows(OP)?, y: y.rows(OP)?, bias: self.bias, int8, exact: self.exact };
        let m = operands.y.shape()[0];
        require!(m <= MAX_EXTENT, Shape, OP, "x has {m} rows; the limit is {MAX_EXTENT}");
        match placed {
            _ if m == 0 || n == 0 => Ok(()),
            Placed::Cpu(cpu, packed) => cpu::run(cpu, packed, operands),
            Placed::Gpu(queue, packed) => gpu::run(queue, packed, operands, self.tiling),
        }
    }
}

impl Activations {
    /// What `Auto` stands for.
    pub(crate) fn resolve(self, stream: &Stream, format: Format) -> Self {
        match self {
            Self::Auto if stream.device().kind() == DeviceKind::Cpu && !format.is_dense() => Self::Int8,
            Self::Auto => Self::Native,
            chosen => chosen,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Native => "native",
            Self::Int8 => "int8",
        }
    }
}

impl fmt::Display for Activations {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Activations {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Auto, Self::Native, Self::Int8].into_iter().find(|a| a.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::UnknownName {
            what: "activations",
            name: name.into(),
            expected: "auto, native or int8",
        })
    }
}

//! Functions of two or three elements, with broadcasting.

use super::{Function, Map, Source};
use crate::error::require;
use crate::{Result, Stream, View, ViewMut};

/// A function of two elements, with PyTorch's meaning. The operands may have any types of number, and integers wrap.
///
/// ```
/// # use lowbit::{Binary, DType, Device, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (column, row) = (Tensor::from_slice(&stream, &[1i32, 2], [2, 1])?, Tensor::from_slice(&stream, &[3i32, 4], [2])?);
/// let mut table = Tensor::zeros(&stream, DType::I32, [2, 2])?;
/// Binary::Mul.run(&stream, &column, &row, &mut table)?;
/// assert_eq!(table.view().to_vec::<i32>(&stream)?, [3, 4, 6, 8]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a − b`.
    Sub,
    /// `a · b`.
    Mul,
    /// `a / b`. Into an output of integers it rounds towards zero, and a divisor of zero gives zero and is reported
    /// like an index out of range.
    Div,
    /// `a` to the power `b`.
    Pow,
    /// The smaller, or NaN if either is.
    Min,
    /// The larger, or NaN if either is.
    Max,
    /// `a + α · b`, with this α.
    Axpy(f64),
    /// The gradient `a` where `b`, a ReLU's input or output, is not at or below zero; elsewhere zero.
    ReluGradient,
    /// 1 where `a = b`, and elsewhere 0.
    Eq,
    /// 1 where `a ≠ b`.
    Ne,
    /// 1 where `a < b`.
    Lt,
    /// 1 where `a ≤ b`.
    Le,
    /// 1 where `a > b`.
    Gt,
    /// 1 where `a ≥ b`.
    Ge,
}

impl Binary {
    /// `a` and `b` broadcast to the shape of `out`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a>>,
        b: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.apply(stream, Source::Named("a", a.into()), b.into(), out.into())
    }

    /// Replaces each element of `a` with its result. As in every op, what is written comes last.
    pub fn run_in_place<'a>(&self, stream: &Stream, b: impl Into<View<'a>>, a: impl Into<ViewMut<'a>>) -> Result<()> {
        self.apply(stream, Source::Output, b.into(), a.into())
    }

    fn apply<'a>(self, stream: &Stream, a: Source<'a>, b: View<'a>, out: ViewMut<'a>) -> Result<()> {
        let map = |function| Map::new("binary", function);
        let b = Source::Named("b", b);
        let map = match self {
            Self::Add => map(Function::Add),
            Self::Sub => map(Function::Sub),
            Self::Mul => map(Function::Mul),
            Self::Div => map(Function::Div),
            Self::Pow => map(Function::Pow),
            Self::Min => map(Function::Min),
            Self::Max => map(Function::Max),
            Self::Axpy(alpha) => map(Function::Axpy).with([alpha, 0.0]),
            Self::ReluGradient => map(Function::ReluGradient),
            Self::Eq => map(Function::Eq),
            Self::Ne => map(Function::Ne),
            Self::Lt | Self::Gt => map(Function::Lt),
            Self::Le | Self::Ge => map(Function::Le),
        };
        map.run(stream, &if matches!(self, Self::Gt | Self::Ge) { [b, a] } else { [a, b] }, out)
    }
}

/// Short for [`Binary::Add`]'s `run`.
pub fn add<'a>(
    stream: &Stream,
    a: impl Into<View<'a>>,
    b: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Binary::Add.run(stream, a, b, out)
}

/// Short for [`Binary::Add`]'s `run_in_place`: `sum += x`.
pub fn add_in_place<'a>(stream: &Stream, x: impl Into<View<'a>>, sum: impl Into<ViewMut<'a>>) -> Result<()> {
    Binary::Add.run_in_place(stream, x, sum)
}

/// NumPy's `where`: `a` where the integer `condition` is not zero, and elsewhere `b`. All broadcast to `out`.
pub fn where_cond<'a>(
    stream: &Stream,
    condition: impl Into<View<'a>>,
    a: impl Into<View<'a>>,
    b: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    let condition = condition.into();
    condition.require_integers(stream, "where", "the condition")?;
    let sources = [("a", a.into()), ("b", b.into()), ("the condition", condition)];
    Map::new("where", Function::Select).run(stream, &sources.map(|(name, view)| Source::Named(name, view)), out.into())
}

/// Adds a vector along one dimension: the last for rows, or the second for the channels of images.
#[derive(Clone, Copy, Debug)]
pub struct Bias {
    dim: usize,
    function: Function,
}

impl Bias {
    /// Along the dimension `dim`.
    pub fn new(dim: usize) -> Self {
        Self { dim, function: Function::Add }
    }

    /// Follows the sum with a ReLU.
    pub fn relu(self) -> Self {
        Self { function: Function::AddRelu, ..self }
    }

    /// `bias` has one dimension, and `x` broadcasts to the shape of `out`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a>>,
        bias: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.apply(stream, Source::Named("x", x.into()), bias.into(), out.into())
    }

    /// Replaces each element of `x` with its result.
    pub fn run_in_place<'a>(
        &self,
        stream: &Stream,
        bias: impl Into<View<'a>>,
        x: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.apply(stream, Source::Output, bias.into(), x.into())
    }

    fn apply<'a>(self, stream: &Stream, x: Source<'a>, bias: View<'a>, out: ViewMut<'a>) -> Result<()> {
        let dim = self.dim;
        let shape = out.shape();
        let fits = shape.get(dim).is_some_and(|&len| bias.shape() == [len]);
        require!(fits, Shape, "bias", "the bias is {:?}, which is not dimension {dim} of {shape:?}", bias.shape());
        let bias = bias.along(dim, shape)?;
        Map::new("bias", self.function).run(stream, &[x, Source::Named("the bias", bias)], out)
    }
}

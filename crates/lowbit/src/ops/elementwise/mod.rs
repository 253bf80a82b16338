//! Ops whose every result depends on the same element of one or two inputs.
//!
//! The operands of a call have one shape, and each is f32, f16 or bf16.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use super::fold::{Last, fold};
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut};

/// `out = gate · sigmoid(gate) · up`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SwiGlu;

/// `out = x · Φ(x)`, where Φ is the normal distribution function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Gelu {
    /// With Φ approximated by tanh, as in GPT-2.
    Tanh,
    /// With Φ itself.
    Erf,
}

impl SwiGlu {
    /// The plain form.
    pub fn new() -> Self {
        Self
    }

    /// The operands have one shape, and each is f32, f16 or bf16. `gate` and `up` may be parts of one tensor.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        gate: impl Into<View<'a>>,
        up: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        Function::SwiGlu.run(stream, ["gate", "up", "out"], Some(gate.into()), Some(up.into()), out.into())
    }
}

impl Gelu {
    /// `x` and `out` have one shape, and each is f32, f16 or bf16.
    pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
        Function::Gelu(*self).run(stream, ["x", "", "out"], Some(x.into()), None, out.into())
    }

    /// Replaces each element of `x` with its GELU.
    pub fn run_in_place<'a>(&self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
        Function::Gelu(*self).run(stream, ["", "", "x"], None, None, x.into())
    }
}

/// `out = a + b`. They have one shape, and each is f32, f16 or bf16.
pub fn add<'a>(
    stream: &Stream,
    a: impl Into<View<'a>>,
    b: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Function::Add.run(stream, ["a", "b", "out"], Some(a.into()), Some(b.into()), out.into())
}

/// `sum += x`. They have one shape, and each is f32, f16 or bf16.
pub fn add_in_place<'a>(stream: &Stream, x: impl Into<View<'a>>, sum: impl Into<ViewMut<'a>>) -> Result<()> {
    Function::Add.run(stream, ["", "x", "sum"], None, Some(x.into()), sum.into())
}

/// `out = x`, from any float type and strides to any other, rounded to nearest even. A NaN stays a NaN.
pub fn copy<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    Function::Copy.run(stream, ["x", "", "out"], Some(x.into()), None, out.into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Function {
    Copy,
    Add,
    SwiGlu,
    Gelu(Gelu),
}

/// Views of one shape, which has three dimensions and is not empty. Without `a`, the first input is `out`.
struct Operands<'a> {
    a: Option<View<'a>>,
    b: Option<View<'a>>,
    out: ViewMut<'a>,
}

impl Function {
    fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Add => "add",
            Self::SwiGlu => "swiglu",
            Self::Gelu(_) => "gelu",
        }
    }

    fn run<'a>(
        self,
        stream: &Stream,
        names: [&'static str; 3],
        a: Option<View<'a>>,
        b: Option<View<'a>>,
        out: ViewMut<'a>,
    ) -> Result<()> {
        let (op, views) = (self.name(), [a, b, Some(out.view())]);
        super::require_alike(op, stream, names, &views)?;
        let shape = fold(op, &views, Last::Merge)?;
        let folded = |view: Option<View<'a>>| view.map(|view| view.reshape(shape)).transpose();
        let operands = Operands { a: folded(a)?, b: folded(b)?, out: out.reshape(shape)? };
        match &stream.queue {
            _ if shape.contains(&0) => Ok(()),
            Queue::Cpu(_) => cpu::run(self, operands),
            Queue::Gpu(queue) => gpu::run(queue, self, operands),
        }
    }
}

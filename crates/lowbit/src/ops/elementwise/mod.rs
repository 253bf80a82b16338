//! Ops whose every result depends on the same element of one or two inputs.
//!
//! The operands of a call have one shape, and each is f32, f16 or bf16.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use super::fold::{Last, fold};
use crate::error::require;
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

/// `out = x` where `x` is above a threshold, and zero elsewhere. A NaN stays a NaN.
#[derive(Clone, Copy, Debug)]
pub struct FatRelu {
    threshold: f32,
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
        Function::SwiGlu.gate(stream, gate.into(), up.into(), out.into())
    }
}

impl FatRelu {
    /// With a threshold of zero it is ReLU.
    pub fn new(threshold: f32) -> Self {
        Self { threshold }
    }
}

macro_rules! activation {
    ($Type:ident, $gated:literal) => {
        impl $Type {
            /// `x` and `out` have one shape, and each is f32, f16 or bf16.
            pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
                Function::$Type(*self).run(stream, ["x", "", "out"], Some(x.into()), None, out.into())
            }

            /// Replaces each element of `x` with its result.
            pub fn run_in_place<'a>(&self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
                Function::$Type(*self).run(stream, ["", "", "x"], None, None, x.into())
            }

            #[doc = $gated]
            pub fn run_gated<'a>(
                &self,
                stream: &Stream,
                gate: impl Into<View<'a>>,
                up: impl Into<View<'a>>,
                out: impl Into<ViewMut<'a>>,
            ) -> Result<()> {
                Function::$Type(*self).gate(stream, gate.into(), up.into(), out.into())
            }
        }
    };
}
activation!(Gelu, "GeGLU: `out = gelu(gate) · up`, with operands as for [`SwiGlu`].");
activation!(FatRelu, "`out = fatrelu(gate) · up`, with operands as for [`SwiGlu`].");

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
///
/// Views of any other type are copied bit for bit, and must have the same one.
pub fn copy<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    let (x, out) = (x.into(), out.into());
    if x.dtype().is_float() || x.dtype() != out.dtype() {
        return Function::Copy.run(stream, ["x", "", "out"], Some(x), None, out);
    }
    x.require_on(stream, "copy", "x")?;
    out.require_on(stream, "copy", "out")?;
    require!(x.shape() == out.shape(), Shape, "copy", "out is {:?}, but x is {:?}", out.shape(), x.shape());
    Function::CopyBits.run_checked(stream, Some(x), None, out)
}

/// Copies each head of `x`, which is `[batch, kv_heads, len, d]`, to a run of the heads of `out`, which is
/// `[batch, heads, len, d]`. [`Attention`](crate::Attention) does not need this.
pub fn repeat_heads<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    const OP: &str = "repeat_heads";
    let (x, out) = (x.into(), out.into());
    x.require_floats(stream, OP, "x")?;
    out.require_floats(stream, OP, "out")?;
    let (few, all) = (x.shape(), out.shape());
    let fits = few.len() == 4 && all.len() == 4 && all[0] == few[0] && all[2..] == few[2..];
    let fits = fits && all[1].is_multiple_of(few[1]);
    require!(fits, Shape, OP, "out is {all:?}, not x's {few:?} with a multiple of its heads");
    let shape @ [batch, kv_heads, _, len, d] = [few[0], few[1], all[1] / few[1].max(1), few[2], few[3]];
    let repeated = x.reshape([batch, kv_heads, 1, len, d])?.broadcast(shape)?;
    let mut out = out.reshape(shape)?;
    if fold::<4>(OP, &[Some(repeated), Some(out.view())], Last::Merge).is_ok() {
        return copy(stream, repeated, &mut out);
    }
    (0..batch).try_for_each(|i| copy(stream, repeated.select(0, i)?, out.view_mut().select(0, i)?))
}

/// All but `Add` are a function of the first input, times the second if there is one.
#[derive(Clone, Copy, Debug)]
enum Function {
    Copy,
    CopyBits,
    Add,
    SwiGlu,
    Gelu(Gelu),
    FatRelu(FatRelu),
}

/// Views of one shape, which has four dimensions and is not empty. Without `a`, the first input is `out`.
struct Operands<'a> {
    a: Option<View<'a>>,
    b: Option<View<'a>>,
    out: ViewMut<'a>,
}

impl Function {
    fn name(self) -> &'static str {
        match self {
            Self::Copy | Self::CopyBits => "copy",
            Self::Add => "add",
            Self::SwiGlu => "swiglu",
            Self::Gelu(_) => "gelu",
            Self::FatRelu(_) => "fatrelu",
        }
    }

    fn threshold(self) -> f32 {
        if let Self::FatRelu(FatRelu { threshold }) = self { threshold } else { 0.0 }
    }

    fn gate<'a>(self, stream: &Stream, gate: View<'a>, up: View<'a>, out: ViewMut<'a>) -> Result<()> {
        self.run(stream, ["gate", "up", "out"], Some(gate), Some(up), out)
    }

    fn run<'a>(
        self,
        stream: &Stream,
        names: [&'static str; 3],
        a: Option<View<'a>>,
        b: Option<View<'a>>,
        out: ViewMut<'a>,
    ) -> Result<()> {
        super::require_alike(self.name(), stream, names, &[a, b, Some(out.view())])?;
        require!(!self.threshold().is_nan(), Argument, self.name(), "the threshold is NaN");
        self.run_checked(stream, a, b, out)
    }

    fn run_checked<'a>(
        self,
        stream: &Stream,
        a: Option<View<'a>>,
        b: Option<View<'a>>,
        out: ViewMut<'a>,
    ) -> Result<()> {
        let shape = fold::<4>(self.name(), &[a, b, Some(out.view())], Last::Merge)?;
        let folded = |view: Option<View<'a>>| view.map(|view| view.reshape(shape)).transpose();
        let operands = Operands { a: folded(a)?, b: folded(b)?, out: out.reshape(shape)? };
        match &stream.queue {
            _ if shape.contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self, operands),
            Queue::Gpu(queue) => gpu::run(queue, self, operands),
        }
    }
}

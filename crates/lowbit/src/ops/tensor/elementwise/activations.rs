//! A model's activations, which may be gated. The operands of a call have one shape, and each is f32, f16 or bf16.

use super::{Function, Map, Source};
use crate::error::require;
use crate::ops::require_alike;
use crate::{Gate, Result, Stream, View, ViewMut};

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
        Map::new("swiglu", Function::Silu).gate(stream, gate.into(), up.into(), out.into())
    }
}

impl Gate {
    /// `up` and `out` have one shape, to which `gate` broadcasts. Each is f32, f16 or bf16, with any strides.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        gate: impl Into<View<'a>>,
        up: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.join(stream, gate.into(), Source::Named("up", up.into()), out.into())
    }

    /// Replaces each element of `up` with its result.
    pub fn run_in_place<'a>(
        &self,
        stream: &Stream,
        gate: impl Into<View<'a>>,
        up: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.join(stream, gate.into(), Source::Output, up.into())
    }

    fn join<'a>(self, stream: &Stream, gate: View<'a>, up: Source<'a>, out: ViewMut<'a>) -> Result<()> {
        const OP: &str = "gate";
        self.check(OP)?;
        gate.require_floats(stream, OP, "gate")?;
        out.require_floats(stream, OP, "out")?;
        if let Source::Named(name, up) = up {
            require_alike(OP, stream, [name, "out"], &[Some(up), Some(out.view())])?;
        }
        let map = match self {
            Self::SwiGlu => Map::new(OP, Function::Silu),
            Self::GeGlu => Map::new(OP, Function::GeluTanh),
            Self::ClampedSwiGlu { alpha, limit } => {
                Map::new(OP, Function::ClampedSwiGlu).with([alpha.into(), limit.into()])
            }
            Self::FatRelu { threshold } => Map::new(OP, Function::FatRelu).with([threshold.into(), 0.0]),
            Self::Sigmoid => Map::new(OP, Function::Sigmoid),
        };
        map.run(stream, &[Source::Named("gate", gate), up], out)
    }
}

impl FatRelu {
    /// With a threshold of zero it is ReLU.
    pub fn new(threshold: f32) -> Self {
        Self { threshold }
    }

    fn map(self) -> Map {
        Map::new("fatrelu", Function::FatRelu).with([self.threshold.into(), 0.0])
    }
}

impl Gelu {
    pub(super) fn map(self) -> Map {
        Map::new("gelu", if self == Self::Tanh { Function::GeluTanh } else { Function::GeluErf })
    }
}

macro_rules! activation {
    ($Type:ident, $gated:literal) => {
        impl $Type {
            /// `x` and `out` have one shape, and each is f32, f16 or bf16.
            pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
                self.map().activate(stream, &[Source::Named("x", x.into())], out.into())
            }

            /// Replaces each element of `x` with its result.
            pub fn run_in_place<'a>(&self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
                self.map().activate(stream, &[Source::Output], x.into())
            }

            #[doc = $gated]
            pub fn run_gated<'a>(
                &self,
                stream: &Stream,
                gate: impl Into<View<'a>>,
                up: impl Into<View<'a>>,
                out: impl Into<ViewMut<'a>>,
            ) -> Result<()> {
                self.map().gate(stream, gate.into(), up.into(), out.into())
            }
        }
    };
}
activation!(Gelu, "GeGLU: `out = gelu(gate) · up`, with operands as for [`SwiGlu`].");
activation!(FatRelu, "`out = fatrelu(gate) · up`, with operands as for [`SwiGlu`].");

impl Map {
    fn gate<'a>(self, stream: &Stream, gate: View<'a>, up: View<'a>, out: ViewMut<'a>) -> Result<()> {
        self.activate(stream, &[Source::Named("gate", gate), Source::Named("up", up)], out)
    }

    fn activate<'a>(self, stream: &Stream, sources: &[Source<'a>], out: ViewMut<'a>) -> Result<()> {
        out.require_floats(stream, self.op, "out")?;
        for source in sources {
            if let &Source::Named(name, view) = source {
                require_alike(self.op, stream, [name, "out"], &[Some(view), Some(out.view())])?;
            }
        }
        require!(!self.scalars[0].real().is_nan(), Argument, self.op, "the threshold is NaN");
        self.run(stream, sources, out)
    }
}

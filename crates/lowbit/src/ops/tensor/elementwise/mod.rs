//! Ops whose every result depends on the same element of up to three inputs. They are all one [`Map`].

mod activations;
#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
mod binary;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod copy;
mod cpu;
mod function;
mod gpu;
mod host;
mod transpose;
mod unary;

pub use activations::{FatRelu, Gelu, SwiGlu};
pub use binary::{Bias, Binary, add, add_in_place, where_cond};
pub use copy::{concat, copy, fill, repeat_heads};
use function::{Domain, Function, Scalar};
pub use unary::Unary;

use crate::error::require;
use crate::kernel::elements::compute_type;
use crate::kernel::elements::walk::{Walk, dims};
use crate::stream::Queue;
use crate::{DType, Result, Stream, View, ViewMut};

/// A function, and the scalars that it takes after its inputs.
#[derive(Clone, Copy)]
struct Map {
    op: &'static str,
    function: Function,
    scalars: [Scalar; 2],
}

#[derive(Clone, Copy)]
enum Source<'a> {
    /// An operand with its name. It broadcasts to the output's shape.
    Named(&'static str, View<'a>),
    /// What the output holds before the call.
    Output,
}

/// A checked call. It is not empty.
struct Call<'a> {
    map: Map,
    compute: DType,
    inputs: [Option<Source<'a>>; 3],
    out: ViewMut<'a>,
    /// Through the output and then the inputs.
    walk: Walk<4>,
}

impl Map {
    fn new(op: &'static str, function: Function) -> Self {
        Self { op, function, scalars: [Scalar::Whole(0); 2] }
    }

    fn with(self, scalars: [f64; 2]) -> Self {
        Self { scalars: scalars.map(Scalar::Real), ..self }
    }

    fn run<'a>(self, stream: &Stream, sources: &[Source<'a>], out: ViewMut<'a>) -> Result<()> {
        out.require_numbers(stream, self.op, "out")?;
        let mut inputs = [None; 3];
        let mut layouts = [out.layout; 4];
        for (index, &source) in sources.iter().enumerate() {
            inputs[index] = Some(source);
            if let Source::Named(name, view) = source {
                view.require_numbers(stream, self.op, name)?;
                let layout = view.layout.broadcast(self.op, out.shape());
                let shape = view.shape();
                require!(layout.is_ok(), Shape, self.op, "{name} is {shape:?}, but out is {:?}", out.shape());
                layouts[index + 1] = layout?;
            }
        }
        // A third input is a condition, which does not choose the arithmetic.
        let types = sources.iter().take(2).map(|source| match source {
            Source::Named(_, view) => view.dtype(),
            Source::Output => out.dtype(),
        });
        let compute = self.compute_type(types, out.dtype())?;
        let walk = Walk::sorted(dims(out.shape(), layouts.each_ref().map(|layout| layout.strides())));
        let call = Call { map: self, compute, inputs, out, walk };
        match &stream.queue {
            _ if walk.count() == 0 => Ok(()),
            Queue::Cpu(cpu) => host::run(cpu, call),
            Queue::Gpu(queue) => gpu::run(queue, call),
        }
    }

    fn compute_type(self, inputs: impl Iterator<Item = DType>, out: DType) -> Result<DType> {
        let domain = self.function.domain();
        let real = match domain {
            Domain::Real => true,
            Domain::OfOutput => !out.is_integer() || self.scalars.iter().any(|scalar| !scalar.is_whole()),
            Domain::OfInputs => false,
            Domain::Casting => matches!(self.scalars[0], Scalar::Real(_)),
        };
        let compute = compute_type(inputs, out, real);
        let fits = compute.is_integer() || !out.is_integer() || domain == Domain::Casting;
        require!(fits, DType, self.op, "out is {out}, but the result is a float");
        Ok(compute)
    }
}

/// For ops that do not broadcast.
fn require_same_shape(op: &'static str, x: &View, out: &ViewMut) -> Result<()> {
    require!(x.shape() == out.shape(), Shape, op, "out is {:?}, but x is {:?}", out.shape(), x.shape());
    Ok(())
}

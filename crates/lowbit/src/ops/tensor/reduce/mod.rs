//! Reductions over any dimensions.

mod absmax;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

pub use absmax::block_absmax;
use arrayvec::ArrayVec;

use crate::error::require;
use crate::kernel::elements::compute_type;
use crate::kernel::elements::walk::Walk;
use crate::stream::Queue;
use crate::tensor::MAX_RANK;
use crate::{DType, Result, Stream, View, ViewMut};

/// A reduction, with PyTorch's meaning. The operands may have any types of number, and sums of integers wrap.
///
/// A NaN is both the least and the greatest. Of equal values the first wins, and the two zeros are equal.
///
/// ```
/// # use lowbit::{DType, Device, Reduce, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (x, mut means) = (Tensor::from_slice(&stream, &[1u8, 2, 3, 5], [2, 2])?, Tensor::zeros(&stream, DType::F32, [2])?);
/// Reduce::Mean.run(&stream, &x, [0], &mut means)?;
/// assert_eq!(means.view().to_vec::<f32>(&stream)?, [2.0, 3.5]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum, which of nothing is zero.
    Sum,
    /// The mean, which of nothing is NaN.
    Mean,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
    /// The greatest magnitude.
    AbsMax,
    /// The place of the least value, as u32, i32 or i64. Over several dimensions it counts in row-major order.
    ArgMin,
    /// The place of the greatest value, as for `ArgMin`.
    ArgMax,
}

/// A checked call. Only one with an output is run.
struct Call<'a> {
    reduce: Reduce,
    x: View<'a>,
    out: ViewMut<'a>,
    /// Through the results: where each starts in `x`, and where it goes in `out`.
    kept: Walk<2>,
    /// Through the elements of one result.
    over: Walk<1>,
}

impl Reduce {
    /// Reduces `x` over `dims`. `out` has the shape of `x`, with those dimensions either left out or of size one.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a>>,
        dims: impl AsRef<[usize]>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.apply("reduce", stream, x.into(), dims.as_ref(), out.into())
    }

    pub(crate) fn apply<'a>(
        self,
        op: &'static str,
        stream: &Stream,
        x: View<'a>,
        dims: &[usize],
        out: ViewMut<'a>,
    ) -> Result<()> {
        let call = self.checked(op, stream, x, dims, out)?;
        match &stream.queue {
            _ if call.kept.count() == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, call),
            Queue::Gpu(queue) => gpu::run(queue, gpu::Reduction::new(queue, call)),
        }
    }

    fn checked<'a>(
        self,
        op: &'static str,
        stream: &Stream,
        x: View<'a>,
        dims: &[usize],
        out: ViewMut<'a>,
    ) -> Result<Call<'a>> {
        x.require_numbers(stream, op, "x")?;
        out.require_numbers(stream, op, "out")?;
        let shape = x.shape();
        let rank = x.shape().len();
        let reduced = (0..rank).filter(|dim| dims.contains(dim));
        require!(reduced.clone().count() == dims.len(), Shape, op, "{dims:?} are not distinct dimensions of {shape:?}");
        let others = (0..rank).filter(|dim| !dims.contains(dim));
        let ones =
            ArrayVec::<_, MAX_RANK>::from_iter((0..rank).map(|dim| if dims.contains(&dim) { 1 } else { shape[dim] }));
        let fits = out.shape() == &ones[..] || out.shape().iter().copied().eq(others.clone().map(|dim| shape[dim]));
        require!(fits, Shape, op, "out is {:?}, but x is {shape:?}, over the dimensions {dims:?}", out.shape());
        let out = out.reshape(ones)?;

        let kept = Walk::sorted(others.map(|dim| (shape[dim], [x.strides()[dim], out.strides()[dim]])));
        let over = reduced.map(|dim| (shape[dim], [x.strides()[dim]]));
        let over = if self.gives_places() { Walk::new(over) } else { Walk::sorted(over) };
        if self.gives_places() {
            out.require_places(op, "out", over.count())?;
        } else {
            let fits = self.compute_type(x.dtype(), out.dtype()).is_integer() || !out.dtype().is_integer();
            require!(fits, DType, op, "out is {}, but the result is a float", out.dtype());
        }
        require!(over.count() > 0 || self.adds() || kept.count() == 0, Shape, op, "{self:?} of no elements");
        Ok(Call { reduce: self, x, out, kept, over })
    }

    fn compute_type(self, x: DType, out: DType) -> DType {
        compute_type([x], out, self == Self::Mean)
    }

    fn adds(self) -> bool {
        matches!(self, Self::Sum | Self::Mean)
    }

    fn gives_places(self) -> bool {
        matches!(self, Self::ArgMin | Self::ArgMax)
    }
}

/// Short for [`Reduce::ArgMax`] over the last dimension.
pub fn argmax<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    let x = x.into();
    Reduce::ArgMax.apply("argmax", stream, x, &[x.shape().len().saturating_sub(1)], out.into())
}

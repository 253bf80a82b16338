//! A stable sort along one dimension, and with it the best k.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
pub(super) mod cpu;
pub(super) mod gpu;

use crate::error::require;
use crate::kernel::elements::compute_type;
use crate::kernel::elements::walk::{Walk, dims};
use crate::stream::Queue;
use crate::{DType, Result, Stream, View, ViewMut};

pub(super) const OP: &str = "sort";

/// A stable sort of any type of number. A NaN is greater than every number, and the two zeros are equal.
///
/// ```
/// # use lowbit::{DType, Device, Sort, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (x, mut top) = (Tensor::from_slice(&stream, &[5f32, 9.0, 7.0], [3])?, Tensor::zeros(&stream, DType::U32, [2])?);
/// Sort::Descending.run(&stream, &x, 0, &mut top)?;
/// assert_eq!(top.view().to_vec::<u32>(&stream)?, [1, 2]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sort {
    /// The least first.
    Ascending,
    /// The greatest first.
    Descending,
}

/// A checked call, which has an output.
pub(super) struct Call<'a> {
    descending: bool,
    x: View<'a>,
    places: ViewMut<'a>,
    /// Where each row starts in `x` and in `places`, and the steps along it.
    rows: Walk<2>,
    steps: [usize; 2],
    len: usize,
    kept: usize,
}

/// What decides the memory that a sort works in.
#[derive(Clone, Copy)]
pub(super) struct Size {
    rows: usize,
    len: usize,
    /// The type that values are compared in.
    compute: DType,
}

impl Size {
    pub fn of(x: View, dim: usize) -> Self {
        let len = x.shape()[dim];
        Self { rows: x.layout.count() / len, len, compute: compute_type([x.dtype()], x.dtype(), false) }
    }
}

impl Sort {
    /// Writes where each element of the sorted order is in its row of `x`, as u32, i32 or i64.
    ///
    /// `places` has the shape of `x`, but may be shorter in `dim`. It then gets the first k, for less work.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a>>,
        dim: usize,
        places: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let (x, places) = (x.into(), places.into());
        x.require_numbers(stream, OP, "x")?;
        places.require_on(stream, OP, "places")?;
        let (shape, own) = (x.shape(), places.shape());
        require!(dim < shape.len(), Shape, OP, "the shape {shape:?} has no dimension {dim}");
        let fits = |d: usize| if d == dim { own[d] <= shape[d] } else { own[d] == shape[d] };
        require!(
            own.len() == shape.len() && (0..own.len()).all(fits),
            Shape,
            OP,
            "places is {own:?}, but x is {shape:?}"
        );
        places.require_places(OP, "places", shape[dim])?;
        if places.layout.count() == 0 {
            return Ok(());
        }
        let size = Size::of(x, dim);
        let call = self.call(x, dim, places);
        match &stream.queue {
            Queue::Cpu(cpu) => cpu.scratch(cpu::room(cpu, size)).map(|mut room| cpu::run(cpu, call, &mut room)),
            Queue::Gpu(queue) => gpu::run(queue, call, size, &*queue.scratch(gpu::room(size))?),
        }
    }

    pub(super) fn call<'a>(self, x: View<'a>, dim: usize, places: ViewMut<'a>) -> Call<'a> {
        let all = dims(places.shape(), [x.strides(), places.strides()]);
        let rows = Walk::sorted(all.enumerate().filter_map(|(d, sizes)| (d != dim).then_some(sizes)));
        let steps = [x.strides()[dim], places.strides()[dim]];
        let len = x.shape()[dim];
        let kept = places.shape()[dim];
        Call { descending: self == Self::Descending, x, places, rows, steps, len, kept }
    }
}

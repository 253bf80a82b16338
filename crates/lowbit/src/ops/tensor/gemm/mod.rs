//! The dense GEMM behind `Matmul` and `Conv`: `out[row][column] = Σ a[row][k] · b[column][k]`.
//!
//! In a convolution, a row is the window of one pixel of the output, and k runs over its taps and channels. No matrix
//! of windows is ever stored.

mod cpu;
mod gpu;

use crate::error::require;
use crate::kernel::elements::walk::{Dim, Walk};
use crate::stream::Queue;
use crate::{DType, Result, Stream, View, ViewMut};

/// Sizes and settings stay below this, so that a kernel's coordinates fit in 32 bits.
pub(super) const SIZE_LIMIT: usize = 1 << 30;

/// How windows move along one dimension of an image.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub places: usize,
    pub taps: usize,
    /// A tap reads `origin + place · stride + tap · dilation`, or zero where that is outside `0..len`.
    pub origin: isize,
    pub stride: usize,
    pub dilation: isize,
    pub len: usize,
    /// Between the pixels of a, the taps of b and the places of out.
    pub steps: [usize; 3],
}

impl Axis {
    pub const POINT: Self = Self { places: 1, taps: 1, origin: 0, stride: 1, dilation: 1, len: 1, steps: [0; 3] };
}

/// A checked call, whose every index lies inside its views.
pub(super) struct Gemm<'a> {
    pub a: View<'a>,
    pub b: View<'a>,
    pub epilogue: Epilogue<'a>,
    pub out: ViewMut<'a>,
    /// Through a, b, out and the bias.
    pub batches: Walk<4>,
    /// Through a and out. Without axes, each is one row.
    pub images: Dim<2>,
    pub axes: Option<[Axis; 2]>,
    /// Through b, out and the bias.
    pub columns: Dim<3>,
    /// Through a and b.
    pub channels: Dim<2>,
}

/// What is applied to the accumulators as they are stored.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Epilogue<'a> {
    pub bias: Option<View<'a>>,
    pub relu: bool,
}

impl Epilogue<'_> {
    /// Refuses a bias that is not `len` numbers, and gives the step between them.
    pub fn bias_step(&self, stream: &Stream, op: &'static str, len: usize) -> Result<usize> {
        let Some(bias) = self.bias else { return Ok(0) };
        bias.require_numbers(stream, op, "the bias")?;
        require!(bias.shape() == [len], Shape, op, "the bias is {:?}, not [{len}]", bias.shape());
        Ok(bias.strides()[0])
    }
}

/// Refuses types that no matmul has, and operands that are too large or not on the stream's device.
pub(super) fn require_operands(stream: &Stream, op: &'static str, operands: [(&'static str, View); 3]) -> Result<()> {
    let [(first, a), (second, b), (_, out)] = operands.map(|(name, view)| (name, view.dtype()));
    require!(a.is_float() || a == DType::F64, DType, op, "{first} is {a}, not f64, f32, f16 or bf16");
    require!(b == a, DType, op, "{second} is {b}, but {first} is {a}");
    require!(out == a || out == DType::F32 && a.size() == 2, DType, op, "out is {out}, but {first} is {a}");
    operands.iter().try_for_each(|(name, view)| {
        let fits = view.shape().iter().all(|&size| size < SIZE_LIMIT);
        require!(fits, Shape, op, "{name} is {:?}, but a dimension must be below 2^30", view.shape());
        view.require_on(stream, op, name)
    })
}

impl Gemm<'_> {
    pub fn run(self, stream: &Stream) -> Result<()> {
        match &stream.queue {
            _ if self.batches.count() * self.rows() * self.columns.0 == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => gpu::run(queue, self),
        }
    }

    fn axes(&self) -> [Axis; 2] {
        self.axes.unwrap_or([Axis::POINT; 2])
    }

    fn rows(&self) -> usize {
        let [y, x] = self.axes();
        self.images.0 * y.places * x.places
    }

    fn taps(&self) -> usize {
        self.axes().iter().map(|axis| axis.taps).product()
    }
}

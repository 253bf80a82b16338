//! Pooling and upsampling. In both, a pixel of the output combines a rectangle of the input's, in one channel.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use super::gemm::SIZE_LIMIT;
use super::image::{Extent, as_image};
use crate::error::require;
use crate::kernel::elements::compute_type;
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Filter {
    Max,
    Average,
    Nearest,
    Bilinear,
}

/// Along one dimension, the pixels for a place start at `(place · stride + origin) / unit`.
#[derive(Clone, Copy)]
struct Scale {
    stride: usize,
    origin: isize,
    unit: usize,
    /// The pixels of a pooling's window.
    taps: usize,
    /// Unless it is zero, the nearest pixel is the place times this, in f32 as PyTorch has it.
    ratio: f32,
}

/// An input and the channels of the output that it fills. Both have four dimensions.
#[derive(Clone, Copy)]
struct Part<'a> {
    x: View<'a>,
    first_channel: usize,
    scales: [Scale; 2],
}

/// The maximum or the mean of each window of an image of one or two dimensions, as PyTorch's by default.
///
/// A setting is one number for all dimensions, such as `[2]`, or one for each.
///
/// ```
/// # use lowbit::{DType, Device, Pool, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let x = Tensor::from_slice(&stream, &[1f32, 4.0, 3.0, 2.0], [1, 1, 4])?;
/// let mut out = Tensor::zeros(&stream, DType::F32, [1, 1, 2])?;
/// Pool::max([2]).run(&stream, &x, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [4.0, 3.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    filter: Filter,
    window: Extent,
    stride: Extent,
    padding: Extent,
}

/// Resizes an image of one or two dimensions, as PyTorch's `interpolate` does for a given size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Upsample {
    /// Each pixel is a copy of one.
    Nearest,
    /// Linear along each dimension, with the images' edges aligned.
    Bilinear,
    /// The same with the centres of the corner pixels aligned: PyTorch's `align_corners`.
    BilinearAligned,
}

impl Pool {
    /// The greatest value of each window, or NaN if it has one. The windows lie side by side.
    pub fn max(window: impl AsRef<[usize]>) -> Self {
        let window = Extent::new(window.as_ref());
        Self { filter: Filter::Max, window, stride: window, padding: Extent::new(&[0]) }
    }

    /// The mean of each window, in which the padding counts as zeros.
    pub fn average(window: impl AsRef<[usize]>) -> Self {
        Self { filter: Filter::Average, ..Self::max(window) }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: Extent::new(stride.as_ref()), ..self }
    }

    /// How far windows reach past each side of the input: at most half a window.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding: Extent::new(padding.as_ref()), ..self }
    }

    /// `x` and `out` are `[batch, channels, …]`, with one or two more dimensions, any strides and any types of number.
    pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
        const OP: &str = "pool";
        let x = x.into();
        let rank = as_image(OP, "x", x.shape(), x.shape().len()).map(|_| x.shape().len())?;
        let windows = self.window.resolve(OP, "the window", rank, 1)?;
        let strides = self.stride.resolve(OP, "the stride", rank, 1)?;
        let paddings = self.padding.resolve(OP, "the padding", rank, 0)?;
        resample(stream, OP, self.filter, &[x], out.into(), &|dim, len, places| {
            let taps = windows[dim];
            let stride = strides[dim];
            let padding = paddings[dim];
            require!(2 * padding <= taps, Argument, OP, "a padding of {padding} is over half the window of {taps}");
            let size = (len + 2 * padding).checked_sub(taps).map(|room| room / stride + 1);
            require!(size.is_some(), Shape, OP, "a window of {taps} is longer than the padded input");
            require!(size == Some(places), Shape, OP, "out has a length of {places}, not {}", size.unwrap_or(0));
            Ok(Scale { stride, origin: -(padding as isize), unit: 1, taps, ratio: 0.0 })
        })
    }
}

impl Upsample {
    /// `x` and `out` are `[batch, channels, …]`, with one or two more dimensions, any strides and any types of number.
    pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
        self.apply(stream, &[x.into()], out.into())
    }

    /// A U-Net's step up, in one pass: the channels of `out` are those of `x`, resized, and then those of `skip`, which
    /// has the type of `x` and the size of `out`.
    pub fn run_with_concat<'a>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a>>,
        skip: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let (x, skip, out) = (x.into(), skip.into(), out.into());
        require!(skip.dtype() == x.dtype(), DType, "upsample", "skip is {}, but x is {}", skip.dtype(), x.dtype());
        let fits = skip.shape().get(2..) == out.shape().get(2..);
        require!(fits, Shape, "upsample", "skip is {:?}, but out is {:?}", skip.shape(), out.shape());
        self.apply(stream, &[x, skip], out)
    }

    fn apply(self, stream: &Stream, inputs: &[View], out: ViewMut) -> Result<()> {
        let filter = if self == Self::Nearest { Filter::Nearest } else { Filter::Bilinear };
        resample(stream, "upsample", filter, inputs, out, &|_, len, places| {
            let (stride, origin, unit) = match self {
                Self::Nearest => (len, 0, places),
                Self::Bilinear => (2 * len, len as isize - places as isize, 2 * places),
                Self::BilinearAligned => (len - 1, 0, places.saturating_sub(1)),
            };
            // Past 2²⁴, an f32 no longer tells the places apart.
            let ratio = if self == Self::Nearest && places <= 1 << 24 { len as f32 / places as f32 } else { 0.0 };
            Ok(Scale { stride, origin, unit: unit.max(1), taps: 1, ratio })
        })
    }
}

/// `scale` is given a dimension, and its lengths in an input and in the output.
fn resample(
    stream: &Stream,
    op: &'static str,
    filter: Filter,
    inputs: &[View],
    out: ViewMut,
    scale: &dyn Fn(usize, usize, usize) -> Result<Scale>,
) -> Result<()> {
    let rank = inputs[0].shape().len();
    let mut parts = Vec::new();
    let mut channels = 0;
    out.require_numbers(stream, op, "out")?;
    let shape = as_image(op, "out", out.shape(), rank)?;
    for (x, name) in inputs.iter().zip(["x", "skip"]) {
        x.require_numbers(stream, op, name)?;
        let own = as_image(op, name, x.shape(), rank)?;
        let fits = own[0] == shape[0] && (2..4).all(|dim| own[dim] > 0 && own[dim].max(shape[dim]) < SIZE_LIMIT);
        require!(fits, Shape, op, "{name} is {:?}, which does not resize to {:?}", x.shape(), out.shape());
        let scales = [scale(0, own[2], shape[2])?, scale(1, own[3], shape[3])?];
        parts.push(Part { x: x.reshape(own)?, first_channel: channels, scales });
        channels += own[1];
    }
    require!(channels == shape[1], Shape, op, "out has {} channels, not {channels}", shape[1]);
    let compute = compute_type([inputs[0].dtype()], out.dtype(), matches!(filter, Filter::Average | Filter::Bilinear));
    require!(
        compute.is_integer() || !out.dtype().is_integer(),
        DType,
        op,
        "out is {}, but the result is a float",
        out.dtype()
    );
    parts.retain(|part| part.x.shape()[1] > 0);
    let mut out = out.reshape(shape)?;
    match &stream.queue {
        _ if shape.contains(&0) => Ok(()),
        Queue::Cpu(cpu) => parts.iter().try_for_each(|part| cpu::run(cpu, filter, compute, part, &mut out)),
        Queue::Gpu(queue) => gpu::run(queue, filter, compute, &parts, &out),
    }
}

//! Convolutions, as dense GEMMs whose rows are windows.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod phases;

use phases::Window;

use super::gemm::{Epilogue, Gemm, SIZE_LIMIT, require_operands};
use super::image::{Extent, as_image};
use crate::error::require;
use crate::kernel::elements::walk::Walk;
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut, copy};

const OP: &str = "conv";

/// A convolution in one or two dimensions, or its transpose, with PyTorch's meaning.
///
/// A setting is one number for all dimensions, such as `[2]`, or one for each.
///
/// ```
/// # use lowbit::{Conv, DType, Device, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let ones = Tensor::from_slice(&stream, &[1f32; 3], [1, 1, 3])?;
/// let mut out = Tensor::zeros(&stream, DType::F32, [1, 1, 3])?;
/// Conv::new().padding([1]).run(&stream, &ones, &ones, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [2.0, 3.0, 2.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Conv<'a> {
    stride: Extent,
    padding: Extent,
    dilation: Extent,
    groups: usize,
    transposed: bool,
    epilogue: Epilogue<'a>,
}

impl Default for Conv<'_> {
    fn default() -> Self {
        let [padding, one] = [&[0], &[1]].map(|values| Extent::new(values));
        Self { stride: one, padding, dilation: one, groups: 1, transposed: false, epilogue: Epilogue::default() }
    }
}

impl<'a> Conv<'a> {
    /// With a stride and a dilation of one, one group, and no padding or bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: Extent::new(stride.as_ref()), ..self }
    }

    /// The zeros on each side of the input. A transposed convolution cuts as much from each side of its output.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding: Extent::new(padding.as_ref()), ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self { dilation: Extent::new(dilation.as_ref()), ..self }
    }

    /// Cuts the channels into groups, each with a convolution of its own.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes it the transpose. Its weight is `[in, out / groups, …]`, and the output's shape gives the output padding.
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Adds a number to each channel of the output.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { epilogue: Epilogue { bias: Some(bias.into()), ..self.epilogue }, ..self }
    }

    /// Ends with a ReLU.
    pub fn relu(self) -> Self {
        Self { epilogue: Epilogue { relu: true, ..self.epilogue }, ..self }
    }

    /// `x` is `[batch, in, …]`, `weight` is `[out, in / groups, …]` and `out` is `[batch, out, …]`, each with one or
    /// two more dimensions and any strides. Their types are as for [`Matmul`](crate::Matmul).
    pub fn run<'b>(
        &self,
        stream: &Stream,
        x: impl Into<View<'b>>,
        weight: impl Into<View<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let (x, weight, out) = (x.into(), weight.into(), out.into());
        require_operands(stream, OP, [("x", x), ("the weight", weight), ("out", out.view())])?;
        let ([images, from, to], windows) = self.geometry(x.shape(), weight.shape(), out.shape())?;
        let groups = self.groups;
        let bias_step = self.epilogue.bias_step(stream, OP, self.groups * to)?;
        if out.layout.count() == 0 {
            return Ok(());
        }
        // Each becomes [group, image or column, y, x, channel].
        let [y, x_axis] = windows;
        let x = x.reshape([images, groups, from, y.len, x_axis.len])?.permute([1, 0, 3, 4, 2])?;
        let mut out = out.reshape([images, groups, to, y.places, x_axis.places])?.permute([1, 0, 3, 4, 2])?;
        let weight = match self.transposed {
            false => weight.reshape([groups, to, from, y.taps, x_axis.taps])?.permute([0, 1, 3, 4, 2])?,
            true => weight.reshape([groups, from, to, y.taps, x_axis.taps])?.permute([0, 2, 3, 4, 1])?,
        };
        with_channels_last(stream, [x, weight], &mut |[x, weight]| {
            for phases in y.phases().flat_map(|down| x_axis.phases().map(move |across| [down, across])) {
                let mut weight = weight;
                let mut out = out.view_mut();
                let mut axes = phases.map(|phase| phase.axis);
                for (dim, (phase, axis)) in (2..).zip(phases.into_iter().zip(&mut axes)) {
                    let taps = phase.first_tap..weight.shape()[dim];
                    let places = phase.first_place..out.shape()[dim];
                    (weight, out) = (weight.narrow(dim, taps)?, out.narrow(dim, places)?);
                    let strides = [x.strides(), weight.strides(), out.strides()];
                    axis.steps = [0, 1, 2].map(|operand| axis.steps[operand].wrapping_mul(strides[operand][dim]));
                }
                let [a, b, o] = [x.strides(), weight.strides(), out.strides()];
                let batches = Walk::new([(groups, [a[0], b[0], o[0], to * bias_step])].into_iter());
                let images = (images, [a[1], o[1]]);
                let columns = (to, [b[1], o[4], bias_step]);
                let channels = (from, [a[4], b[4]]);
                let epilogue = self.epilogue;
                let axes = Some(axes);
                Gemm { a: x, b: weight, epilogue, out, batches, images, axes, columns, channels }.run(stream)?;
            }
            Ok(())
        })
    }

    /// The images, a group's channels in and out, and the windows along two dimensions.
    fn geometry(&self, x: &[usize], weight: &[usize], out: &[usize]) -> Result<([usize; 3], [Window; 2])> {
        let rank = x.len();
        let groups = self.groups;
        let transposed = self.transposed;
        let [images, inputs, lens @ ..] = as_image(OP, "x", x, rank)?;
        let [all, each, taps @ ..] = as_image(OP, "the weight", weight, rank)?;
        let [out_images, outputs, places @ ..] = as_image(OP, "out", out, rank)?;
        require!((1..SIZE_LIMIT).contains(&groups), Argument, OP, "{groups} groups are not from 1 to 2^30");
        let [from, to] = if transposed { [all / groups, each] } else { [each, all / groups] };
        let fits = all.is_multiple_of(groups) && [images, inputs, outputs] == [out_images, from * groups, to * groups];
        require!(fits, Shape, OP, "x {x:?} and a weight {weight:?} in {groups} groups do not give out {out:?}");
        let depth = taps[0].saturating_mul(taps[1]).saturating_mul(from.max(1));
        require!((1..SIZE_LIMIT).contains(&depth), Shape, OP, "a window of {weight:?} is empty or has 2^30 values");

        let strides = self.stride.resolve(OP, "the stride", rank, 1)?;
        let paddings = self.padding.resolve(OP, "the padding", rank, 0)?;
        let dilations = self.dilation.resolve(OP, "the dilation", rank, 1)?;
        let windows = [0, 1].map(|dim| {
            let stride = strides[dim];
            let padding = paddings[dim];
            let dilation = dilations[dim];
            Window { len: lens[dim], taps: taps[dim], places: places[dim], stride, padding, dilation, transposed }
        });
        windows.iter().try_for_each(|window| window.check(OP))?;
        Ok(([images, from, to], windows))
    }
}

/// Calls `work` with the same values. For a GPU's loads of 16 bytes, an operand whose last dimension is long enough but
/// not contiguous is first copied to scratch memory.
fn with_channels_last(
    stream: &Stream,
    operands: [View; 2],
    work: &mut dyn FnMut([View; 2]) -> Result<()>,
) -> Result<()> {
    let dtype = operands[0].dtype();
    let channels = operands[0].shape()[4];
    let moves = operands.map(|view| channels * dtype.size() >= 16 && view.strides()[4] != 1);
    let (Queue::Gpu(queue), true) = (&stream.queue, moves.contains(&true)) else { return work(operands) };
    let padded = channels.next_multiple_of(16 / dtype.size());
    let sizes =
        [0, 1].map(|i| if moves[i] { operands[i].layout.count() / channels * padded * dtype.size() } else { 0 });
    let scratch = queue.scratch(sizes[0].saturating_add(sizes[1]))?;
    let mut copies = [None, None];
    for i in (0..2).filter(|&i| moves[i]) {
        let shape = [&operands[i].shape()[..4], &[padded]].concat();
        let target = ViewMut::in_buffer(&scratch, i * sizes[0], dtype, &shape)?.narrow(4, 0..channels)?;
        copy(stream, operands[i], copies[i].insert(target))?;
    }
    work([0, 1].map(|i| copies[i].as_ref().map_or(operands[i], ViewMut::view)))
}

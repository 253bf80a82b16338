use lowbit_gpu::{Stream, Template, kernel_args};

use super::{Filter, Part, Scale};
use crate::kernel::elements::device::{DeviceWalk, Divisor, FEW, Operand};
use crate::kernel::elements::walk::{Walk, dims};
use crate::kernel::{VECTOR_BYTES, template};
use crate::{DType, Result, ViewMut};

kernel_args! {
    struct DeviceScale { stride: u64, origin: i64, unit: Divisor, step: u64, taps: u32, len: u32, ratio: f32 }

    /// Its walk is through the output, the input's images and channels, and the places along each dimension.
    struct DevicePart { x: Operand, out: Operand, scales: [DeviceScale; 2], walk: DeviceWalk }

    struct ResampleArgs { parts: [DevicePart; 2], first_blocks: u32 }
}

static RESAMPLE: Template = template("Resample", "ops/tensor/resample/resample.cu", ResampleArgs::DECL);

pub(super) fn run(stream: &Stream, filter: Filter, compute: DType, parts: &[Part], out: &ViewMut) -> Result<()> {
    let walked = |part: &Part| -> Result<_> {
        let out = out.view().narrow(1, part.first_channel..part.first_channel + part.x.shape()[1])?;
        let planes = [part.x.strides()[0], part.x.strides()[1], 0, 0];
        Ok((out, Walk::sorted(dims(out.shape(), [out.strides(), &planes, &[0, 0, 1, 0], &[0, 0, 0, 1]]))))
    };
    let walks = parts.iter().map(walked).collect::<Result<Vec<_>>>()?;
    let known = out.layout.count() >= FEW;
    // A vector holds channels of one pixel.
    let line = VECTOR_BYTES / out.dtype().size().max(parts[0].x.dtype().size());
    let in_lines = known && walks.iter().all(|(_, walk)| walk.steps() == [1, 1, 0, 0] && walk.row_len() >= line);
    let width = if in_lines { line } else { 1 };

    let on_device = |index: usize| {
        let Part { x, scales, .. } = parts[index];
        let (out, walk) = &walks[index];
        let strides = walk.dims()[1..].iter().map(|(_, strides)| strides[1]).chain(x.strides()[2..].iter().copied());
        let scales = [0, 1].map(|dim| {
            let Scale { stride, origin, unit, taps, ratio } = scales[dim];
            let step = x.strides()[2 + dim] as u64;
            let len = x.shape()[2 + dim] as u32;
            DeviceScale {
                stride: stride as u64,
                origin: origin as i64,
                unit: Divisor::new(unit),
                step,
                taps: taps as u32,
                len,
                ratio,
            }
        });
        let x = Operand::input(stream, x).in_vectors(width, walk.steps()[1], strides);
        DevicePart { x, out: Operand::input(stream, *out).along(walk, 0, width), scales, walk: walk.on_device(width) }
    };
    let both = [on_device(0), on_device(parts.len() - 1)];
    let name = match filter {
        Filter::Max => "Filter::Max",
        Filter::Average => "Filter::Average",
        Filter::Nearest => "Filter::Nearest",
        Filter::Bilinear => "Filter::Bilinear",
    };
    let params = [name.into(), compute.into(), width.into(), both[0].x.param(known), both[0].out.param(known)];
    let kernel = stream.gpu().kernel(&RESAMPLE, &params)?;
    let blocks = both.map(|part| part.walk.count.div_ceil(kernel.threads().into()));
    let args = ResampleArgs { parts: both, first_blocks: blocks[0] as u32 };
    // SAFETY: the kernel touches the elements of the walks, which were made from these views, and pixels below `len`.
    Ok(unsafe { stream.launch(&kernel, blocks[..parts.len()].iter().sum(), &args) }?)
}

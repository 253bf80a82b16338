//! Activations in the form that the main loops copy.

use lowbit_gpu::{Gpu, In, Out, Scratch, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use crate::kernel::template;
use crate::ops::linear::operand::Operand;
use crate::{Input, Result, View};

kernel_args! {
    struct PrepareArgs { x: In, out: Out, strides: [u64; 2], m: u64, k: u32, row_threads: u32, is_aligned: u32 }
}

static PREPARE: Template = template("Prepare", "ops/linear/prologue/prepare.cu", PrepareArgs::DECL);

/// Each part of a call's scratch memory begins at a multiple of this, as an allocation does.
pub(crate) const SCRATCH_ALIGNMENT: usize = 256;

/// Rows of bytes whose address, stride and length are all multiples of 16.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub start: In,
    pub count: usize,
    pub stride: usize,
    pub bytes: usize,
}

impl Rows {
    /// The rows of a matrix as they are, if they are so aligned.
    pub fn of(view: &View, start: In) -> Option<Self> {
        let size = view.dtype().size();
        let [m, k] = [view.shape()[0], view.shape()[1]];
        let bytes = k * size;
        // The stride of a single row means nothing.
        let stride = if m == 1 { bytes } else { view.strides()[0] * size };
        let is_aligned = [start.address() as usize, stride, bytes].iter().all(|bytes| bytes.is_multiple_of(16));
        (is_aligned && view.strides()[1] == 1 && stride >= bytes).then_some(Self { start, count: m, stride, bytes })
    }

    /// Gives `x` as it is if the main loop can take it so, and otherwise a copy in the stream's scratch memory. The
    /// first `reserved` bytes of that memory are the caller's.
    pub fn prepared(stream: &Stream, x: Input, operand: Operand, reserved: usize) -> Result<(Self, Option<Scratch>)> {
        let view = x.view;
        let reserved = reserved.next_multiple_of(SCRATCH_ALIGNMENT);
        let is_ready = x.is_encoded() || operand.float() == Some(view.dtype());
        if is_ready && let Some(rows) = Self::of(&view, view.input(stream)) {
            let scratch = if reserved > 0 { Some(stream.scratch(reserved)?) } else { None };
            return Ok((rows, scratch));
        }
        let scratch = stream.scratch(reserved + view.shape()[0] * operand.row_bytes(view.shape()[1]))?;
        // SAFETY: the scratch was sized for it.
        let rows = unsafe { prepare(stream, view, operand, stream.output(&scratch, reserved)) }?;
        Ok((rows, Some(scratch)))
    }

    /// For TMA copies of 16-bit values in boxes of so many rows by 128 bytes, swizzled as wgmma wants them.
    pub fn swizzled_map(&self, gpu: &Gpu, rows: usize) -> Result<TensorMap> {
        self.tensor_map(gpu, 2, [64, rows], Swizzle::Bytes128)
    }

    /// For TMA copies of `tile` elements by rows, with the bytes taken `element_bytes` at a time.
    pub fn tensor_map(&self, gpu: &Gpu, element_bytes: usize, tile: [usize; 2], swizzle: Swizzle) -> Result<TensorMap> {
        Ok(gpu.tensor_map(&TensorMapSpec {
            address: self.start.address(),
            element_bytes: element_bytes as u32,
            dims: &[self.bytes / element_bytes, self.count].map(|dim| dim as u64),
            stride_bytes: &[self.stride as u64],
            tile: tile.map(|side| side as u32),
            swizzle,
        })?)
    }
}

/// Writes the matrix `x` to `out`, as rows of `operand.row_bytes`.
///
/// # Safety
/// `out` is this stream's address of that many bytes, aligned to 16.
pub(crate) unsafe fn prepare(stream: &Stream, x: View, operand: Operand, out: Out) -> Result<Rows> {
    let (m, k) = (x.shape()[0], x.shape()[1]);
    let bytes = operand.row_bytes(k);
    let kernel = stream.gpu().kernel(&PREPARE, &[x.dtype().into(), operand.element()])?;
    let strides = [x.strides()[0] as u64, x.strides()[1] as u64];
    // A thread writes so many values of a row of whole chunks.
    let thread_values = if operand == Operand::Int8 { 8 } else { 4 };
    let row_threads = (k.next_multiple_of(64) / thread_values) as u32;
    let is_aligned = Rows::of(&x, x.input(stream)).is_some().into();
    let args = PrepareArgs { x: x.input(stream), out, strides, m: m as u64, k: k as u32, row_threads, is_aligned };
    // SAFETY: the kernel reads `x` within its shape, and writes the rows that the caller has room for.
    unsafe { stream.launch(&kernel, (args.m * u64::from(row_threads)).div_ceil(kernel.threads().into()), &args) }?;
    Ok(Rows { start: out.into(), count: m, stride: bytes, bytes })
}

//! Activations in the form that the main loops copy.

use lowbit_gpu::{
    Gpu, In, Out, Param, Scratch, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args, source,
};

use super::INT8;
use crate::{DType, Format, Input, Result, View};

kernel_args! {
    struct PrepareArgs { x: In, out: Out, strides: [u64; 2], m: u64, k: u32, quads: u32 }
}

static PREPARE: Template =
    Template { name: "Prepare", sources: &[INT8, source!("prepare.cu")], args: PrepareArgs::DECL };

/// What the main loop multiplies in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    /// The weight is rounded to this type.
    Float(DType),
    /// The weight's codes meet activations of this type, and its scales meet the sums.
    Exact(DType),
    Int8,
}

impl Operand {
    pub fn choose(format: Format, x: DType, int8: bool, exact: bool) -> Self {
        // Only bf16 has f32's range.
        let narrow = if x == DType::F32 { DType::Bf16 } else { x };
        match (format, x) {
            _ if int8 => Self::Int8,
            (Format::F32, DType::F32) => Self::Float(DType::F32),
            (Format::Bf16, _) | (Format::F16, DType::F16) => Self::Float(narrow),
            _ if !exact => Self::Float(narrow),
            _ if format.is_dense() => Self::Float(DType::F32),
            _ => Self::Exact(narrow),
        }
    }

    /// The type of the activations, unless they are encoded.
    fn float(self) -> Option<DType> {
        match self {
            Self::Float(dtype) | Self::Exact(dtype) => Some(dtype),
            Self::Int8 => None,
        }
    }

    /// The bytes of a prepared row.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns.div_ceil(64) * self.chunk_bytes()
    }

    /// The bytes of 64 columns.
    pub fn chunk_bytes(self) -> usize {
        self.float().map_or(96, |dtype| 64 * dtype.size())
    }
}

impl From<Operand> for Param {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Float(dtype) => dtype.into(),
            Operand::Exact(DType::F16) => "Exact<f16>".into(),
            Operand::Exact(_) => "Exact<bf16>".into(),
            Operand::Int8 => "i8".into(),
        }
    }
}

/// Rows of bytes whose address, stride and length are all multiples of 16.
pub(crate) struct Rows {
    pub start: In,
    pub count: usize,
    pub stride: usize,
    pub bytes: usize,
}

impl Rows {
    /// The rows of a matrix as they are, if they are so aligned.
    pub fn of(view: &View, start: In) -> Option<Self> {
        let (size, [m, k]) = (view.dtype().size(), [view.shape()[0], view.shape()[1]]);
        let (bytes, stride) = (k * size, if m == 1 { k } else { view.strides()[0] } * size);
        let aligned = view.strides()[1] == 1 && (start.address() as usize | stride | bytes).is_multiple_of(16);
        (aligned && stride >= bytes).then_some(Self { start, count: m, stride, bytes })
    }

    /// Gives `x` as it is if the main loop can take it so, and otherwise a copy in the stream's scratch memory. The
    /// first `reserved` bytes of that memory are the caller's.
    pub fn prepared(stream: &Stream, x: Input, operand: Operand, reserved: usize) -> Result<(Self, Option<Scratch>)> {
        let (view, reserved) = (x.view, reserved.next_multiple_of(256));
        let is_ready = x.is_encoded() || operand.float() == Some(view.dtype());
        if let Some(rows) = Self::of(&view, view.input(stream)).filter(|_| is_ready) {
            return Ok((rows, (reserved > 0).then(|| stream.scratch(reserved)).transpose()?));
        }
        let scratch = stream.scratch(reserved + view.shape()[0] * operand.row_bytes(view.shape()[1]))?;
        // SAFETY: the scratch was sized for it.
        let rows = unsafe { prepare(stream, view, operand, stream.output(&scratch, reserved)) }?;
        Ok((rows, Some(scratch)))
    }

    /// For copies of `tile` elements by rows, with the bytes taken `element_bytes` at a time.
    pub fn tensor_map(&self, gpu: &Gpu, element_bytes: usize, tile: [usize; 2], swizzle: Swizzle) -> Result<TensorMap> {
        Ok(gpu.tensor_map(&TensorMapSpec {
            address: self.start.address(),
            element_bytes: element_bytes as u32,
            dims: [self.bytes / element_bytes, self.count].map(|dim| dim as u64),
            row_stride_bytes: self.stride as u64,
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
    let to = operand.float().map_or(operand.into(), Param::from);
    let (bytes, kernel) = (operand.row_bytes(k), stream.gpu().kernel(&PREPARE, &[x.dtype().into(), to])?);
    let (strides, quads) = ([x.strides()[0] as u64, x.strides()[1] as u64], 16 * k.div_ceil(64) as u32);
    let args = PrepareArgs { x: x.input(stream), out, strides, m: m as u64, k: k as u32, quads };
    // SAFETY: the kernel reads `x` within its shape, and writes the rows that the caller has room for.
    unsafe { stream.launch(&kernel, (args.m * u64::from(quads)).div_ceil(kernel.threads().into()), &args) }?;
    Ok(Rows { start: out.into(), count: m, stride: bytes, bytes })
}

//! Activations in the form that the main loops copy.

use lowbit_gpu::{Gpu, In, Out, Param, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args, source};

use super::INT8;
use crate::{DType, Result, View};

kernel_args! {
    struct PrepareArgs { x: In, out: Out, strides: [u64; 2], m: u32, k: u32, quads: u32 }
}

static PREPARE: Template =
    Template { name: "Prepare", sources: &[INT8, source!("prepare.cu")], args: PrepareArgs::DECL };

/// What the main loop multiplies in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Float(DType),
    Int8,
}

impl Operand {
    /// The bytes of 64 columns.
    pub fn chunk_bytes(self) -> usize {
        match self {
            Self::Float(dtype) => 64 * dtype.size(),
            Self::Int8 => 96,
        }
    }
}

impl From<Operand> for Param {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Float(dtype) => dtype.into(),
            Operand::Int8 => "i8".into(),
        }
    }
}

/// Rows of bytes whose address, stride and length are all multiples of 16.
pub(super) struct Rows {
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
        aligned.then_some(Self { start, count: m, stride, bytes })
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

/// Gives `x` as it is if the main loop can take it so, and otherwise a copy in the stream's scratch memory.
pub(super) fn prepare(stream: &Stream, x: View, operand: Operand) -> Result<Rows> {
    if let Some(rows) = Rows::of(&x, x.input(stream)).filter(|_| operand == Operand::Float(x.dtype())) {
        return Ok(rows);
    }
    let (m, k) = (x.shape()[0], x.shape()[1]);
    let (chunks, kernel) = (k.div_ceil(64), stream.gpu().kernel(&PREPARE, &[x.dtype().into(), operand.into()])?);
    let bytes = chunks * operand.chunk_bytes();
    let scratch = stream.scratch(m * bytes)?;
    let args = PrepareArgs {
        x: x.input(stream),
        out: stream.output(&scratch, 0),
        strides: [x.strides()[0] as u64, x.strides()[1] as u64],
        m: m as u32,
        k: k as u32,
        quads: 16 * chunks as u32,
    };
    // SAFETY: the kernel reads `x` within its shape, and writes `m` rows of `chunks` chunks.
    unsafe { stream.launch(&kernel, (m as u64 * u64::from(args.quads)).div_ceil(kernel.threads().into()), &args) }?;
    Ok(Rows { start: args.out.into(), count: m, stride: bytes, bytes })
}

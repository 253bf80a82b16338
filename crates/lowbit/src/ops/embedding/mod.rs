//! Decoding rows of a weight: those that ids name, or all of them.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::weight::Placed;
use crate::{DType, Experts, Result, Stream, Tensor, View, ViewMut, Weight};

/// Looks up rows of a weight: `out[i] = weight[ids[i]]`.
///
/// ```
/// # use lowbit::{DType, Device, Embedding, Format, Tensor, Weight};
/// # let stream = Device::cpu().stream()?;
/// let table = Weight::quantize(&stream, &[[1.0; 32], [2.0; 32]].concat(), [2, 32], Format::F16)?;
/// let (ids, mut out) = (Tensor::from_slice(&stream, &[1u32], [1])?, Tensor::zeros(&stream, DType::F32, [1, 32])?);
/// Embedding::new(&table).run(&stream, &ids, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [2.0; 32]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Embedding<'a> {
    weight: &'a Weight,
}

impl<'a> Embedding<'a> {
    /// A lookup in a weight of N rows of K values. The same weight can serve a [`Linear`](crate::Linear).
    pub fn new(weight: &'a Weight) -> Self {
        Self { weight }
    }

    /// `ids` is u32 of any shape; `out` is f32, f16 or bf16, of that shape and then K.
    ///
    /// An id of N or more leaves its row of `out` as it was, and the stream's next synchronization reports it.
    pub fn run<'b>(&self, stream: &Stream, ids: impl Into<View<'b>>, out: impl Into<ViewMut<'b>>) -> Result<()> {
        const OP: &str = "embedding";
        let ids = ids.into();
        let out = out.into();
        let k = self.weight.columns();
        ids.require_on(stream, OP, "ids")?;
        require!(ids.dtype() == DType::U32, DType, OP, "ids is {}, not u32", ids.dtype());
        let fits = out.shape().split_last() == Some((&k, ids.shape()));
        require!(fits, Shape, OP, "out is {:?}, but ids is {:?} and rows are {k} long", out.shape(), ids.shape());
        decode_rows(OP, self.weight, stream, Some(ids.reshape([ids.layout.count()])?), out.rows(OP)?)
    }
}

impl Weight {
    /// Writes the decoded values to `out`, of shape `[N, K]`. In f32 they are exact.
    pub fn dequantize<'a>(&self, stream: &Stream, out: impl Into<ViewMut<'a>>) -> Result<()> {
        const OP: &str = "dequantize";
        let out = out.into();
        let shape = [self.rows(), self.columns()];
        require!(out.shape() == shape, Shape, OP, "out is {:?}, but the weight is {shape:?}", out.shape());
        decode_rows(OP, self, stream, None, out)
    }
}

impl Experts {
    /// Writes one expert's decoded values to `out`, of shape `[N, K]`, or if they are gated `[2, N, K]`. In f32 they are
    /// exact. It uploads the numbers of the rows, and so cannot be captured in a graph.
    pub fn dequantize<'a>(&self, stream: &Stream, expert: usize, out: impl Into<ViewMut<'a>>) -> Result<()> {
        const OP: &str = "dequantize";
        let out = out.into();
        let count = self.count();
        require!(expert < count, Argument, OP, "there is no expert {expert} among {count}");
        let pair = [2, self.rows(), self.columns()];
        let shape = if self.is_gated() { &pair } else { &pair[1..] };
        require!(out.shape() == shape, Shape, OP, "out is {:?}, but an expert is {shape:?}", out.shape());
        let rows = self.rows_in_stack(expert);
        let ids = Tensor::from_slice(stream, &rows, [rows.len()])?;
        decode_rows(OP, &self.stack, stream, Some(ids.view()), out.rows(OP)?)
    }
}

fn decode_rows(op: &'static str, weight: &Weight, stream: &Stream, ids: Option<View>, out: ViewMut) -> Result<()> {
    out.require_floats(stream, op, "out")?;
    require!(!weight.gated, Argument, op, "the weight is gated, and so has two rows for each output");
    match weight.on(stream, op)? {
        _ if out.layout.count() == 0 => Ok(()),
        Placed::Cpu(cpu, packed) => cpu::run(cpu, packed, ids, out),
        Placed::Gpu(queue, packed) => gpu::run(queue, packed, ids, out),
    }
}

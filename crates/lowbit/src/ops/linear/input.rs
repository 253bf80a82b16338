//! A matmul's activations: floats, or a copy that is encoded already.

use std::fmt;

use super::cpu;
use super::operand::Operand;
use super::prologue::{self, Prologue};
use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Activations, DType, Result, Stream, Tensor, View};

/// Activations that are encoded once for several matmuls. Each gives the same bits as if it had encoded them itself.
///
/// ```
/// # use lowbit::{Activations, DType, Device, Encoded, Format, Linear, Tensor, Weight};
/// # let stream = Device::cpu().stream()?;
/// # let [gate, up] = [Format::Q4_0, Format::Q8_0].map(|f| Weight::quantize(&stream, &[0.5; 96], [3, 32], f).unwrap());
/// # let [x, mut a, mut b] = [32, 3, 3].map(|n| Tensor::zeros(&stream, DType::F32, [2, n]).unwrap());
/// let mut encoded = Encoded::zeros(&stream, Activations::Int8, x.shape())?;
/// encoded.encode(&stream, &x)?;
/// Linear::new(&gate).run(&stream, &encoded, &mut a)?;
/// Linear::new(&up).run(&stream, &encoded, &mut b)?;
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct Encoded {
    /// Each row in the form that its device's matmuls read: codes of int8 with their scales, or the values in bf16.
    words: Tensor,
    activations: Activations,
    shape: Vec<usize>,
}

/// What a matmul multiplies. `&Tensor`, [`View`] and [`&Encoded`](Encoded) convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// The floats, or the words of an [`Encoded`].
    pub(crate) view: View<'a>,
    /// The columns that the words of int8 stand for.
    encoded: Option<usize>,
    pub(super) encoding: Option<Activations>,
}

impl Encoded {
    /// Zeros of shape `[…, K]`. The kind of `activations` is [`Activations::Int8`], or [`Activations::Mxfp4`] if 32
    /// divides K.
    pub fn zeros(stream: &Stream, activations: Activations, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let op = "zeros";
        let is_kept = matches!(activations, Activations::Int8 | Activations::Mxfp4);
        require!(is_kept, Argument, op, "{activations} activations are not encoded ahead; int8 and mxfp4 are");
        let columns = shape.last().copied().unwrap_or(usize::MAX);
        require!(columns <= MAX_EXTENT, Shape, op, "the shape is {shape:?}, not […, K] with K up to {MAX_EXTENT}");
        let (leading, is_whole) = (&shape[..shape.len() - 1], columns % 32 == 0);
        if activations == Activations::Mxfp4 || (is_whole && prologue::widens_int8(stream, leading)) {
            require!(is_whole, Shape, op, "the shape is {shape:?}, whose rows are no whole blocks of 32");
            return Ok(Self { words: Tensor::zeros(stream, DType::Bf16, shape)?, activations, shape: shape.to_vec() });
        }
        let row_bytes = match stream.queue {
            Queue::Cpu(_) => cpu::encoded_bytes(columns),
            Queue::Gpu(_) => Operand::Int8.row_bytes(columns),
        };
        let words = [leading, &[row_bytes / size_of::<u32>()]].concat();
        Ok(Self { words: Tensor::zeros(stream, DType::U32, words)?, activations, shape: shape.to_vec() })
    }

    /// Replaces the values with those of `x`, which is f32, f16 or bf16 and of the same shape.
    pub fn encode<'a>(&mut self, stream: &Stream, x: impl Into<View<'a>>) -> Result<()> {
        const OP: &str = "encode";
        let x = x.into();
        let words = self.words.view_mut();
        let shape = &self.shape;
        x.require_floats(stream, OP, "x")?;
        words.require_on(stream, OP, "the encoding")?;
        require!(x.shape() == shape, Shape, OP, "x is {:?}, but the encoding is {shape:?}", x.shape());
        let (x, words) = (x.rows(OP)?, words.rows(OP)?);
        if x.layout.count() == 0 {
            return Ok(());
        }
        let holds_values = words.dtype() == DType::Bf16;
        let rounding = Prologue::rounding(self.activations);
        match &stream.queue {
            Queue::Cpu(cpu) if holds_values => rounding.write_rows(cpu, x, words),
            Queue::Cpu(cpu) => cpu::encode(cpu, x, words),
            Queue::Gpu(queue) if holds_values => {
                let operand = Some(Operand::Float(DType::Bf16));
                // SAFETY: the words are bf16 of this shape, whose rows are whole blocks.
                unsafe { prologue::gpu::launch(queue, x, None, &[rounding], operand, words.output(queue)) }
            }
            Queue::Gpu(queue) => {
                // SAFETY: `zeros` gave the words a row for each of this shape's.
                unsafe { prologue::prepare::prepare(queue, x, Operand::Int8, words.output(queue)) }.map(drop)
            }
        }
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

impl<'a> Input<'a> {
    /// Whether the view is words of int8, and not floats.
    pub(crate) fn is_encoded(&self) -> bool {
        self.encoded.is_some()
    }

    /// The dimensions before the last.
    pub(crate) fn leading(&self) -> &[usize] {
        self.view.shape().split_last().map_or(&[], |(_, leading)| leading)
    }

    /// Refuses anything but rows of `k` columns on the stream's device.
    pub(crate) fn require_columns(&self, stream: &Stream, op: &'static str, k: usize) -> Result<()> {
        match self.encoded {
            Some(_) => self.view.require_on(stream, op, "x")?,
            None => self.view.require_floats(stream, op, "x")?,
        }
        require!(self.columns() == Some(k), Shape, op, "x is {self}, but the weight has {k} columns");
        Ok(())
    }

    /// As a matrix.
    pub(crate) fn rows(self, op: &'static str) -> Result<Self> {
        Ok(Self { view: self.view.rows(op)?, ..self })
    }

    pub(super) fn columns(&self) -> Option<usize> {
        self.encoded.or(self.view.shape().last().copied())
    }
}

impl<'a, T: Into<View<'a>>> From<T> for Input<'a> {
    fn from(floats: T) -> Self {
        Self { view: floats.into(), encoded: None, encoding: None }
    }
}

impl<'a> From<&'a Encoded> for Input<'a> {
    fn from(encoded: &'a Encoded) -> Self {
        let columns = encoded.shape.last().copied().filter(|_| encoded.words.dtype() == DType::U32);
        Self { view: encoded.words.view(), encoded: columns, encoding: Some(encoded.activations) }
    }
}

/// The shape of the values.
impl fmt::Display for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.leading()).entries(self.columns()).finish()
    }
}

impl fmt::Debug for Encoded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.activations, self.shape, self.words.device())
    }
}

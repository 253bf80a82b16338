//! The short causal convolution of Qwen 3.5, LFM2 and Mamba, with its state.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use super::slots::{Batch, Slots};
use crate::error::require;
use crate::ops::require_alike;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Result, Stream, View, ViewMut};

const OP: &str = "short_conv";
const MAX_WIDTH: usize = 8;

/// A depthwise causal convolution over the tokens of each sequence, whose earlier inputs are kept in a state.
///
/// `out[t] = Σ weight[:, i] · x[t − (width − 1) + i] + bias`, so a weight's last column is for the token itself.
///
/// ```
/// # use lowbit::{DType, Device, ShortConv, Slots, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let weight = Tensor::from_slice(&stream, &[100f32, 10.0, 1.0], [1, 3])?;
/// let x = Tensor::from_slice(&stream, &[1f32, 2.0, 3.0], [3, 1])?;
/// let slot = Tensor::from_slice(&stream, &[0u32], [1])?;
/// let mut state = Tensor::zeros(&stream, DType::F32, [1, 2, 1])?;
/// let mut out = Tensor::zeros(&stream, DType::F32, [3, 1])?;
/// ShortConv::new(&weight).run(&stream, Slots::new(&slot), &x, &mut state, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [1.0, 12.0, 123.0]);
/// assert_eq!(state.view().to_vec::<f32>(&stream)?, [2.0, 3.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ShortConv<'a> {
    weight: View<'a>,
    bias: Option<View<'a>>,
    silu: bool,
    input_gate: Option<View<'a>>,
    output_gate: Option<View<'a>>,
}

/// A checked call.
struct Problem<'a> {
    op: ShortConv<'a>,
    batch: Batch<'a>,
    x: View<'a>,
    channels: usize,
    width: usize,
}

impl<'a> ShortConv<'a> {
    /// `weight` is `[channels, width]` in any float type, and the width is from 1 to 8.
    pub fn new(weight: impl Into<View<'a>>) -> Self {
        Self { weight: weight.into(), bias: None, silu: false, input_gate: None, output_gate: None }
    }

    /// Adds a bias of shape `[channels]`, in any float type.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies SiLU after the bias.
    pub fn silu(self) -> Self {
        Self { silu: true, ..self }
    }

    /// First multiplies `x` by a gate of its shape, like LFM2's B. The state then holds the products.
    pub fn input_gate(self, gate: impl Into<View<'a>>) -> Self {
        Self { input_gate: Some(gate.into()), ..self }
    }

    /// Multiplies the result by a gate of its shape, like LFM2's C, after all else.
    pub fn output_gate(self, gate: impl Into<View<'a>>) -> Self {
        Self { output_gate: Some(gate.into()), ..self }
    }

    /// `x` and `out` are `[tokens, channels]`, in any float types and strides.
    ///
    /// `state` is `[slots, width − 1, channels]` of f32, and is updated in place. A slot holds its sequence's last inputs,
    /// the oldest first. Zero it before the first token.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        slots: Slots,
        x: impl Into<View<'b>>,
        state: impl Into<ViewMut<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        run(*self, stream, slots, x.into(), state.into(), out.into())
    }
}

fn run(op: ShortConv, stream: &Stream, slots: Slots, x: View, state: ViewMut, out: ViewMut) -> Result<()> {
    let views = [Some(x), op.input_gate, op.output_gate, Some(out.view())];
    require_alike(OP, stream, ["x", "the input gate", "the output gate", "out"], &views)?;
    require!(x.shape().len() == 2, Shape, OP, "x is {:?}, not [tokens, channels]", x.shape());
    let tokens = x.shape()[0];
    let channels = x.shape()[1];

    op.weight.require_floats(stream, OP, "the weight")?;
    let shape = op.weight.shape();
    require!(shape.len() == 2 && shape[0] == channels, Shape, OP, "the weight is {shape:?}, not [{channels}, width]");
    let width = shape[1];
    require!((1..=MAX_WIDTH).contains(&width), Shape, OP, "the width is {width}, not from 1 to {MAX_WIDTH}");
    require!(channels <= MAX_EXTENT, Shape, OP, "{channels} channels are over the limit of {MAX_EXTENT}");
    if let Some(bias) = op.bias {
        bias.require_floats(stream, OP, "the bias")?;
        require!(bias.shape() == [channels], Shape, OP, "the bias is {:?}, not [{channels}]", bias.shape());
    }
    let holds_inputs = state.shape().get(1..) == Some(&[width - 1, channels]);
    require!(holds_inputs, Shape, OP, "state is {:?}, not [slots, {}, {channels}]", state.shape(), width - 1);

    let problem = Problem { op, batch: slots.checked(stream, OP, tokens, state.view())?, x, channels, width };
    match &stream.queue {
        _ if problem.batch.is_empty() || channels == 0 => Ok(()),
        Queue::Cpu(cpu) => cpu::run(cpu, &problem, state, out),
        Queue::Gpu(queue) => gpu::run(queue, &problem, &state, &out),
    }
}

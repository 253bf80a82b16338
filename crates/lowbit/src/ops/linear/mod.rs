//! The matmul of activations with a weight.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
pub(crate) mod cpu;
mod gated;
pub(crate) mod gpu;
mod input;
pub(crate) mod operand;
pub(crate) mod prologue;

use std::slice;

use arrayvec::ArrayVec;
pub use input::{Encoded, Input};
use prologue::Prologue;

use crate::error::require;
use crate::stream::Queue;
use crate::weight::{MAX_EXTENT, Placed};
use crate::{Activations, Gate, Producer, Result, Rotation, Stream, View, ViewMut, Weight};
use prologue::producer::Production;

const OP: &str = "linear";
/// Queries, keys and values.
const MAX_PARTS: usize = 3;

/// One for each part. An eager call is short enough for allocations to show.
type Each<T> = ArrayVec<T, MAX_PARTS>;

/// `y = x Wᵀ + bias`, for a weight of N rows and K columns. With a [gated](Weight::load_gated) one it is SwiGLU, or
/// another [`gate`](Self::gate).
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    weight: &'a Weight,
    bias: Option<View<'a>>,
    rotation: Option<&'a Rotation>,
    activations: Activations,
    exact: bool,
    gate: Gate,
    /// Tests and benchmarks set this to reach a kernel that would not be chosen.
    pub(crate) tiling: Option<gpu::Tiling>,
}

/// Up to three matmuls of one input, whose outputs lie side by side. Each has its own format, bias and rotation.
///
/// On a GPU, neighbours that take the same kind of activations are one launch, after one more if those are rotated or
/// encoded. Only Hopper gives each matmul a launch of its own, from 33 tokens on, or sooner in some shapes.
///
/// ```
/// # use lowbit::{DType, Device, Format, Linear, MergedLinear, Tensor, Weight};
/// # let stream = Device::cpu().stream()?;
/// # let [q, k, v] = [Format::Q4_0, Format::Q4_0, Format::Q8_0].map(|f| Weight::quantize(&stream, &[0.5; 96], [3, 32], f).unwrap());
/// # let x = Tensor::zeros(&stream, DType::F32, [2, 32])?;
/// let mut qkv = Tensor::zeros(&stream, DType::F32, [2, q.rows() + k.rows() + v.rows()])?;
/// MergedLinear::new(&[&q, &k, &v].map(Linear::new)).run(&stream, &x, &mut qkv)?;
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct MergedLinear<'a> {
    parts: &'a [Linear<'a>],
    gated: bool,
    gate: Gate,
}

/// A matmul on the CPU: `x` is `[M, K]`, `y` is `[M, N]` and not empty, and `bias` is `[N]`.
pub(crate) struct Operands<'a> {
    pub x: Input<'a>,
    pub y: ViewMut<'a>,
    pub bias: Option<View<'a>>,
    /// Whether the weight has two rows for each column of `y`.
    pub gated: bool,
    /// Whether the outputs are an up projection, and replace their gates.
    pub times_gate: bool,
    /// The function for either of those.
    pub gate: Gate,
    /// Whether the activations are encoded to int8.
    pub int8: bool,
}

/// A checked matmul that has rows, and the first of its columns of `y`.
struct Part<'a> {
    linear: &'a Linear<'a>,
    placed: Placed<'a>,
    prologue: Prologue<'a>,
    first: usize,
    /// Whether the part before is its gate, and has the same columns.
    times_gate: bool,
    /// The function, if it has a gate before it or in its own weight.
    gate: Gate,
}

impl<'a> Linear<'a> {
    /// A matmul with no bias, no rotation and [`Activations::Auto`].
    pub fn new(weight: &'a Weight) -> Self {
        Self {
            weight,
            bias: None,
            rotation: None,
            activations: Activations::Auto,
            exact: false,
            gate: Gate::SwiGlu,
            tiling: None,
        }
    }

    /// Adds a bias of shape `[N]`, in any float type, before the result is rounded.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Scales and rotates `x` in f32 before it is rounded, as a ParoQuant weight expects.
    pub fn rotation(self, rotation: &'a Rotation) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    /// Chooses the precision of the activations.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Replaces SwiGLU as the function of a [gated](Weight::load_gated) weight.
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// Multiplies by the weight's exact values, as the CPU always does.
    ///
    /// Otherwise a GPU may round each to the activations' 16 bits, which a model notices most in its output layer. This
    /// costs little for a few tokens, and several times the time for many. By int8 activations, whose own error is far
    /// larger, a GPU may still round the weight's offsets to bf16.
    pub fn exact_weights(self) -> Self {
        Self { exact: true, ..self }
    }

    /// `x` is `[…, K]` and `y` is `[…, N]`, each f32, f16 or bf16, with any strides that make them matrices.
    /// `x` may also be [`Encoded`].
    pub fn run<'b>(&self, stream: &Stream, x: impl Into<Input<'b>>, y: impl Into<ViewMut<'b>>) -> Result<()> {
        MergedLinear::new(slice::from_ref(self)).run(stream, x, y)
    }

    /// Runs `producer` into `x`, and then the matmul of `x`. On a GPU the producer has no launch of its own if `x` is
    /// rotated, or rounded to a kind from [`Activations::Int8`] on. Nor has a norm that is [folded](Self::folds_norm).
    pub fn run_after<'b>(
        &self,
        stream: &Stream,
        producer: Producer<'b>,
        x: impl Into<ViewMut<'b>>,
        y: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        MergedLinear::new(slice::from_ref(self)).run_after(stream, producer, x, y)
    }

    /// Whether [`run_after`](Self::run_after) computes an RMSNorm of so many tokens within the matmul, given operands of
    /// f32 with up to 8,192 channels and an `x` of 16 bits. A GPU with TMA does, for one token and a router's few rows.
    pub fn folds_norm(&self, tokens: usize) -> bool {
        let rows = self.weight.rows();
        self.weight.device().0.is_some_and(|gpu| gpu::gains_by_folding_a_norm(gpu.arch(), tokens, rows))
    }
}

impl<'a> MergedLinear<'a> {
    /// The matmuls, in the order of their outputs.
    pub fn new(parts: &'a [Linear<'a>]) -> Self {
        Self { parts, gated: false, gate: Gate::SwiGlu }
    }

    /// Computes `silu(gate) * up` of two parts with the same number of rows, which is then the N of `y`.
    ///
    /// It is for what [`Weight::load_gated`] cannot take: two formats, biases or rotations. The gate passes through `y`, and
    /// so is rounded to its type.
    pub fn gated(self) -> Self {
        Self { gated: true, ..self }
    }

    /// Replaces SwiGLU as the function of [`gated`](Self::gated).
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// As [`Linear::run`], where N is the sum of the parts' rows.
    pub fn run<'b>(&self, stream: &Stream, x: impl Into<Input<'b>>, y: impl Into<ViewMut<'b>>) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        multiply(stream, &self.checked(stream, &x, &y)?, x.rows(OP)?, None, y.rows(OP)?)
    }

    /// As [`Linear::run_after`].
    pub fn run_after<'b>(
        &self,
        stream: &Stream,
        producer: Producer<'b>,
        x: impl Into<ViewMut<'b>>,
        y: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let parts = self.checked(stream, &x.view().into(), &y)?;
        let mut production = producer.checked(stream, x)?;
        let y = y.rows(OP)?;
        let may_fuse = matches!(stream.queue, Queue::Gpu(_)) && !parts.is_empty();
        if !may_fuse {
            production.run(stream)?;
        }
        multiply(stream, &parts, production.out.view().into(), may_fuse.then_some(&production), y)
    }

    fn checked<'s>(&'s self, stream: &'s Stream, x: &Input, y: &ViewMut) -> Result<Each<Part<'s>>> {
        let count = self.parts.len();
        let mut parts = Each::new();
        let mut n = 0;
        require!((1..=MAX_PARTS).contains(&count), Argument, OP, "there are {count} parts, not 1 to {MAX_PARTS}");
        self.gate.check_setting(OP, self.gated)?;
        if self.gated {
            gated::check_pair(self.parts)?;
        }
        for (index, linear @ Linear { weight, bias, .. }) in self.parts.iter().enumerate() {
            let placed = weight.on(stream, OP)?;
            let rows = weight.rows();
            let times_gate = self.gated && index == 1;
            let gate = if times_gate { self.gate } else { linear.gate };
            linear.gate.check_setting(OP, weight.gated)?;
            if weight.gated {
                gated::check(linear, count)?;
            }
            x.require_columns(stream, OP, weight.columns())?;
            if let Some(bias) = bias {
                bias.require_floats(stream, OP, "bias")?;
                require!(
                    bias.shape() == [rows],
                    Shape,
                    OP,
                    "bias is {:?}, but the weight has {rows} rows",
                    bias.shape()
                );
            }
            let prologue = Prologue::new(stream, OP, x, weight.format(), linear.activations, linear.rotation)?;
            let first = if times_gate { 0 } else { n };
            if rows > 0 {
                parts.push(Part { linear, placed, prologue, first, times_gate, gate });
            }
            n = first + rows;
        }
        y.require_floats(stream, OP, "y")?;
        let fits = y.shape().split_last() == Some((&n, x.leading()));
        require!(fits, Shape, OP, "y is {:?}, but x is {x} and there are {n} rows of weights", y.shape());
        Ok(parts)
    }
}

/// `x` and `y` are matrices. A `production` has yet to write `x`, on a GPU.
fn multiply(stream: &Stream, parts: &[Part], x: Input, production: Option<&Production>, mut y: ViewMut) -> Result<()> {
    let m = y.shape()[0];
    require!(m <= MAX_EXTENT, Shape, OP, "x has {m} rows; the limit is {MAX_EXTENT}");
    match &stream.queue {
        _ if m == 0 => Ok(()),
        Queue::Gpu(queue) => gpu::run(queue, parts, x, production, y),
        Queue::Cpu(_) => parts.iter().try_for_each(|part| {
            let Placed::Cpu(cpu, packed) = part.placed else { unreachable!("the device was checked") };
            let y = part.columns(&mut y)?;
            let bias = part.linear.bias;
            let gated = part.linear.weight.gated;
            let Part { times_gate, gate, .. } = *part;
            part.prologue
                .on_cpu(cpu, x, |x, int8| cpu::run(cpu, packed, Operands { x, y, bias, gated, times_gate, gate, int8 }))
        }),
    }
}

impl Part<'_> {
    fn columns<'y>(&self, y: &'y mut ViewMut) -> Result<ViewMut<'y>> {
        y.view_mut().narrow(1, self.first..self.first + self.linear.weight.rows())
    }
}

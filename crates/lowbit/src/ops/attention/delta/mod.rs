//! The gated delta rule of Gated DeltaNet, Qwen3-Next and Qwen 3.5.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use super::slots::{Batch, Slots};
use crate::error::require;
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut};

const OP: &str = "delta_rule";
const MAX_KEY_SIZE: usize = 128;
const MAX_VALUE_SIZE: usize = 256;
const MAX_HEADS: usize = 1 << 16;

/// The gated delta rule. Each token updates its head's state `S`, a matrix of `dv` by `dk`, and then reads it:
///
/// ```text
/// S ← exp(g) S
/// S ← S + β (v − S k) kᵀ
/// out = scale · S q
/// ```
///
/// ```
/// # use lowbit::{DType, DeltaRule, Device, Slots, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let key = Tensor::from_slice(&stream, &[1f32; 2 * 16], [2, 1, 16])?;
/// let v = Tensor::from_slice(&stream, &[[2f32; 8], [5.0; 8]].concat(), [2, 1, 8])?;
/// let (g, beta) = (Tensor::zeros(&stream, DType::F32, [2, 1])?, Tensor::from_slice(&stream, &[1f32; 2], [2, 1])?);
/// let slot = Tensor::from_slice(&stream, &[3u32], [1])?;
/// let mut state = Tensor::zeros(&stream, DType::F32, [4, 1, 8, 16])?;
/// let mut out = Tensor::zeros(&stream, DType::F32, [2, 1, 8])?;
/// let rule = DeltaRule::new().l2_norm(0.0).scale(1.0);
/// rule.run(&stream, Slots::new(&slot), (&key, &key, &v), (&g, &beta), &mut state, &mut out)?;
/// // The second value has replaced the first under their key.
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [[2.0; 8], [5.0; 8]].concat());
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct DeltaRule<'a> {
    scale: Option<f32>,
    epsilon: Option<f32>,
    /// `a` and `dt_bias`.
    gates: Option<[View<'a>; 2]>,
    tiled_heads: bool,
}

/// A checked call.
struct Problem<'a> {
    op: DeltaRule<'a>,
    batch: Batch<'a>,
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    g: View<'a>,
    beta: View<'a>,
    key_heads: usize,
    heads: usize,
    dk: usize,
    dv: usize,
    scale: f32,
}

impl<'a> DeltaRule<'a> {
    /// The rule as it is written above, with a scale of `1 / √dk`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces `1 / √dk`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// First divides each query and each key by `√(Σ x² + epsilon)`.
    pub fn l2_norm(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Takes `g` and `beta` as they come from their projections: the rule then has `a · softplus(g + dt_bias)` and
    /// `sigmoid(beta)`. Both vectors are `[value heads]`, in any float type, and `a` is `−exp(A_log)`.
    pub fn gates(self, a: impl Into<View<'a>>, dt_bias: impl Into<View<'a>>) -> Self {
        Self { gates: Some([a.into(), dt_bias.into()]), ..self }
    }

    /// Gives value head `h` the key head `h % key heads`, as in llama.cpp's files of Qwen 3.5. Otherwise neighbouring
    /// value heads share a key head, as in `transformers`.
    pub fn tiled_heads(self) -> Self {
        Self { tiled_heads: true, ..self }
    }

    /// `q` and `k` are `[tokens, key heads, dk]`, `v` and `out` are `[tokens, value heads, dv]`, and `g` and `beta` are
    /// `[tokens, value heads]`, in any float types and strides. `dk` is a multiple of 8 up to 128, and `dv` one up to 256.
    ///
    /// `state` is `[slots, value heads, dv, dk]` of f32, and is updated in place. Zero a slot before its first token.
    ///
    /// From 16 tokens in a sequence on, a GPU works in chunks on its matrix cores if `q`, `k`, `v` and `out` have one
    /// 16-bit type, and they and the state have contiguous rows aligned to 16 bytes. It then multiplies by the state as
    /// rounded to that type, and may overflow where the rule is unstable: with `β |k|²` outside 0 to 2. Anything else is
    /// computed in f32.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        slots: Slots,
        (q, k, v): (impl Into<View<'b>>, impl Into<View<'b>>, impl Into<View<'b>>),
        (g, beta): (impl Into<View<'b>>, impl Into<View<'b>>),
        state: impl Into<ViewMut<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        run(*self, stream, slots, [q.into(), k.into(), v.into(), g.into(), beta.into()], state.into(), out.into())
    }
}

fn run(op: DeltaRule, stream: &Stream, slots: Slots, inputs: [View; 5], state: ViewMut, out: ViewMut) -> Result<()> {
    let [q, k, v, g, beta] = inputs;
    for (name, shape) in [("q", q.shape()), ("v", v.shape())] {
        require!(shape.len() == 3, Shape, OP, "{name} is {shape:?}, not [tokens, heads, d]");
    }
    let [tokens, key_heads, dk] = std::array::from_fn(|dim| q.shape()[dim]);
    let [_, heads, dv] = std::array::from_fn(|dim| v.shape()[dim]);
    let fits = |name, view: View, shape: &[usize]| {
        require!(view.shape() == shape, Shape, OP, "{name} is {:?}, but the others call for {shape:?}", view.shape());
        view.require_floats(stream, OP, name)
    };
    fits("q", q, &[tokens, key_heads, dk])?;
    fits("k", k, &[tokens, key_heads, dk])?;
    fits("v", v, &[tokens, heads, dv])?;
    fits("g", g, &[tokens, heads])?;
    fits("beta", beta, &[tokens, heads])?;
    fits("out", out.view(), &[tokens, heads, dv])?;
    if let Some([a, dt_bias]) = op.gates {
        fits("a", a, &[heads])?;
        fits("dt_bias", dt_bias, &[heads])?;
    }
    let holds_heads = state.shape().get(1..) == Some(&[heads, dv, dk]);
    require!(holds_heads, Shape, OP, "state is {:?}, not [slots, {heads}, {dv}, {dk}]", state.shape());

    for (name, size, most) in [("keys", dk, MAX_KEY_SIZE), ("values", dv, MAX_VALUE_SIZE)] {
        let is_supported = size.is_multiple_of(8) && (8..=most).contains(&size);
        require!(is_supported, Shape, OP, "the head size of the {name} is {size}, not a multiple of 8 up to {most}");
    }
    require!(heads.is_multiple_of(key_heads), Shape, OP, "{key_heads} key heads do not divide {heads} value heads");
    require!(heads <= MAX_HEADS, Shape, OP, "{heads} heads are over the limit of {MAX_HEADS}");
    let scale = op.scale.unwrap_or(1.0 / (dk as f32).sqrt());
    require!(scale.is_finite(), Argument, OP, "the scale is not finite");
    let epsilon = op.epsilon.unwrap_or(0.0);
    require!(epsilon.is_finite() && epsilon >= 0.0, Argument, OP, "epsilon is {epsilon}, not a number from 0 up");

    let batch = slots.checked(stream, OP, tokens, state.view())?;
    let problem = Problem { op, batch, q, k, v, g, beta, key_heads, heads, dk, dv, scale };
    match &stream.queue {
        _ if problem.batch.is_empty() || heads == 0 => Ok(()),
        Queue::Cpu(cpu) => cpu::run(cpu, &problem, state, out),
        Queue::Gpu(queue) => gpu::run(queue, &problem, &state, &out),
    }
}

impl Problem<'_> {
    fn key_head(&self, head: usize) -> usize {
        if self.op.tiled_heads { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }
}

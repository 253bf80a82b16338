//! Attention whose time is linear in the length.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{DType, Result, Stream, View, ViewMut};

const OP: &str = "linear_attention";
const MAX_HEAD_SIZE: usize = 128;

/// `out = φ(q) Σ φ(k)ᵀ v / φ(q) Σ φ(k)ᵀ`, where `φ(x) = elu(x) + 1`. A query with no keys gives zeros.
///
/// ```
/// # use lowbit::{DType, Device, LinearAttention, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let [alike, mut out] = [(); 2].map(|()| Tensor::zeros(&stream, DType::F32, [1, 1, 2, 8]).unwrap());
/// let v = Tensor::from_slice(&stream, &[[2f32; 8], [4.0; 8]].concat(), [1, 1, 2, 8])?;
/// LinearAttention::new().causal().run(&stream, &alike, &alike, &v, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [[2.0; 8], [3.0; 8]].concat());
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearAttention {
    causal: bool,
}

/// A checked call.
struct Problem<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    state: Option<ViewMut<'a>>,
    out: ViewMut<'a>,
    causal: bool,
}

impl LinearAttention {
    /// The sums run over every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// A query's sums run over the keys up to its own. There are then as many keys as queries.
    pub fn causal(self) -> Self {
        Self { causal: true }
    }

    /// `q` is `[batch, heads, queries, d]`, `k` is `[batch, heads, keys, d]`, `v` is `[batch, heads, keys, e]` and `out`
    /// is `[batch, heads, queries, e]`, in any float types and strides. `d` and `e` are multiples of 8 up to 128.
    ///
    /// A GPU uses its matrix cores when the three inputs have one 16-bit type and contiguous rows aligned to 16 bytes;
    /// it then rounds `φ(q)` and `φ(k)` to that type. Anything else is computed in f32.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        Problem { q: q.into(), k: k.into(), v: v.into(), state: None, out: out.into(), causal: self.causal }.run(stream)
    }

    /// Like [`run`](Self::run), with sums that start from `state` and are left there, for the call on the next tokens.
    ///
    /// `state` is `[batch, heads, e + 1, d]` of f32, and zeros before the first token. A head's first `e` rows are
    /// `Σ vᵀ φ(k)`, and its last is `Σ φ(k)`.
    pub fn run_with_state<'a>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        (out, state): (impl Into<ViewMut<'a>>, impl Into<ViewMut<'a>>),
    ) -> Result<()> {
        let state = Some(state.into());
        let out = out.into();
        Problem { q: q.into(), k: k.into(), v: v.into(), state, out, causal: self.causal }.run(stream)
    }
}

impl Problem<'_> {
    fn run(self, stream: &Stream) -> Result<()> {
        let operands = [("q", self.q), ("k", self.k), ("v", self.v), ("out", self.out.view())];
        for (name, view) in operands {
            view.require_floats(stream, OP, name)?;
            require!(view.shape().len() == 4, Shape, OP, "{name} is {:?}, not [batch, heads, len, d]", view.shape());
        }
        let [batch, heads, queries, d] = std::array::from_fn(|dim| self.q.shape()[dim]);
        let keys = if self.causal { queries } else { self.k.shape()[2] };
        let e = self.v.shape()[3];
        let state = self.state.as_ref().map(|state| (("state", state.view()), [e + 1, d]));
        for ((name, view), [len, size]) in
            operands.into_iter().zip([[queries, d], [keys, d], [keys, e], [queries, e]]).chain(state)
        {
            let shape = [batch, heads, len, size];
            require!(
                view.shape() == shape,
                Shape,
                OP,
                "{name} is {:?}, but the others call for {shape:?}",
                view.shape()
            );
        }
        for size in [d, e] {
            let fits = size.is_multiple_of(8) && (8..=MAX_HEAD_SIZE).contains(&size);
            require!(fits, Shape, OP, "the head size is {size}, not a multiple of 8 up to {MAX_HEAD_SIZE}");
        }
        let most = queries.max(keys).max(batch * heads);
        require!(most <= MAX_EXTENT, Shape, OP, "{most} tokens or heads are over the limit of {MAX_EXTENT}");
        if let Some(state) = &self.state {
            require!(state.dtype() == DType::F32, DType, OP, "state is {}, not f32", state.dtype());
            state.require_on(stream, OP, "state")?;
        }
        match &stream.queue {
            _ if batch * heads == 0 || queries.max(keys) == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => gpu::run(queue, self),
        }
    }
}

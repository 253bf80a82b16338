//! Attention without a score matrix.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod problem;

use problem::{OP, Outputs, Problem};

use crate::error::require;
use crate::ops::require_alike;
use crate::stream::Queue;
use crate::{CacheWrite, Position, Result, Stream, View, ViewMut};

/// `out = softmax(scale · q kᵀ) v`, where each run of query heads shares one KV head, as in GQA.
///
/// A sequence's last query is aligned with its last valid key. A query that sees no key gives zeros. What a hidden key
/// or value holds, even NaN, never reaches the result. All the settings can be used together.
///
/// ```
/// # use lowbit::{Attention, DType, Device, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let [alike, mut out] = [(); 2].map(|()| Tensor::zeros(&stream, DType::F32, [1, 1, 2, 8]).unwrap());
/// let v = Tensor::from_slice(&stream, &[[2f32; 8], [4.0; 8]].concat(), [1, 1, 2, 8])?;
/// Attention::new().causal().run(&stream, &alike, &alike, &v, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [[2.0; 8], [3.0; 8]].concat());
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention<'a> {
    causal: bool,
    window: Option<usize>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
    mask: Option<View<'a>>,
    sinks: Option<View<'a>>,
    keys: Keys<'a>,
    ragged: Option<(View<'a>, usize)>,
    table: Option<View<'a>>,
}

/// How many of the keys are valid.
#[derive(Clone, Copy, Debug, Default)]
enum Keys<'a> {
    #[default]
    All,
    Before(Position<'a>),
    ThroughQueriesAt(Position<'a>),
}

impl<'a> Attention<'a> {
    /// Every query sees every key, and the scale is `1 / √d`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides from each query the keys after it.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Hides from each query the keys that are `size` or more places from its own. With [`causal`](Self::causal), it
    /// sees the latest `size`. The time depends on the window, and not on the keys behind it. A page that is outside
    /// every window is not read, and its entry in the table may hold anything.
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// Replaces the scale.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each scaled score `s` with `cap · tanh(s / cap)`, before any mask is added.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// A mask of shape `[batch, heads, queries, keys]`, in which any dimension may be 1.
    ///
    /// One of u8 hides a key where it is zero. One of floats is added to the scores, and hides a key where it is −∞ or
    /// below −10³⁸.
    pub fn mask(self, mask: impl Into<View<'a>>) -> Self {
        Self { mask: Some(mask.into()), ..self }
    }

    /// Gives each head one more score, whose value is zeros. `sinks` is `[heads]` of any float type, and is not scaled.
    pub fn sinks(self, sinks: impl Into<View<'a>>) -> Self {
        Self { sinks: Some(sinks.into()), ..self }
    }

    /// Uses only the first `len` keys: one length, or a tensor of shape `[batch]` with each sequence's.
    ///
    /// If a length on the device is past the keys' end, that sequence's output is left as it was, and the stream's
    /// next synchronization reports it.
    pub fn key_len(self, len: impl Into<Position<'a>>) -> Self {
        Self { keys: Keys::Before(len.into()), ..self }
    }

    /// Sets [`key_len`](Self::key_len) to `position` plus the number of queries, so that the position given to
    /// [`CacheWrite`](crate::CacheWrite) for the first new token serves here too.
    pub fn position(self, position: impl Into<Position<'a>>) -> Self {
        Self { keys: Keys::ThroughQueriesAt(position.into()), ..self }
    }

    /// Lets sequences differ in their number of queries, up to `max_queries`. They lie one after another in a `q` of
    /// shape `[1, heads, all queries, d]`, and `starts` is `[batch + 1]` of u32: sequence `i` has
    /// `starts[i]..starts[i + 1]`.
    ///
    /// A sequence whose range is reversed, too long or outside `q` is left out, and reported like a bad length.
    pub fn query_starts(self, starts: impl Into<View<'a>>, max_queries: usize) -> Self {
        Self { ragged: Some((starts.into(), max_queries)), ..self }
    }

    /// Takes `k` and `v` as pages, `[pages, kv_heads, page length, d]`, whose length is a power of two. `table` is
    /// `[batch, entries]` of u32 and lists each sequence's pages in order; only the entries of visible keys are read.
    ///
    /// A page that is out of range counts as zeros, and the stream's next synchronization reports it.
    pub fn pages(self, table: impl Into<View<'a>>) -> Self {
        Self { table: Some(table.into()), ..self }
    }

    /// `q` and `out` are `[batch, heads, queries, d]`, in any float type. `k` and `v` are `[batch, kv_heads, keys, d]`,
    /// each in any float type or [type for caches](crate::DType::Fp8). All have any strides. `kv_heads` divides
    /// `heads`, and `d` is a multiple of 8 up to 512.
    ///
    /// A GPU uses its matrix cores, and rounds every operand to one 16-bit type, when those of `k` and `v` that are
    /// floats have that type and contiguous rows aligned to 16 bytes. If neither is a float, the type is `q`'s.
    /// Anything else is computed in f32.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        q: impl Into<View<'b>>,
        k: impl Into<View<'b>>,
        v: impl Into<View<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        self.attend(stream, [q.into(), k.into(), v.into()], Outputs { out: out.into(), log_sum_exp: None })
    }

    /// Like [`run`](Self::run), and also writes `ln Σ exp(score)` of each query, over its visible keys and its sink.
    ///
    /// `log_sum_exp` is `[batch, heads, queries]`, in any float type. Results over separate keys can be joined by it.
    pub fn run_with_log_sum_exp<'b>(
        &self,
        stream: &Stream,
        q: impl Into<View<'b>>,
        k: impl Into<View<'b>>,
        v: impl Into<View<'b>>,
        (out, log_sum_exp): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        let outputs = Outputs { out: out.into(), log_sum_exp: Some(log_sum_exp.into()) };
        self.attend(stream, [q.into(), k.into(), v.into()], outputs)
    }

    /// A decode step: [`write.run_with_queries`](CacheWrite::run_with_queries) for one new token of each sequence, and
    /// then [`run`](Self::run) on what that wrote. It gives the same bits, and on Hopper mostly takes one launch.
    ///
    /// `q`, `q_out` and `out` are `[batch, heads, d]`, and `k` and `v` `[batch, kv_heads, d]`. The caches are as `run`
    /// takes them. No sequence may see the slot of another's token. If a token's position or slot is out of range, its
    /// rows of `out` mean nothing.
    pub fn run_after<'b>(
        &self,
        stream: &Stream,
        write: &CacheWrite,
        (q, k, v): (impl Into<View<'b>>, impl Into<View<'b>>, impl Into<View<'b>>),
        (q_out, k_cache, v_cache): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        require!(self.ragged.is_none(), Argument, OP, "run_after takes one token for each sequence, and no starts");
        let (q, k, v, mut out) = (q.into(), k.into(), v.into(), out.into());
        let [mut q_out, mut keys, mut values] = [q_out.into(), k_cache.into(), v_cache.into()];
        let append = write.for_kernel(stream, [q, k, v], [q_out.view_mut(), keys.view_mut(), values.view_mut()])?;
        require_alike(OP, stream, ["q", "out"], &[Some(q), Some(out.view())])?;
        let shape = [q.shape()[0], q.shape()[1], 1, q.shape()[2]];
        let problem = Problem::new(self, stream, [q_out.view().reshape(shape)?, keys.view(), values.view()])?;
        if let (Some(append), Queue::Gpu(queue)) = (append, &stream.queue)
            && !shape.contains(&0)
        {
            let outputs = Outputs { out: out.view_mut().reshape(shape)?, log_sum_exp: None };
            if gpu::try_with_append(queue, &problem, outputs, append)? {
                return Ok(());
            }
        }
        write.run_with_queries(stream, (q, k, v), (&mut q_out, &mut keys, &mut values))?;
        self.run(stream, q_out.view().reshape(shape)?, &keys, &values, out.view_mut().reshape(shape)?)
    }

    fn attend(&self, stream: &Stream, inputs: [View; 3], outputs: Outputs) -> Result<()> {
        let problem = Problem::new(self, stream, inputs)?;
        let outputs = outputs.checked(stream, problem.q)?;
        match &stream.queue {
            _ if problem.batch == 0 || outputs.out.layout.count() == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, &problem, outputs),
            Queue::Gpu(queue) => gpu::run(queue, &problem, outputs),
        }
    }
}

//! Attention without a score matrix.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Position, Result, Stream, View, ViewMut};

const OP: &str = "attention";
const MAX_HEAD_SIZE: usize = 256;

/// `out = softmax(scale · q kᵀ) v`, where each run of query heads shares one head of keys and values.
///
/// A query that sees no key gives zeros. What a hidden key or value holds, even NaN, never reaches the result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention<'a> {
    causal: bool,
    scale: Option<f32>,
    keys: Keys<'a>,
}

/// How many of the keys are valid.
#[derive(Clone, Copy, Debug, Default)]
enum Keys<'a> {
    #[default]
    All,
    Before(Position<'a>),
    ThroughQueriesAt(Position<'a>),
}

/// A checked call with something to write.
///
/// The queries of the heads that share keys are counted together as *rows*: row `r` is query `r / group` of the
/// group's head `r % group`. Neighbouring rows then read the same keys, even when there is one query.
struct Problem<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    batch: usize,
    kv_heads: usize,
    group: usize,
    queries: usize,
    capacity: usize,
    d: usize,
    key_len: Position<'a>,
    causal: bool,
    scale: f32,
}

impl<'a> Attention<'a> {
    /// Every query sees every key, and the scale is `1 / √d`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides from each query the keys after it. The last query is aligned with the last valid key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Replaces the scale.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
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

    /// `q` and `out` are `[batch, heads, queries, d]`; `k` and `v` are `[batch, kv_heads, keys, d]`. Each has any float
    /// type and any strides. `kv_heads` divides `heads`, and `d` is a multiple of 8 up to 256.
    ///
    /// A GPU uses its matrix cores when `k` and `v` have one 16-bit type and contiguous rows aligned to 16 bytes; it
    /// then rounds `q` to that type. Anything else is computed in f32.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        q: impl Into<View<'b>>,
        k: impl Into<View<'b>>,
        v: impl Into<View<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let (q, k, v, out) = (q.into(), k.into(), v.into(), out.into());
        super::require_alike(OP, stream, ["q", "out"], &[Some(q), Some(out.view())])?;
        super::require_alike(OP, stream, ["k", "v"], &[Some(k), Some(v)])?;
        let shapes = |rule| format!("q is {:?} and k is {:?}, but {rule}", q.shape(), k.shape());
        let (&[batch, heads, queries, d], &[k_batch, kv_heads, capacity, k_d]) = (q.shape(), k.shape()) else {
            return Err(crate::Error::Shape { op: OP, reason: shapes("both must be [batch, heads, len, d]") });
        };
        require!([batch, d] == [k_batch, k_d], Shape, OP, "{}", shapes("they must agree in batch and d"));
        require!(heads.is_multiple_of(kv_heads), Shape, OP, "{}", shapes("k's heads must divide q's"));
        let fits = d.is_multiple_of(8) && d <= MAX_HEAD_SIZE;
        require!(fits, Shape, OP, "the head size is {d}, not a multiple of 8 up to {MAX_HEAD_SIZE}");
        let most = capacity.max(heads * queries);
        require!(most <= MAX_EXTENT, Shape, OP, "{most} keys or queries are over the limit of {MAX_EXTENT}");
        require!(self.scale.is_none_or(f32::is_finite), Argument, OP, "the scale is not finite");

        let key_len = match self.keys {
            Keys::All => capacity.into(),
            Keys::Before(len) => len,
            Keys::ThroughQueriesAt(first) => Position { host: first.host.saturating_add(queries), ..first },
        };
        let (key_len, least) = (key_len.checked(stream, OP, batch)?, key_len.host);
        require!(least <= capacity, Argument, OP, "the key length {least} is past the {capacity} keys given");
        if out.layout.count() == 0 {
            return Ok(());
        }
        let (group, causal, scale) = (heads / kv_heads, self.causal, self.scale.unwrap_or(1.0 / (d as f32).sqrt()));
        let problem = Problem { q, k, v, batch, kv_heads, group, queries, capacity, d, key_len, causal, scale };
        match &stream.queue {
            Queue::Cpu(cpu) => cpu::run(cpu, &problem, out),
            Queue::Gpu(queue) => gpu::run(queue, &problem, out),
        }
    }
}

impl Problem<'_> {
    /// How many rows share a head of keys.
    fn rows(&self) -> usize {
        self.queries * self.group
    }
}

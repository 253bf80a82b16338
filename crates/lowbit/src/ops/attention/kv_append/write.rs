use super::gpu::VectorPass;
use super::{POSITIONS, Part, Pass, as_pages, dimensions};
use crate::error::require;
use crate::stream::Queue;
use crate::{Position, Result, RmsNorm, Rope, Stream, View, ViewMut};

const OP: &str = "cache_write";
/// A GPU encodes a head from shared memory.
pub(super) const MAX_ENCODED: usize = 512;

/// Writes new tokens' keys and values into a KV cache, in one launch with the norm and RoPE that come before.
#[derive(Clone, Copy, Debug)]
pub struct CacheWrite<'a> {
    position: Position<'a>,
    slots: Option<Position<'a>>,
    rope: Option<Rope<'a>>,
    query_norm: Option<RmsNorm<'a>>,
    key_norm: Option<RmsNorm<'a>>,
    value_norm: Option<RmsNorm<'a>>,
}

impl<'a> CacheWrite<'a> {
    /// A plain write. `position` is the first token's, or a tensor of shape `[tokens]` of distinct positions.
    ///
    /// A token whose position on the device is past the cache is left out, and the next synchronization reports it.
    pub fn new(position: impl Into<Position<'a>>) -> Self {
        Self { position: position.into(), slots: None, rope: None, query_norm: None, key_norm: None, value_norm: None }
    }

    /// Says where in the caches the tokens go, so that their positions serve only RoPE. This is how one call writes
    /// the tokens of many sequences. `slots` is the first token's, or a tensor of shape `[tokens]` of distinct slots.
    ///
    /// A slot in a tensor that is negative as an i32 marks padding: that token's queries are written, and nothing else.
    pub fn slots(self, slots: impl Into<Position<'a>>) -> Self {
        Self { slots: Some(slots.into()), ..self }
    }

    /// Rotates keys and queries by their positions, after any norm.
    pub fn rope(self, rope: Rope<'a>) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Normalises each head of the queries.
    pub fn query_norm(self, norm: RmsNorm<'a>) -> Self {
        Self { query_norm: Some(norm), ..self }
    }

    /// Normalises each head of the keys.
    pub fn key_norm(self, norm: RmsNorm<'a>) -> Self {
        Self { key_norm: Some(norm), ..self }
    }

    /// Normalises each head of the values.
    pub fn value_norm(self, norm: RmsNorm<'a>) -> Self {
        Self { value_norm: Some(norm), ..self }
    }

    /// `k` and `v` are `[tokens, heads, d]`, in any float types. Their caches are `[capacity, heads, d]`, or as
    /// [`Attention`](crate::Attention) reads them, `[pages, heads, page length, d]` with slots counted through the
    /// pages. Each has any float type or, for heads of up to 512, a [type for caches](crate::DType::Fp8). All have any
    /// strides, and `k` and `v` may be one view.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        (k, v): (impl Into<View<'b>>, impl Into<View<'b>>),
        (k_cache, v_cache): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        require!(self.query_norm.is_none(), Argument, OP, "a norm of the queries needs run_with_queries");
        self.pass(&mut self.cached(stream, [k.into(), v.into()], [k_cache.into(), v_cache.into()])?).run(OP, stream)
    }

    /// Like [`run`](Self::run), and also writes the normalised, rotated queries to `q_out`.
    ///
    /// `q` and `q_out` are `[tokens, query heads, d]`. The three inputs may be parts of one tensor.
    pub fn run_with_queries<'b>(
        &self,
        stream: &Stream,
        (q, k, v): (impl Into<View<'b>>, impl Into<View<'b>>, impl Into<View<'b>>),
        (q_out, k_cache, v_cache): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        let outputs = [q_out.into(), k_cache.into(), v_cache.into()];
        self.pass(&mut self.all_parts(stream, [q.into(), k.into(), v.into()], outputs)?).run(OP, stream)
    }

    /// Checks a call of [`run_with_queries`](Self::run_with_queries), and gives it as a pass for another op's kernel, if
    /// it can be one.
    pub(crate) fn for_kernel(
        &self,
        stream: &Stream,
        inputs: [View; 3],
        outputs: [ViewMut; 3],
    ) -> Result<Option<VectorPass>> {
        let parts = &mut self.all_parts(stream, inputs, outputs)?;
        let mut pass = self.pass(parts);
        pass.check(OP, stream)?;
        Ok(if let Queue::Gpu(queue) = &stream.queue { VectorPass::of(queue, &pass) } else { None })
    }

    /// Writes only the normalised, rotated queries, for a layer that reads another layer's cache. The slots and the
    /// other norms have no effect.
    ///
    /// `q` and `q_out` are `[tokens, query heads, d]`.
    pub fn run_queries<'b>(
        &self,
        stream: &Stream,
        q: impl Into<View<'b>>,
        q_out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let q = q.into();
        let [tokens, _, d] = dimensions(OP, stream, "q", q)?;
        let parts = &mut [self.queries(stream, q, q_out.into())?];
        Pass { parts, tokens, d, rope: self.rope, position: self.position, slots: None, limit: POSITIONS }
            .run(OP, stream)
    }

    /// The keys, the values and the queries.
    fn all_parts<'b>(
        &self,
        stream: &Stream,
        [q, k, v]: [View<'b>; 3],
        outputs: [ViewMut<'b>; 3],
    ) -> Result<[Part<'b>; 3]>
    where
        'a: 'b,
    {
        let [q_out, k_cache, v_cache] = outputs;
        let [keys, values] = self.cached(stream, [k, v], [k_cache, v_cache])?;
        let [tokens, _, d] = dimensions(OP, stream, "q", q)?;
        let agree = [tokens, d] == [k.shape()[0], k.shape()[2]];
        require!(agree, Shape, OP, "q is {:?}, but k is {:?}", q.shape(), k.shape());
        Ok([keys, values, self.queries(stream, q, q_out)?])
    }

    /// `q` has three dimensions.
    fn queries<'b>(&self, stream: &Stream, q: View<'b>, out: ViewMut<'b>) -> Result<Part<'b>>
    where
        'a: 'b,
    {
        crate::ops::require_alike(OP, stream, ["q", "q_out"], &[Some(q), Some(out.view())])?;
        let (q, out) = (q.reshape(as_pages(q.shape()))?, out.reshape(as_pages(q.shape()))?);
        Ok(Part { x: Some(q), out, norm: self.query_norm.map(|norm| norm.0), rotated: true, cached: false })
    }

    fn cached<'b>(&self, stream: &Stream, [k, v]: [View<'b>; 2], caches: [ViewMut<'b>; 2]) -> Result<[Part<'b>; 2]>
    where
        'a: 'b,
    {
        let [k_cache, v_cache] = caches;
        let new = dimensions(OP, stream, "k", k)?;
        crate::ops::require_alike(OP, stream, ["k", "v"], &[Some(k), Some(v)])?;
        let keys = k_cache.cache_shape(stream, OP, "k_cache")?;
        let values = v_cache.cache_shape(stream, OP, "v_cache")?;
        let fits = matches!(keys[..], [_, heads, d] | [_, heads, _, d] if [heads, d] == new[1..]);
        require!(fits, Shape, OP, "k_cache is {keys:?}, but k is {new:?}");
        require!(values == keys, Shape, OP, "v_cache is {values:?}, but k_cache is {keys:?}");
        let d = new[2];
        let encoded = k_cache.dtype().is_encoded() || v_cache.dtype().is_encoded();
        require!(!encoded || d <= MAX_ENCODED, Shape, OP, "heads of {d} are over an encoded cache's {MAX_ENCODED}");

        let (k, v) = (k.reshape(as_pages(&new))?, v.reshape(as_pages(&new))?);
        let by_slot = |cache: ViewMut<'b>| match as_pages(cache.shape()) {
            _ if keys.len() == 4 => cache.transpose(1, 2),
            page => cache.reshape(page),
        };
        let (k_cache, v_cache) = (by_slot(k_cache)?, by_slot(v_cache)?);
        Ok([
            Part { x: Some(k), out: k_cache, norm: self.key_norm.map(|norm| norm.0), rotated: true, cached: true },
            Part { x: Some(v), out: v_cache, norm: self.value_norm.map(|norm| norm.0), rotated: false, cached: true },
        ])
    }

    /// The keys are the first part.
    fn pass<'b, 'c>(&self, parts: &'c mut [Part<'b>]) -> Pass<'b, 'c>
    where
        'a: 'b,
    {
        let k = parts[0].x.expect("keys are not written in place");
        let cache = parts[0].out.shape();
        let tokens = k.shape()[1];
        let limit = cache[0] * cache[1];
        let d = k.shape()[3];
        Pass { parts, tokens, d, rope: self.rope, position: self.position, slots: self.slots, limit }
    }
}

use super::{Part, Pass, dimensions};
use crate::error::require;
use crate::{Position, Result, RmsNorm, Rope, Stream, View, ViewMut};

const OP: &str = "cache_write";

/// Writes new tokens' keys and values into a cache, in one launch with the norm and RoPE that come before.
#[derive(Clone, Copy, Debug)]
pub struct CacheWrite<'a> {
    position: Position<'a>,
    rope: Option<Rope<'a>>,
    query_norm: Option<RmsNorm<'a>>,
    key_norm: Option<RmsNorm<'a>>,
}

impl<'a> CacheWrite<'a> {
    /// A plain write. `position` is the first token's, or a tensor of shape `[tokens]` of distinct positions.
    ///
    /// A token whose position on the device is past the cache is left out, and the next synchronization reports it.
    pub fn new(position: impl Into<Position<'a>>) -> Self {
        Self { position: position.into(), rope: None, query_norm: None, key_norm: None }
    }

    /// Turns keys and queries by their positions, after any norm.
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

    /// `k` and `v` are `[tokens, heads, d]` and their caches `[capacity, heads, d]`, in any float types and strides.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        (k, v): (impl Into<View<'b>>, impl Into<View<'b>>),
        (k_cache, v_cache): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        require!(self.query_norm.is_none(), Argument, OP, "a norm of the queries needs run_with_queries");
        self.write(stream, &mut self.cached(stream, [k.into(), v.into()], [k_cache.into(), v_cache.into()])?)
    }

    /// Like [`run`](Self::run), and also writes the normalised, turned queries to `q_out`.
    ///
    /// `q` and `q_out` are `[tokens, query heads, d]`. The three inputs may be parts of one tensor.
    pub fn run_with_queries<'b>(
        &self,
        stream: &Stream,
        (q, k, v): (impl Into<View<'b>>, impl Into<View<'b>>, impl Into<View<'b>>),
        (q_out, k_cache, v_cache): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        let (q, k, out) = (q.into(), k.into(), q_out.into());
        let [keys, values] = self.cached(stream, [k, v.into()], [k_cache.into(), v_cache.into()])?;
        let [tokens, _, d] = dimensions(OP, stream, "q", q)?;
        require!(
            [tokens, d] == [k.shape()[0], k.shape()[2]],
            Shape,
            OP,
            "q is {:?}, but k is {:?}",
            q.shape(),
            k.shape()
        );
        crate::ops::require_alike(OP, stream, ["q", "q_out"], &[Some(q), Some(out.view())])?;
        let queries = Part { x: Some(q), out, norm: self.query_norm.map(|norm| norm.0), rotated: true, cached: false };
        self.write(stream, &mut [keys, values, queries])
    }

    fn cached<'b>(&self, stream: &Stream, [k, v]: [View<'b>; 2], caches: [ViewMut<'b>; 2]) -> Result<[Part<'b>; 2]>
    where
        'a: 'b,
    {
        let [k_cache, v_cache] = caches;
        let (new, cache) = (dimensions(OP, stream, "k", k)?, dimensions(OP, stream, "k_cache", k_cache.view())?);
        require!(new[1..] == cache[1..], Shape, OP, "k_cache is {cache:?}, but k is {new:?}");
        crate::ops::require_alike(OP, stream, ["k", "v"], &[Some(k), Some(v)])?;
        crate::ops::require_alike(OP, stream, ["k_cache", "v_cache"], &[Some(k_cache.view()), Some(v_cache.view())])?;
        Ok([
            Part { x: Some(k), out: k_cache, norm: self.key_norm.map(|norm| norm.0), rotated: true, cached: true },
            Part { x: Some(v), out: v_cache, norm: None, rotated: false, cached: true },
        ])
    }

    /// The keys are the first part.
    fn write<'b>(&self, stream: &Stream, parts: &mut [Part<'b>]) -> Result<()>
    where
        'a: 'b,
    {
        let (k, cache) = (parts[0].x.expect("keys are not written in place"), parts[0].out.shape());
        let (tokens, limit, d) = (k.shape()[0], cache[0], cache[2]);
        Pass { parts, tokens, d, rope: self.rope, position: self.position, limit }.run(OP, stream)
    }
}

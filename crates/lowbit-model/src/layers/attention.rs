//! Causal attention over a KV cache.

use std::ops::Range;

use lowbit::{CacheWrite, DType, RmsNorm, Rope, Stream, Tensor, View, ViewMut};

use super::{Buffer, Hidden, Loader, Norm, Projection};
use crate::Result;
use crate::schema::ROPE_FACTORS;
use crate::spec::{AttentionSpec, QkvSpec, RopeSpec};

pub(super) struct Attention {
    spec: AttentionSpec,
    /// The queries, the keys and the values, side by side.
    pub qkv: Projection,
    qk_norm: Option<QkNorm>,
    /// What divides the frequency of each of RoPE's pairs.
    rope_factors: Option<Tensor>,
    pub output: Projection,
}

struct QkNorm {
    epsilon: f32,
    query_weight: Tensor,
    key_weight: Tensor,
}

/// One layer's part of the KV cache.
pub(crate) struct KvLayer {
    /// Each is `[kv heads, capacity, head size]`, so that a head's consecutive pages are read in order. In a block type
    /// the last dimension counts blocks.
    pub keys: Tensor,
    pub values: Tensor,
    /// The capacity, if the cache has no pages.
    pub page_len: usize,
}

/// Which sequences the tokens of a pass belong to. Every view is of u32.
pub(crate) struct Sequences<'a> {
    /// Each token's place in its sequence, and in the cache.
    pub positions: View<'a>,
    pub slots: View<'a>,
    /// Those with one token and those with more, which suit different kernels.
    pub groups: [Option<Group<'a>>; 2],
}

/// Sequences that attend in one call.
pub(crate) struct Group<'a> {
    /// Their tokens, among those of the pass.
    pub tokens: Range<usize>,
    /// Each one's length, with those tokens.
    pub key_lens: View<'a>,
    /// Their page table, if the cache has pages.
    pub pages: Option<View<'a>>,
    /// Where each one's tokens start, and the most that one has, unless all have as many.
    pub starts: Option<(View<'a>, usize)>,
}

pub(super) struct Buffers {
    qkv: Buffer,
    /// After their norm and RoPE.
    queries: Buffer,
    attended: Buffer,
}

impl Buffers {
    pub fn new(stream: &Stream, layers: &[&Attention], dtype: DType, max_tokens: usize) -> Result<Self> {
        let buffer = |width: fn(&AttentionSpec) -> usize| {
            Buffer::new(stream, dtype, max_tokens, layers.iter().map(|layer| width(&layer.spec)))
        };
        Ok(Self {
            qkv: buffer(AttentionSpec::qkv_width)?,
            queries: buffer(AttentionSpec::query_width)?,
            attended: buffer(AttentionSpec::query_width)?,
        })
    }
}

impl Attention {
    pub fn load(loader: &Loader, spec: AttentionSpec) -> Result<Self> {
        let qkv = match spec.qkv {
            QkvSpec::Fused { bias } => loader.projection(&[("attn_qkv", bias)])?,
            QkvSpec::Separate { query_bias, key_bias, value_bias } => {
                loader.projection(&[("attn_q", query_bias), ("attn_k", key_bias), ("attn_v", value_bias)])?
            }
        };
        let vector = |stem| loader.upload(&loader.values(loader.weight(stem)?)?);
        let qk_norm = match spec.qk_norm {
            Some(epsilon) => {
                Some(QkNorm { epsilon, query_weight: vector("attn_q_norm")?, key_weight: vector("attn_k_norm")? })
            }
            None => None,
        };
        let rope_factors = match spec.rope {
            Some(rope) => load_rope_factors(loader, rope, spec.head_size)?,
            None => None,
        };
        let output = loader.projection(&[("attn_output", spec.output_bias)])?;
        Ok(Self { spec, qkv, qk_norm, rope_factors, output })
    }

    pub fn run(
        &self,
        stream: &Stream,
        norm: &Norm,
        sequences: &Sequences,
        cache: &mut KvLayer,
        hidden: &mut Hidden,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let AttentionSpec { heads, kv_heads, head_size, .. } = self.spec;
        let tokens = hidden.tokens();
        norm.project(stream, hidden, &self.qkv, buffers.qkv.view_mut([tokens, self.spec.qkv_width()])?)?;

        let qkv = buffers.qkv.view([tokens, heads + 2 * kv_heads, head_size])?;
        let q = qkv.narrow(1, 0..heads)?;
        let k = qkv.narrow(1, heads..heads + kv_heads)?;
        let v = qkv.narrow(1, heads + kv_heads..heads + 2 * kv_heads)?;
        let by_head = [tokens, heads, head_size];
        let (keys, values) = (cache.keys.view_mut().transpose(0, 1)?, cache.values.view_mut().transpose(0, 1)?);
        let outputs = (buffers.queries.view_mut(by_head)?, keys, values);
        self.cache_write(sequences).run_with_queries(stream, (q, k, v), outputs)?;

        for group in sequences.groups.iter().flatten() {
            let queries = buffers.queries.view(by_head)?.narrow(0, group.tokens.clone())?;
            let attended = buffers.attended.view_mut(by_head)?.narrow(0, group.tokens.clone())?;
            self.attend(stream, group, queries, cache, attended)?;
        }
        self.output.run(stream, self.attended(buffers, tokens)?, hidden.update()?)
    }

    /// `queries` and `out` are `[the group's tokens, heads, head size]`.
    fn attend(&self, stream: &Stream, group: &Group, queries: View, cache: &KvLayer, out: ViewMut) -> Result<()> {
        let mut attention = lowbit::Attention::new().causal().key_len(group.key_lens);
        if let Some(scale) = self.spec.scale {
            attention = attention.scale(scale);
        }
        if let Some(table) = group.pages {
            attention = attention.pages(table);
        }
        let mut batch = group.key_lens.shape()[0];
        if let Some((starts, longest)) = group.starts {
            attention = attention.query_starts(starts, longest);
            batch = 1;
        }
        let by_sequence = [batch, group.tokens.len() / batch, self.spec.heads, self.spec.head_size];
        let stored = cache.keys.shape();
        let by_page = [stored[0], stored[1] / cache.page_len, cache.page_len, stored[2]];
        Ok(attention.run(
            stream,
            queries.reshape(by_sequence)?.transpose(1, 2)?,
            cache.keys.view().reshape(by_page)?.transpose(0, 1)?,
            cache.values.view().reshape(by_page)?.transpose(0, 1)?,
            out.reshape(by_sequence)?.transpose(1, 2)?,
        )?)
    }

    /// The input of the output projection.
    pub fn attended<'a>(&self, buffers: &'a Buffers, tokens: usize) -> Result<View<'a>> {
        buffers.attended.view([tokens, self.spec.query_width()])
    }

    fn cache_write<'a>(&'a self, sequences: &Sequences<'a>) -> CacheWrite<'a> {
        let mut write = CacheWrite::new(sequences.positions).slots(sequences.slots);
        if let Some(QkNorm { epsilon, query_weight, key_weight }) = &self.qk_norm {
            let norm = RmsNorm::new(*epsilon);
            write = write.query_norm(norm.weight(query_weight)).key_norm(norm.weight(key_weight));
        }
        if let Some(RopeSpec { base, pairing, .. }) = self.spec.rope {
            let rope = Rope::new(base).pairing(pairing);
            write = write.rope(self.rope_factors.as_ref().map_or(rope, |factors| rope.factors(factors)));
        }
        write
    }
}

fn load_rope_factors(loader: &Loader, rope: RopeSpec, head_size: usize) -> Result<Option<Tensor>> {
    let pair_factors = match rope.pair_factors {
        Some(_) => loader.values(loader.entry(ROPE_FACTORS)?)?,
        None if rope.linear_factor == 1.0 => return Ok(None),
        None => vec![1.0; head_size / 2],
    };
    loader.upload(&Vec::from_iter(pair_factors.iter().map(|factor| factor * rope.linear_factor))).map(Some)
}

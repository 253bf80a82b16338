//! Causal attention over a KV cache.

use lowbit::{CacheWrite, DType, Position, RmsNorm, Rope, Stream, Tensor, View};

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

/// One layer's part of the KV cache, and where in it the pass begins.
pub(crate) struct KvSlice<'a> {
    /// Each is `[kv heads, capacity, head size]`.
    pub keys: &'a mut Tensor,
    pub values: &'a mut Tensor,
    pub position: Position<'a>,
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
        KvSlice { keys, values, position }: KvSlice,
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
        let queries = buffers.queries.view_mut([tokens, heads, head_size])?;
        let outputs = (queries, keys.view_mut().transpose(0, 1)?, values.view_mut().transpose(0, 1)?);
        self.cache_write(position).run_with_queries(stream, (q, k, v), outputs)?;

        let mut attention = lowbit::Attention::new().causal().position(position);
        if let Some(scale) = self.spec.scale {
            attention = attention.scale(scale);
        }
        let by_token = [1, tokens, heads, head_size];
        let cache = [1, kv_heads, keys.shape()[1], keys.shape()[2]];
        attention.run(
            stream,
            buffers.queries.view(by_token)?.transpose(1, 2)?,
            keys.view().reshape(cache)?,
            values.view().reshape(cache)?,
            buffers.attended.view_mut(by_token)?.transpose(1, 2)?,
        )?;
        self.output.run(stream, self.attended(buffers, tokens)?, hidden.update()?)
    }

    /// The input of the output projection.
    pub fn attended<'a>(&self, buffers: &'a Buffers, tokens: usize) -> Result<View<'a>> {
        buffers.attended.view([tokens, self.spec.query_width()])
    }

    fn cache_write<'a>(&'a self, position: Position<'a>) -> CacheWrite<'a> {
        let mut write = CacheWrite::new(position);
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

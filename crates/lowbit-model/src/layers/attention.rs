//! Causal attention over a KV cache.

use std::ops::Range;

use lowbit::{CacheWrite, Gate, RmsNorm, Rope, Stream, Tensor, View, ViewMut};

use super::{Cache, Group, Hidden, KvLayer, Loader, MixerBuffers, Norm, Pass, Projection, Sequences, Span};
use crate::Result;
use crate::schema::{LONG_ROPE_FACTORS, ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::spec::{AttentionSpec, PairFactors, QkvSpec, RopeSpec};

pub(super) struct Attention {
    spec: AttentionSpec,
    /// The layer whose keys and values it reads.
    kv_layer: usize,
    /// The queries, the keys and the values, side by side.
    pub qkv: Projection,
    query_norm: Option<Tensor>,
    key_norm: Option<Tensor>,
    /// What divides the frequency of each of RoPE's pairs.
    rope_factors: Option<Tensor>,
    sinks: Option<Tensor>,
    pub output: Projection,
}

impl Attention {
    pub fn load(loader: &Loader, spec: AttentionSpec) -> Result<Self> {
        let mut kv_layer = loader.layer.expect("attention is in a layer");
        let qkv = match spec.qkv {
            QkvSpec::Fused { bias } => loader.projection(&[("attn_qkv", bias)])?,
            QkvSpec::Separate { query_bias, key_bias, value_bias } => {
                loader.projection(&[("attn_q", query_bias), ("attn_k", key_bias), ("attn_v", value_bias)])?
            }
            QkvSpec::KeysAreValues { bias } => loader.projection(&[("attn_q", bias), ("attn_k", bias)])?,
            QkvSpec::SharedKv { bias, layer } => {
                kv_layer = layer;
                loader.projection(&[("attn_q", bias)])?
            }
        };
        let vector_if = |exists: bool, stem| exists.then(|| loader.vector(loader.weight(stem)?)).transpose();
        Ok(Self {
            spec,
            kv_layer,
            qkv,
            query_norm: vector_if(spec.qk_norm.is_some(), "attn_q_norm")?,
            key_norm: vector_if(spec.qk_norm.is_some() && spec.has_kv(), "attn_k_norm")?,
            rope_factors: spec.rope.map_or(Ok(None), |rope| load_rope_factors(loader, rope))?,
            sinks: vector_if(spec.sinks, "attn_sinks")?,
            output: loader.projection(&[("attn_output", spec.output_bias)])?,
        })
    }

    /// The channels that it needs in each of the [`MixerBuffers`].
    pub fn widths(&self) -> [usize; 3] {
        [self.spec.qkv_width(), self.spec.query_width(), self.spec.query_width()]
    }

    pub fn run(
        &self,
        pass: &Pass,
        norm: &Norm,
        cache: &mut Cache,
        hidden: &mut Hidden,
        buffers: &mut MixerBuffers,
    ) -> Result<()> {
        let (stream, tokens) = (pass.stream, hidden.tokens());
        let MixerBuffers { projected, prepared, mixed } = buffers;
        let all = [tokens, self.spec.qkv_width()];
        norm.project(pass, hidden, &self.qkv, projected.view_mut(all)?)?;

        let (q, gates) = self.queries(projected.view(all)?)?;
        let by_head = [tokens, self.spec.heads, self.spec.head_size];
        let kv = cache.kv[self.kv_layer].as_mut().expect("the layer has keys and values");
        let write = self.cache_write(pass.sequences);
        if self.spec.has_kv() {
            let (k, v) = self.keys_and_values(projected.view(all)?)?;
            let (keys, values) = (kv.keys.view_mut().transpose(0, 1)?, kv.values.view_mut().transpose(0, 1)?);
            write.run_with_queries(stream, (q, k, v), (prepared.view_mut(by_head)?, keys, values))?;
        } else {
            write.run_queries(stream, q, prepared.view_mut(by_head)?)?;
        }

        for group in pass.sequences.groups.iter().flatten() {
            let queries = prepared.view(by_head)?.narrow(0, group.tokens.clone())?;
            self.attend(stream, group, queries, kv, mixed.view_mut(by_head)?.narrow(0, group.tokens.clone())?)?;
        }
        if let Some(gates) = gates {
            Gate::Sigmoid.run_in_place(stream, gates, mixed.view_mut(by_head)?)?;
        }
        self.output.run(pass, mixed.view([tokens, self.spec.query_width()])?, hidden.update()?)
    }

    /// The queries among the projections, and their gates. Each is `[tokens, heads, head size]`.
    fn queries<'a>(&self, projected: View<'a>) -> Result<(View<'a>, Option<View<'a>>)> {
        let AttentionSpec { heads, head_size, gated, .. } = self.spec;
        let queries = projected.narrow(1, 0..self.spec.gated_query_width())?;
        let both = queries.reshape([projected.shape()[0], heads, 1 + usize::from(gated), head_size])?;
        Ok((both.select(2, 0)?, gated.then(|| both.select(2, 1)).transpose()?))
    }

    fn keys_and_values<'a>(&self, projected: View<'a>) -> Result<(View<'a>, View<'a>)> {
        let by_head = [projected.shape()[0], self.spec.kv_heads, self.spec.head_size];
        let heads = |channels: Range<usize>| projected.narrow(1, channels)?.reshape(by_head);
        let (first, end, width) = (self.spec.gated_query_width(), self.spec.qkv_width(), self.spec.kv_width());
        Ok((heads(first..first + width)?, heads(end - width..end)?))
    }

    /// `queries` and `out` are `[the group's tokens, heads, head size]`.
    fn attend(&self, stream: &Stream, group: &Group, queries: View, kv: &KvLayer, out: ViewMut) -> Result<()> {
        let mut attention = lowbit::Attention::new().causal().key_len(group.key_lens);
        if let Some(scale) = self.spec.scale {
            attention = attention.scale(scale);
        }
        if let Some(window) = self.spec.window {
            attention = attention.window(window);
        }
        if let Some(sinks) = &self.sinks {
            attention = attention.sinks(sinks);
        }
        if let Some(table) = group.pages[Span::of(&self.spec) as usize] {
            attention = attention.pages(table);
        }
        let mut batch = group.key_lens.shape()[0];
        if let Some((starts, longest)) = group.starts {
            attention = attention.query_starts(starts, longest);
            batch = 1;
        }
        let by_sequence = [batch, group.tokens.len() / batch, self.spec.heads, self.spec.head_size];
        let stored = kv.keys.shape();
        let by_page = [stored[0], stored[1] / kv.page_len, kv.page_len, stored[2]];
        Ok(attention.run(
            stream,
            queries.reshape(by_sequence)?.transpose(1, 2)?,
            kv.keys.view().reshape(by_page)?.transpose(0, 1)?,
            kv.values.view().reshape(by_page)?.transpose(0, 1)?,
            out.reshape(by_sequence)?.transpose(1, 2)?,
        )?)
    }

    fn cache_write<'a>(&'a self, sequences: &Sequences<'a>) -> CacheWrite<'a> {
        let mut write = CacheWrite::new(sequences.positions).slots(sequences.kv_slots[Span::of(&self.spec) as usize]);
        let norm = |weight: &'a Option<Tensor>| Some(RmsNorm::new(self.spec.qk_norm?).weight(weight.as_ref()?));
        if let Some(norm) = norm(&self.query_norm) {
            write = write.query_norm(norm);
        }
        if let Some(norm) = norm(&self.key_norm) {
            write = write.key_norm(norm);
        }
        if let Some(epsilon) = self.spec.value_norm {
            write = write.value_norm(RmsNorm::new(epsilon));
        }
        if let Some(RopeSpec { base, pairing, channels, magnitude, .. }) = self.spec.rope {
            let rope = Rope::new(base).pairing(pairing).rotary_dim(channels).magnitude(magnitude);
            write = write.rope(self.rope_factors.as_ref().map_or(rope, |factors| rope.factors(factors)));
        }
        write
    }
}

fn load_rope_factors(loader: &Loader, rope: RopeSpec) -> Result<Option<Tensor>> {
    let stored = |name| loader.values(loader.entry(name)?);
    let pair_factors = match rope.pair_factors {
        Some(PairFactors::Fixed) => stored(ROPE_FACTORS)?,
        Some(PairFactors::ByContext { original_context }) => {
            stored(if loader.context > original_context { LONG_ROPE_FACTORS } else { SHORT_ROPE_FACTORS })?
        }
        None if rope.factor == 1.0 => return Ok(None),
        None => vec![1.0; rope.channels / 2],
    };
    let scaled = pair_factors.iter().enumerate().map(|(pair, factor)| factor * rope.scaling(pair));
    loader.upload(&Vec::from_iter(scaled)).map(Some)
}

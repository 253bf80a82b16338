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
        let new = self.spec.has_kv().then(|| self.keys_and_values(projected.view(all)?)).transpose()?;
        let KvLayer { keys, values, page_len, .. } = kv;
        let mut keys = by_page(keys, *page_len)?;
        let mut values = by_page(values, *page_len)?;
        let mut prepared = prepared.view_mut(by_head)?;
        if let (Some((k, v)), [Some(decodes), None]) = (new, &pass.sequences.groups) {
            let written = (prepared, keys, values);
            self.attention(decodes).run_after(stream, &write, (q, k, v), written, mixed.view_mut(by_head)?)?;
        } else {
            match new {
                Some((k, v)) => write.run_with_queries(stream, (q, k, v), (&mut prepared, &mut keys, &mut values))?,
                None => write.run_queries(stream, q, &mut prepared)?,
            }
            for group in pass.sequences.groups.iter().flatten() {
                let queries = prepared.view().narrow(0, group.tokens.clone())?;
                let out = mixed.view_mut(by_head)?.narrow(0, group.tokens.clone())?;
                self.attend(stream, group, [queries, keys.view(), values.view()], out)?;
            }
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

    fn attention<'a>(&'a self, group: &Group<'a>) -> lowbit::Attention<'a> {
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
        if let Some((starts, longest)) = group.starts {
            attention = attention.query_starts(starts, longest);
        }
        attention
    }

    /// `queries` and `out` are `[the group's tokens, heads, head size]`.
    fn attend(&self, stream: &Stream, group: &Group, [queries, keys, values]: [View; 3], out: ViewMut) -> Result<()> {
        let batch = if group.starts.is_some() { 1 } else { group.key_lens.shape()[0] };
        let by_sequence = [batch, group.tokens.len() / batch, self.spec.heads, self.spec.head_size];
        let queries = queries.reshape(by_sequence)?.transpose(1, 2)?;
        Ok(self.attention(group).run(stream, queries, keys, values, out.reshape(by_sequence)?.transpose(1, 2)?)?)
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

/// A cache of `[KV heads, slots, channels]` as the ops take it.
fn by_page(cache: &mut Tensor, page_len: usize) -> Result<ViewMut<'_>> {
    let shape = [cache.shape()[0], cache.shape()[1] / page_len, page_len, cache.shape()[2]];
    Ok(cache.view_mut().reshape(shape)?.transpose(0, 1)?)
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

//! What the layers keep of the tokens that they have seen, and how a pass finds its sequences in that.

use std::ops::Range;

use lowbit::{Slots, Tensor, View, ViewMut};

use crate::Result;
use crate::spec::{AttentionSpec, MixerSpec, ModelSpec};

/// The parts of a slot's state begin at multiples of this many floats, which lets kernels move them in whole vectors.
const STATE_ALIGNMENT: usize = 64;

/// How far back a layer attends. The layers of one span have their pages in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Span {
    Full,
    Window,
}

impl Span {
    pub const ALL: [Self; 2] = [Self::Full, Self::Window];

    pub fn of(attention: &AttentionSpec) -> Self {
        if attention.window.is_some() { Self::Window } else { Self::Full }
    }
}

/// One value for each [`Span`], which indexes it as a `usize`.
pub(crate) type BySpan<T> = [T; 2];

pub(crate) struct Cache {
    /// For each layer, unless it has no keys and values of its own.
    pub kv: Vec<Option<KvLayer>>,
    /// `[slots, floats]`: the states of all recurrent layers, with a slot for each sequence.
    pub states: Tensor,
}

/// One layer's part of the KV cache.
pub(crate) struct KvLayer {
    /// Each is `[kv heads, capacity, head size]`, so that a head's consecutive pages are read in order. In a block type
    /// the last dimension counts blocks.
    pub keys: Tensor,
    pub values: Tensor,
    /// The capacity, if the layer has no pages.
    pub page_len: usize,
}

/// Where in a slot one layer keeps a state of some shape.
#[derive(Clone, Copy)]
pub(super) struct StatePlace<const RANK: usize> {
    start: usize,
    /// With room for the number of slots in front.
    shape: [usize; RANK],
}

impl<const RANK: usize> StatePlace<RANK> {
    /// Takes the next floats of a slot, of which `used` are taken.
    pub fn take(used: &mut usize, shape: [usize; RANK]) -> Self {
        let start = *used;
        *used += shape[1..].iter().product::<usize>().next_multiple_of(STATE_ALIGNMENT);
        Self { start, shape }
    }

    pub fn view_mut<'a>(&self, cache: &'a mut Cache) -> Result<ViewMut<'a>> {
        let mut shape = self.shape;
        shape[0] = cache.states.shape()[0];
        let floats = self.start..self.start + shape[1..].iter().product::<usize>();
        Ok(cache.states.view_mut().narrow(1, floats)?.reshape(shape)?)
    }
}

/// Which sequences the tokens of a pass belong to. Every view is of u32.
pub(crate) struct Sequences<'a> {
    /// Each token's place in its sequence.
    pub positions: View<'a>,
    /// And in the KV cache.
    pub kv_slots: BySpan<View<'a>>,
    /// Those with one token and those with more, which suit different kernels.
    pub groups: [Option<Group<'a>>; 2],
}

/// Sequences that a mixer takes in one call.
pub(crate) struct Group<'a> {
    /// Their tokens, among those of the pass.
    pub tokens: Range<usize>,
    /// Each one's length, with those tokens.
    pub key_lens: View<'a>,
    /// Their page tables, where the cache has pages.
    pub pages: BySpan<Option<View<'a>>>,
    /// Each one's row of [`Cache::states`].
    pub state_slots: View<'a>,
    /// Where each one's tokens start, and the most that one has, unless all have as many.
    pub starts: Option<(View<'a>, usize)>,
}

impl<'a> Group<'a> {
    pub(super) fn slots(&self) -> Slots<'a> {
        let slots = Slots::new(self.state_slots);
        self.starts.map_or(slots, |(starts, longest)| slots.starts(starts, longest))
    }
}

impl ModelSpec {
    /// The attention of a layer that has keys and values of its own in this span.
    pub fn cached_attention(&self, layer: usize, span: Span) -> Option<&AttentionSpec> {
        let MixerSpec::Attention(attention) = &self.layers[layer].mixer else { return None };
        (attention.has_kv() && Span::of(attention) == span).then_some(attention)
    }
}

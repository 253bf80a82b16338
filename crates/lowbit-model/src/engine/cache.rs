//! The memory for keys and values, and for the states of recurrent layers.

use lowbit::{DType, Stream, Tensor};

use crate::layers::{BySpan, Cache, KvLayer, Span};
use crate::spec::AttentionSpec;
use crate::{Model, Result};

pub(super) struct CacheMemory {
    pub cache: Cache,
    /// The tokens that the layers of each span have room for.
    pub capacity: BySpan<usize>,
    /// The tokens in a page. Without pages, a span holds one sequence, in order.
    pub page_len: BySpan<Option<usize>>,
    /// `[snapshots, floats]`: copies of states, to which a sequence can go back.
    snapshots: Tensor,
}

/// The bytes that a model needs in a cache.
pub(super) struct Footprint {
    pub token: BySpan<u64>,
    /// For the recurrent states of one sequence.
    pub state: u64,
}

impl Footprint {
    pub fn of(model: &Model) -> Self {
        let token = Span::ALL.map(|span| {
            let layers = (0..model.config().layers).filter_map(|layer| model.spec.cached_attention(layer, span));
            let elements: usize = layers.map(|attention| shape(model, attention, 1).iter().product::<usize>()).sum();
            (2 * elements * model.kv_type.size()) as u64
        });
        Self { token, state: (model.state_floats * size_of::<f32>()) as u64 }
    }
}

impl CacheMemory {
    /// With no room yet. A model with no window gets no pages for one.
    pub fn new(stream: &Stream, model: &Model, [full, window]: BySpan<Option<usize>>) -> Result<Self> {
        let kv = (0..model.config().layers).map(|_| None).collect();
        Ok(Self {
            cache: Cache { kv, states: states(stream, model, 0)? },
            capacity: [0; 2],
            page_len: [full, window.filter(|_| model.spec.window().is_some())],
            snapshots: states(stream, model, 0)?,
        })
    }

    /// Makes room for `capacity` tokens in the layers of a span, and keeps the first `used`.
    ///
    /// It goes a layer at a time, so the old and the new cache are never both whole in memory.
    pub fn grow(&mut self, stream: &Stream, model: &Model, span: Span, used: usize, capacity: usize) -> Result<()> {
        for (index, layer) in self.cache.kv.iter_mut().enumerate() {
            let Some(attention) = model.spec.cached_attention(index, span) else { continue };
            let zeros = || Tensor::zeros(stream, model.kv_type, shape(model, attention, capacity));
            let page_len = self.page_len[span as usize].unwrap_or(capacity);
            let mut larger = KvLayer { keys: zeros()?, values: zeros()?, page_len };
            if let Some(layer) = layer {
                for (old, new) in [(&layer.keys, &mut larger.keys), (&layer.values, &mut larger.values)] {
                    lowbit::copy(stream, old.view().narrow(1, 0..used)?, new.view_mut().narrow(1, 0..used)?)?;
                }
            }
            *layer = Some(larger);
        }
        self.capacity[span as usize] = capacity;
        Ok(())
    }

    /// Makes room for the states of so many sequences, and for so many snapshots. All are zeros.
    pub fn allocate_states(&mut self, stream: &Stream, model: &Model, slots: usize, snapshots: usize) -> Result<()> {
        self.cache.states = states(stream, model, slots)?;
        self.snapshots = states(stream, model, snapshots)?;
        Ok(())
    }

    /// Gives a slot a snapshot's state, or else that of an empty sequence.
    pub fn restore(&mut self, stream: &Stream, slot: usize, snapshot: Option<usize>) -> Result<()> {
        let state = self.cache.states.view_mut().select(0, slot)?;
        Ok(match snapshot {
            _ if state.shape() == [0] => Ok(()),
            Some(snapshot) => lowbit::copy(stream, self.snapshots.view().select(0, snapshot)?, state),
            None => lowbit::fill(stream, 0_f32, state),
        }?)
    }

    pub fn save(&mut self, stream: &Stream, slot: usize, snapshot: usize) -> Result<()> {
        let state = self.cache.states.view().select(0, slot)?;
        Ok(lowbit::copy(stream, state, self.snapshots.view_mut().select(0, snapshot)?)?)
    }
}

fn shape(model: &Model, attention: &AttentionSpec, capacity: usize) -> [usize; 3] {
    [attention.kv_heads, capacity, attention.head_size / model.kv_type.block_len()]
}

fn states(stream: &Stream, model: &Model, count: usize) -> Result<Tensor> {
    Ok(Tensor::zeros(stream, DType::F32, [count, model.state_floats])?)
}

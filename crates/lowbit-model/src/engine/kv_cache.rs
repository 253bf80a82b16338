//! The keys and values of the tokens so far.

use lowbit::{DType, Stream, Tensor};

use crate::spec::{LayerSpec, MixerSpec};
use crate::{Model, Result};

/// The cache grows by whole multiples of this many tokens.
const GRAIN: usize = 256;

/// For each layer, keys and values of shape `[kv heads, capacity, head size]`, so that a head is read in order. In a
/// block type the last dimension counts blocks.
pub(super) struct KvCache {
    pub layers: Vec<[Tensor; 2]>,
    /// The tokens that every layer has room for.
    pub capacity: usize,
}

impl KvCache {
    pub fn new(stream: &Stream, model: &Model) -> Result<Self> {
        let layers = model.spec.layers.iter().map(|layer| allocate(stream, layer, model.kv_type, 0));
        Ok(Self { layers: layers.collect::<Result<_>>()?, capacity: 0 })
    }

    /// Makes room for `needed` tokens and keeps the first `used`.
    ///
    /// It goes a layer at a time, so the old and the new cache are never both whole in memory.
    pub fn grow(&mut self, stream: &Stream, model: &Model, used: usize, needed: usize) -> Result<()> {
        let capacity = needed.max(self.capacity * 3 / 2).next_multiple_of(GRAIN).min(model.config().context);
        for (layer, spec) in self.layers.iter_mut().zip(&model.spec.layers) {
            let mut larger = allocate(stream, spec, model.kv_type, capacity)?;
            for (old, new) in layer.iter().zip(&mut larger) {
                lowbit::copy(stream, old.view().narrow(1, 0..used)?, new.view_mut().narrow(1, 0..used)?)?;
            }
            *layer = larger;
        }
        self.capacity = capacity;
        Ok(())
    }
}

fn allocate(stream: &Stream, layer: &LayerSpec, kv_type: DType, capacity: usize) -> Result<[Tensor; 2]> {
    let MixerSpec::Attention(attention) = layer.mixer;
    let zeros =
        || Tensor::zeros(stream, kv_type, [attention.kv_heads, capacity, attention.head_size / kv_type.block_len()]);
    Ok([zeros()?, zeros()?])
}

//! The memory for keys and values.

use lowbit::{Stream, Tensor};

use crate::layers::KvLayer;
use crate::spec::{LayerSpec, MixerSpec};
use crate::{Model, Result};

pub(super) struct KvCache {
    pub layers: Vec<KvLayer>,
    /// The tokens that every layer has room for.
    pub capacity: usize,
    /// The tokens in a page. Without pages, the cache holds one sequence, in order.
    pub page_len: Option<usize>,
}

impl KvCache {
    pub fn new(stream: &Stream, model: &Model, capacity: usize, page_len: Option<usize>) -> Result<Self> {
        let layers = model.spec.layers.iter().map(|layer| allocate(stream, model, layer, capacity, page_len));
        Ok(Self { layers: layers.collect::<Result<_>>()?, capacity, page_len })
    }

    pub fn bytes_per_token(model: &Model) -> usize {
        let elements = model.spec.layers.iter().map(|layer| shape(model, layer, 1).iter().product::<usize>());
        2 * elements.sum::<usize>() * model.kv_type.size()
    }

    /// Makes room for `capacity` tokens, and keeps the first `used`.
    ///
    /// It goes a layer at a time, so the old and the new cache are never both whole in memory.
    pub fn grow(&mut self, stream: &Stream, model: &Model, used: usize, capacity: usize) -> Result<()> {
        for (layer, spec) in self.layers.iter_mut().zip(&model.spec.layers) {
            let mut larger = allocate(stream, model, spec, capacity, self.page_len)?;
            for (old, new) in [(&layer.keys, &mut larger.keys), (&layer.values, &mut larger.values)] {
                lowbit::copy(stream, old.view().narrow(1, 0..used)?, new.view_mut().narrow(1, 0..used)?)?;
            }
            *layer = larger;
        }
        self.capacity = capacity;
        Ok(())
    }
}

fn shape(model: &Model, layer: &LayerSpec, capacity: usize) -> [usize; 3] {
    let MixerSpec::Attention(attention) = layer.mixer;
    [attention.kv_heads, capacity, attention.head_size / model.kv_type.block_len()]
}

fn allocate(
    stream: &Stream,
    model: &Model,
    layer: &LayerSpec,
    capacity: usize,
    page_len: Option<usize>,
) -> Result<KvLayer> {
    let zeros = || Tensor::zeros(stream, model.kv_type, shape(model, layer, capacity));
    Ok(KvLayer { keys: zeros()?, values: zeros()?, page_len: page_len.unwrap_or(capacity) })
}

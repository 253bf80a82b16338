//! The keys and values of the tokens so far.

use lowbit::{DType, Stream, Tensor};

use super::Model;
use crate::{Config, Error, Result};

/// The cache grows by whole multiples of this many tokens.
const GRAIN: usize = 256;

/// For each layer, keys and values of shape `[kv heads, capacity, head size]`, so that a head is read in order. In a
/// block type the last dimension counts blocks.
pub(super) struct Cache {
    pub layers: Vec<[Tensor; 2]>,
    /// The tokens that every layer has room for.
    pub capacity: usize,
}

impl Cache {
    /// Refuses a type that cannot hold this model's heads.
    pub fn require_type(dtype: DType, &Config { head_size, .. }: &Config) -> Result<()> {
        use DType::{Bf16, F16, F32, Fp8, Q4_0, Q8_0};
        let block = dtype.block_len();
        Err(Error::Argument(match dtype {
            _ if !matches!(dtype, F32 | F16 | Bf16 | Fp8 | Q8_0 | Q4_0) => {
                format!("a KV cache is f32, f16, bf16, fp8, q8_0 or q4_0, not {dtype}")
            }
            _ if head_size.is_multiple_of(block) => return Ok(()),
            _ => format!("a {dtype} KV cache has blocks of {block}, which do not divide heads of {head_size}"),
        }))
    }

    pub fn new(stream: &Stream, model: &Model) -> Result<Self> {
        let layers = model.layers.iter().map(|_| allocate(stream, model, 0)).collect::<Result<_>>()?;
        Ok(Self { layers, capacity: 0 })
    }

    /// Makes room for `needed` tokens and keeps the first `used`.
    ///
    /// It goes a layer at a time, so the old and the new cache are never both whole in memory.
    pub fn grow(&mut self, stream: &Stream, model: &Model, used: usize, needed: usize) -> Result<()> {
        let capacity = needed.max(self.capacity * 3 / 2).next_multiple_of(GRAIN).min(model.config.context);
        for layer in &mut self.layers {
            let mut larger = allocate(stream, model, capacity)?;
            for (old, new) in layer.iter().zip(&mut larger) {
                lowbit::copy(stream, old.view().narrow(1, 0..used)?, new.view_mut().narrow(1, 0..used)?)?;
            }
            *layer = larger;
        }
        self.capacity = capacity;
        Ok(())
    }
}

fn allocate(stream: &Stream, model: &Model, capacity: usize) -> Result<[Tensor; 2]> {
    let shape = [model.config.kv_heads, capacity, model.config.head_size / model.kv_type.block_len()];
    let zeros = || Tensor::zeros(stream, model.kv_type, shape);
    Ok([zeros()?, zeros()?])
}

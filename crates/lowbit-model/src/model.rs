//! A transformer's weights on a device, and its forward pass.

mod cache;
mod ffn;
mod importance;
mod layer;
mod load;
mod session;

pub use load::LoadOptions;
use lowbit::{DType, Embedding, Pairing, Position, Rope, Stream, Tensor, ViewMut, Weight};
pub use session::Session;

use self::cache::Cache;
use self::layer::{Buffers, Layer, Norm, Projection, Workspace};
use crate::{Config, Result};

/// A model's weights, packed for one device. Any number of [`Session`]s can share it.
pub struct Model {
    config: Config,
    dtype: DType,
    kv_type: DType,
    /// The embedding, unless it is `output`'s weight.
    embedding: Option<Weight>,
    positions: Option<Weight>,
    rope_divisors: Option<Tensor>,
    layers: Vec<Layer>,
    norm: Norm,
    output: Projection,
}

/// The two halves of a layer.
#[derive(Clone, Copy)]
enum Block {
    Attention,
    FeedForward,
}

impl Model {
    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The matrices of its layers as they are multiplied, experts apart. Those that share an input may be one.
    #[doc(hidden)]
    pub fn layer_weights(&self) -> impl Iterator<Item = &Weight> {
        self.projections().flat_map(|projection| &projection.products).map(|product| &product.weight)
    }

    fn projections(&self) -> impl Iterator<Item = &Projection> {
        self.layers
            .iter()
            .flat_map(|layer| [vec![&layer.qkv, &layer.attention_output], layer.ffn.projections()].concat())
    }

    /// Runs the workspace's tokens through the layers, and adds their keys and values to the cache. `observe` is
    /// called after each block of each layer, while the buffers still hold the inputs of its products.
    ///
    /// The residual sum is kept divided by the multiplier of the blocks' updates, which then need no scaling. Only
    /// norms read it, and their epsilon makes up for the difference.
    fn forward(
        &self,
        stream: &Stream,
        position: Option<usize>,
        work: &mut Workspace,
        cache: &mut Cache,
        mut observe: impl FnMut(usize, Block, &Buffers) -> Result<()>,
    ) -> Result<()> {
        let Workspace { inputs, buffers } = work;
        let (tokens, positions) = (inputs.view().select(0, 0)?, inputs.view().select(0, 1)?);
        let position = position.map_or(Position::from(positions.narrow(0, 0..1)?), Position::from);

        let embedding = self.embedding.as_ref().unwrap_or_else(|| self.output.first_weight());
        if let Some(factors) = &buffers.embedding_factors {
            // A weighted sum of one term is a scaling.
            Embedding::new(embedding).run(stream, tokens, &mut buffers.sums.update)?;
            let terms = buffers.sums.update.view().reshape([tokens.shape()[0], 1, self.config.width])?;
            lowbit::combine(stream, terms, factors, &mut buffers.sums.residual)?;
        } else {
            Embedding::new(embedding).run(stream, tokens, &mut buffers.sums.residual)?;
        }
        if let Some(table) = &self.positions {
            Embedding::new(table).run(stream, positions, &mut buffers.sums.update)?;
            lowbit::add_in_place(stream, &buffers.sums.update, &mut buffers.sums.residual)?;
        }

        for (index, layer) in self.layers.iter().enumerate() {
            layer.project(stream, index > 0, buffers)?;
            layer.attend(stream, &self.config, self.rope(), position, &mut cache.layers[index], buffers)?;
            observe(index, Block::Attention, buffers)?;
            layer.ffn.run(stream, &layer.ffn_norm, buffers)?;
            observe(index, Block::FeedForward, buffers)?;
        }
        self.norm.run(stream, !self.layers.is_empty(), &mut buffers.sums)
    }

    /// After [`forward`](Self::forward), the logits of as many of the last tokens as `logits` has rows.
    fn predict(&self, stream: &Stream, work: &Workspace, logits: ViewMut) -> Result<()> {
        let (normed, rows) = (work.buffers.sums.normed.view(), work.rows());
        self.output.run(stream, normed.narrow(0, rows - logits.shape()[0]..rows)?, logits)
    }

    fn rope(&self) -> Option<Rope<'_>> {
        let pairing =
            if self.config.architecture.interleaves_pairs() { Pairing::Interleaved } else { Pairing::HalfSplit };
        let rope = Rope::new(self.config.rope_base?).pairing(pairing);
        Some(self.rope_divisors.as_ref().map_or(rope, |divisors| rope.factors(divisors)))
    }
}

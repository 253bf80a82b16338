//! Gemma 4's embeddings for each layer: a token has a short one for every layer, which that layer gates and adds.

use std::f32::consts::FRAC_1_SQRT_2;

use lowbit::{DType, Embedding, Gate, Stream, View, Weight};

use super::norm::scale;
use super::{Buffer, Hidden, Loader, Norm, Pass, Projection};
use crate::Result;
use crate::spec::NormSpec;

/// Makes them, as the mean of one that is looked up and one that is projected from the token's main embedding.
pub(crate) struct LayerEmbeddings {
    table: Weight,
    projection: Projection,
    norm: Norm,
    layers: usize,
    width: usize,
}

/// The block of a layer that takes its own.
pub(super) struct LayerEmbeddingBlock {
    layer: usize,
    pub gate: Projection,
    pub output: Projection,
    post_norm: Norm,
}

pub(crate) struct Buffers {
    /// The layers, and the width of each one's embedding.
    shape: [usize; 2],
    embeddings: Buffer,
    looked_up: Buffer,
    gates: Buffer,
    gated: Buffer,
}

impl Buffers {
    /// They are empty for a width of zero.
    pub(super) fn new(stream: &Stream, layers: usize, width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        Ok(Self {
            shape: [layers, width],
            embeddings: Buffer::new(stream, DType::F32, max_tokens, [layers * width])?,
            looked_up: Buffer::new(stream, DType::F32, max_tokens, [layers * width])?,
            gates: Buffer::new(stream, DType::F32, max_tokens, [width])?,
            gated: Buffer::new(stream, dtype, max_tokens, [width])?,
        })
    }
}

impl LayerEmbeddings {
    pub fn load(loader: &Loader, width: usize) -> Result<Self> {
        let spec = loader.spec();
        // The projection should be divided by the root of the model's width, which only the norm's epsilon would notice.
        let epsilon = spec.output_norm.epsilon() * spec.config.width as f32;
        let weight = loader.scaled_vector(loader.weight("per_layer_proj_norm")?, FRAC_1_SQRT_2)?;
        Ok(Self {
            table: loader.table("per_layer_token_embd")?,
            projection: loader.projection(&[("per_layer_model_proj", false)])?,
            norm: Norm::Rms { epsilon, weight },
            layers: spec.layers.len(),
            width,
        })
    }

    /// The residual stream holds the main embeddings of `tokens`.
    pub fn run(&self, pass: &Pass, tokens: View, hidden: &mut Hidden, buffers: &mut Buffers) -> Result<()> {
        let stream = pass.stream;
        let all = [hidden.tokens(), self.layers * self.width];
        self.projection.run(pass, hidden.as_activations(stream)?, buffers.embeddings.view_mut(all)?)?;
        self.norm.run_in_place(stream, buffers.embeddings.view_mut([all[0] * self.layers, self.width])?)?;

        Embedding::new(&self.table).run(stream, tokens, buffers.looked_up.view_mut(all)?)?;
        scale(stream, (self.width as f32).sqrt() * FRAC_1_SQRT_2, buffers.looked_up.view_mut(all)?)?;
        Ok(lowbit::add_in_place(stream, buffers.looked_up.view(all)?, buffers.embeddings.view_mut(all)?)?)
    }
}

impl LayerEmbeddingBlock {
    pub fn load(loader: &Loader, norm: NormSpec) -> Result<Self> {
        Ok(Self {
            layer: loader.layer.expect("the block is in a layer"),
            gate: loader.projection(&[("inp_gate", false)])?,
            output: loader.projection(&[("proj", false)])?,
            post_norm: Norm::load(loader, "post_norm", norm, 1.0)?,
        })
    }

    /// From the residual stream, with no norm, to the next update.
    pub fn run(&self, pass: &Pass, hidden: &mut Hidden, buffers: &mut Buffers) -> Result<()> {
        let (tokens, [layers, width]) = (hidden.tokens(), buffers.shape);
        let one = [tokens, width];
        self.gate.run(pass, hidden.as_activations(pass.stream)?, buffers.gates.view_mut(one)?)?;
        let embeddings = buffers.embeddings.view([tokens, layers, width])?.select(1, self.layer)?;
        Gate::GeGlu.run(pass.stream, buffers.gates.view(one)?, embeddings, buffers.gated.view_mut(one)?)?;
        self.output.run(pass, buffers.gated.view(one)?, hidden.update()?)?;
        self.post_norm.run_in_place(pass.stream, hidden.update()?)
    }
}

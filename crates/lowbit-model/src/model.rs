//! A model's weights on a device, and its forward pass.

use lowbit::{Activations, DType, DeviceKind, Embedding, Stream, View, ViewMut, Weight};

use crate::layers::{Block, Buffer, Buffers, KvLayer, Layer, Loader, Norm, Projection, Sequences};
use crate::memory::{free_memory, mebibytes};
use crate::spec::{MixerSpec, ModelSpec};
use crate::{Checkpoint, Config, Error, Progress, Recipe, Result, Unit};

/// How a model is loaded. By default its weights keep their formats.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    recipe: Option<Recipe>,
    dtype: Option<DType>,
    kv_type: Option<DType>,
    activations: Activations,
}

impl LoadOptions {
    /// Encodes the weights as they are loaded.
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe: Some(recipe), ..self }
    }

    /// Sets the type of the activations. It is otherwise f32 on the CPU and f16 on a GPU, but bf16 on `gfx90a`, which
    /// flushes f16's subnormals to zero.
    ///
    /// The residual stream and the logits are always f32.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets the type of the KV cache, which is otherwise that of the activations.
    pub fn kv_type(self, kv_type: DType) -> Self {
        Self { kv_type: Some(kv_type), ..self }
    }

    /// Sets what the GEMMs with weights in a block format round their input to.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }
}

/// A model's weights, packed for one device. Any number of [`Engine`](crate::Engine)s and
/// [`Session`](crate::Session)s can share it.
pub struct Model {
    pub(crate) spec: ModelSpec,
    dtype: DType,
    pub(crate) kv_type: DType,
    /// The embedding, unless it is `output`'s weight.
    embedding: Option<Weight>,
    positions: Option<Weight>,
    pub(crate) layers: Vec<Layer>,
    output_norm: Norm,
    output: Projection,
}

/// The tokens of one forward pass.
pub(crate) struct Inputs<'a> {
    /// `[tokens]` of u32.
    pub tokens: View<'a>,
    pub sequences: Sequences<'a>,
}

/// The memory for passes of up to some number of tokens.
pub(crate) struct Workspace {
    pub buffers: Buffers,
    /// For each token, what takes its embedding to the scale of the residual stream, unless that is one.
    embedding_factors: Option<Buffer>,
}

impl Model {
    /// Packs a checkpoint's weights for the stream's device. The checkpoint is not needed afterwards.
    pub fn load(
        stream: &Stream,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let LoadOptions { recipe, dtype, kv_type, activations } = options;
        let spec = checkpoint.spec().clone();
        let dtype = dtype.unwrap_or_else(|| default_dtype(stream));
        if ![DType::F32, DType::F16, DType::Bf16].contains(&dtype) {
            return Err(Error::Argument(format!("activations are f32, f16 or bf16, not {dtype}")));
        }
        let kv_type = kv_type.unwrap_or(dtype);
        require_kv_type(kv_type, &spec)?;

        let loader = Loader { stream, checkpoint, recipe, activations, progress, layer: None };
        let bytes = loader.total_bytes();
        if let Some(free) = free_memory(stream.device())?.filter(|&free| free < bytes) {
            let what = "the model's weights".into();
            return Err(Error::OutOfMemory { what, needed_mib: mebibytes(bytes), free_mib: mebibytes(free) });
        }
        progress.begin("loading", bytes, Unit::Bytes);
        // The largest go first, while there is the most room for what packing them takes.
        let output = loader.output(spec.tied, spec.output_bias)?;
        let embedding = if spec.tied { None } else { Some(loader.table("token_embd")?) };
        let positions = if spec.learned_positions { Some(loader.table("position_embd")?) } else { None };
        let mut layers = Vec::new();
        for (index, layer) in spec.layers.iter().enumerate() {
            layers.push(Layer::load(&Loader { layer: Some(index), ..loader }, layer)?);
        }
        let output_norm = Norm::load(&loader, "output_norm", spec.output_norm, spec.logit_divisor)?;
        progress.end();
        Ok(Self { spec, dtype, kv_type, embedding, positions, layers, output_norm, output })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.spec.config
    }

    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The matrices of its layers as they are multiplied, experts apart. Those that share an input may be one.
    #[doc(hidden)]
    pub fn layer_weights(&self) -> impl Iterator<Item = &Weight> {
        self.layers.iter().flat_map(Layer::projections).flat_map(Projection::weights)
    }

    pub(crate) fn workspace(&self, stream: &Stream, max_tokens: usize) -> Result<Workspace> {
        let factor = self.spec.embedding_scale / self.spec.residual_scale;
        let mut embedding_factors = None;
        if factor != 1.0 {
            let factors = embedding_factors.insert(Buffer::new(stream, DType::F32, max_tokens, [1])?);
            factors.view_mut([max_tokens])?.copy_from_slice(stream, &vec![factor; max_tokens])?;
        }
        let buffers = Buffers::new(stream, &self.layers, self.config().width, self.dtype, max_tokens)?;
        Ok(Workspace { buffers, embedding_factors })
    }

    /// Runs tokens through the layers and the last norm, and adds their keys and values to `cache`. `observe` is called
    /// after each block of each layer, while the buffers still hold the inputs of its GEMMs.
    pub(crate) fn forward(
        &self,
        stream: &Stream,
        inputs: &Inputs,
        work: &mut Workspace,
        cache: &mut [KvLayer],
        mut observe: impl FnMut(usize, Block, &Buffers) -> Result<()>,
    ) -> Result<()> {
        self.embed(stream, inputs, work)?;
        let buffers = &mut work.buffers;
        for (index, (layer, cache)) in self.layers.iter().zip(cache).enumerate() {
            layer.mix(stream, &inputs.sequences, cache, buffers)?;
            observe(index, Block::Mixer, buffers)?;
            layer.feed_forward(stream, buffers)?;
            observe(index, Block::Ffn, buffers)?;
        }
        self.output_norm.run(stream, &mut buffers.hidden)
    }

    /// The logits for rows of the last norm's result.
    pub(crate) fn predict(&self, stream: &Stream, normed: View, logits: ViewMut) -> Result<()> {
        self.output.run(stream, normed, logits)
    }

    /// Refuses values of which one is not finite.
    pub(crate) fn finite(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err(self.not_finite()) }
    }

    /// The error for a NaN or an infinity in a result.
    pub(crate) fn not_finite(&self) -> Error {
        if self.dtype == DType::F16 { Error::NotFiniteInF16 } else { Error::NotFinite }
    }

    fn embed(&self, stream: &Stream, inputs: &Inputs, work: &mut Workspace) -> Result<()> {
        let tokens = inputs.tokens.shape()[0];
        let (mut residual, mut scratch) = work.buffers.hidden.begin(tokens)?;
        let table = self.embedding.as_ref().or(self.output.weights().next()).expect("a projection has a weight");
        match &work.embedding_factors {
            None => Embedding::new(table).run(stream, inputs.tokens, residual.view_mut())?,
            Some(factors) => {
                Embedding::new(table).run(stream, inputs.tokens, scratch.view_mut())?;
                // A weighted sum of one term is a scaling.
                let terms = scratch.view().reshape([tokens, 1, self.config().width])?;
                lowbit::combine(stream, terms, factors.view([tokens, 1])?, residual.view_mut())?;
            }
        }
        if let Some(table) = &self.positions {
            Embedding::new(table).run(stream, inputs.sequences.positions, scratch.view_mut())?;
            lowbit::add_in_place(stream, scratch.view(), residual)?;
        }
        Ok(())
    }
}

fn default_dtype(stream: &Stream) -> DType {
    match stream.device().kind() {
        DeviceKind::Cpu => DType::F32,
        _ if stream.device().flushes_f16_subnormals() => DType::Bf16,
        _ => DType::F16,
    }
}

/// Refuses a type that cannot hold this model's keys and values.
fn require_kv_type(kv_type: DType, spec: &ModelSpec) -> Result<()> {
    use DType::{Bf16, F16, F32, Fp8, Q4_0, Q8_0};
    if !matches!(kv_type, F32 | F16 | Bf16 | Fp8 | Q8_0 | Q4_0) {
        return Err(Error::Argument(format!("a KV cache is f32, f16, bf16, fp8, q8_0 or q4_0, not {kv_type}")));
    }
    for layer in &spec.layers {
        let MixerSpec::Attention(attention) = layer.mixer;
        let (block, head_size) = (kv_type.block_len(), attention.head_size);
        if !head_size.is_multiple_of(block) {
            let cause = format!("a {kv_type} KV cache has blocks of {block}, which do not divide heads of {head_size}");
            return Err(Error::Argument(cause));
        }
    }
    Ok(())
}

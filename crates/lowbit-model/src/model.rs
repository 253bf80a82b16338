//! A model's weights on a device, and its forward pass.

use lowbit::{Activations, DType, DeviceKind, Embedding, Stream, Unary, View, ViewMut, Weight};

use crate::layers::{Buffers, Cache, Layer, LayerEmbeddings, Loader, Norm, Pass, Projection, scale};
use crate::memory::{free_memory, mebibytes};
use crate::spec::ModelSpec;
use crate::{Checkpoint, Config, Error, Progress, Recipe, Result, Unit};

/// How a model is loaded. By default its weights keep their formats.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    recipe: Option<Recipe>,
    dtype: Option<DType>,
    kv_type: Option<DType>,
    activations: Activations,
    context: Option<usize>,
}

impl LoadOptions {
    /// For a caller whose user may have given any of these. Those that are `None` keep their defaults.
    pub fn given(recipe: Option<Recipe>, dtype: Option<DType>, kv_type: Option<DType>) -> Self {
        Self { recipe, dtype, kv_type, ..Self::default() }
    }

    /// Encodes the weights as they are loaded.
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe: Some(recipe), ..self }
    }

    /// Sets the type of the activations. It is otherwise f32 on the CPU and f16 on a GPU, but bf16 for Gemma and Granite,
    /// which pass f16's range, and on `gfx90a`, which flushes f16's subnormals to zero.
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
    ///
    /// `Auto` is int8 on the CPU and on a GPU that [prefers it](lowbit::Device::prefers_int8), and otherwise `Native`.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Gives the model a shorter context than its own. As in llama.cpp, LongRoPE picks its factors by the context.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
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
    layer_embeddings: Option<LayerEmbeddings>,
    layers: Vec<Layer>,
    /// Enough of them to launch every kernel that all do.
    distinct_layers: Vec<usize>,
    /// The size of the recurrent layers' states, for one sequence.
    pub(crate) state_floats: usize,
    output_norm: Norm,
    output: Projection,
    /// The tokens that it never draws.
    pub(crate) suppressed: Vec<i32>,
}

impl Model {
    /// Packs a checkpoint's weights for the stream's device. The checkpoint is not needed afterwards.
    pub fn load(
        stream: &Stream,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let LoadOptions { recipe, dtype, kv_type, activations, context } = options;
        let mut spec = checkpoint.spec().clone();
        let context = context.unwrap_or(spec.config.context);
        spec.config.require_room(context)?;
        spec.config.context = context;
        let dtype = dtype.unwrap_or_else(|| default_dtype(stream, &spec));
        if ![DType::F32, DType::F16, DType::Bf16].contains(&dtype) {
            return Err(Error::Argument(format!("activations are f32, f16 or bf16, not {dtype}")));
        }
        let kv_type = kv_type.unwrap_or(dtype);
        require_kv_type(kv_type, &spec)?;
        let suppressed = checkpoint.suppressed_tokens()?;

        // No GPU that prefers int8 has the instructions for `Int8Hadamard`, which then does as `Auto` does.
        let is_auto = matches!(activations, Activations::Auto | Activations::Int8Hadamard);
        let takes_int8 = is_auto && stream.device().prefers_int8();
        let activations = if takes_int8 { Activations::Int8 } else { activations };
        let loader = Loader { stream, checkpoint, recipe, activations, context, progress, layer: None, zeros: &[] };
        let loader = Loader { zeros: &loader.allocate_zeros(), ..loader };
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
        let layer_embeddings = spec.layer_embedding().map(|width| LayerEmbeddings::load(&loader, width)).transpose()?;
        let (mut layers, mut state_floats) = (Vec::new(), 0);
        for (index, layer) in spec.layers.iter().enumerate() {
            layers.push(Layer::load(&Loader { layer: Some(index), ..loader }, layer, &mut state_floats)?);
        }
        let divisor = spec.logit_divisor * spec.logit_cap.unwrap_or(1.0);
        let output_norm = Norm::load(&loader, "output_norm", spec.output_norm, divisor)?;
        progress.end();
        Ok(Self {
            spec,
            dtype,
            kv_type,
            embedding,
            positions,
            layer_embeddings,
            layers,
            distinct_layers: loader.distinct_layers(),
            state_floats,
            output_norm,
            output,
            suppressed,
        })
    }

    /// Like [`load`](Self::load), and meanwhile compiles the kernels that `work` would launch. As in
    /// [`Stream::precompile`], `work` gets a model and a stream that compute nothing, and its failure is no error.
    pub fn load_and_precompile(
        stream: &Stream,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        progress: &dyn Progress,
        work: impl FnOnce(&Self, &Stream) -> Result<()> + Send,
    ) -> Result<Self> {
        let device = stream.device();
        let precompile =
            move || device.stream()?.precompile(|stream| work(&Self::load(stream, checkpoint, options, &())?, stream));
        // Compilers would keep the threads of the usual pool from packing weights.
        let has_kernels = device.kind() != DeviceKind::Cpu;
        let Some(Ok(compilers)) = has_kernels.then(|| rayon::ThreadPoolBuilder::new().build()) else {
            return Self::load(stream, checkpoint, options, progress);
        };
        compilers.in_place_scope(|scope| {
            scope.spawn(|_| {
                precompile().unwrap_or_else(|error| tracing::debug!(%error, "cannot compile while loading"))
            });
            Self::load(stream, checkpoint, options, progress)
        })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.spec.config
    }

    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The matrices of its layers as they are multiplied, experts apart, and what their inputs are rounded to. Those that
    /// share an input may be one.
    #[doc(hidden)]
    pub fn layer_weights(&self) -> impl Iterator<Item = (&Weight, Activations)> {
        self.layers.iter().flat_map(Layer::projections).flat_map(Projection::weights)
    }

    /// For each projection, the inputs of a token that it puts in another order.
    pub(crate) fn reordered_widths(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().flat_map(Layer::projections).chain([&self.output]).map(Projection::reordered_width)
    }

    /// The memory for passes of up to so many tokens.
    pub(crate) fn buffers(&self, stream: &Stream, max_tokens: usize) -> Result<Buffers> {
        Buffers::new(stream, &self.layers, &self.spec, self.dtype, max_tokens)
    }

    /// Runs `tokens`, which are u32, through the layers and the last norm, and adds them to `cache`. If only some are
    /// `wanted`, the others stop once the cache has them, and the norm's result has a row for each that is.
    pub(crate) fn forward(
        &self,
        pass: &Pass,
        tokens: View,
        mut wanted: Option<View>,
        buffers: &mut Buffers,
        cache: &mut Cache,
    ) -> Result<()> {
        self.embed(pass, tokens, buffers)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let is_last = index + 1 == self.layers.len();
            if pass.is_rehearsal && !is_last && !self.distinct_layers.contains(&index) {
                continue;
            }
            layer.mix(pass, cache, buffers)?;
            // A layer's own embeddings have a row for every token.
            if let Some(wanted) = wanted.take_if(|_| is_last && self.layer_embeddings.is_none()) {
                if wanted.shape() == [0] {
                    return Ok(());
                }
                buffers.hidden.keep(pass.stream, wanted)?;
            }
            layer.feed_forward(pass, buffers)?;
        }
        if let Some(wanted) = wanted {
            buffers.hidden.keep(pass.stream, wanted)?;
        }
        self.output_norm.run(pass.stream, &mut buffers.hidden)
    }

    /// The logits for rows of the last norm's result.
    pub(crate) fn predict(&self, pass: &Pass, normed: View, mut logits: ViewMut) -> Result<()> {
        self.output.run(pass, normed, logits.view_mut())?;
        // The last norm has divided by the cap.
        let Some(cap) = self.spec.logit_cap else { return Ok(()) };
        Unary::Tanh.run_in_place(pass.stream, logits.view_mut())?;
        scale(pass.stream, cap, logits)
    }

    /// Refuses values of which one is not finite.
    pub(crate) fn finite(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err(self.not_finite()) }
    }

    /// The error for a NaN or an infinity in a result.
    pub(crate) fn not_finite(&self) -> Error {
        if self.dtype == DType::F16 { Error::NotFiniteInF16 } else { Error::NotFinite }
    }

    fn embed(&self, pass: &Pass, tokens: View, buffers: &mut Buffers) -> Result<()> {
        let stream = pass.stream;
        let (mut residual, mut scratch) = buffers.hidden.begin(tokens.shape()[0])?;
        let (output, _) = self.output.weights().next().expect("a projection has a weight");
        let table = self.embedding.as_ref().unwrap_or(output);
        Embedding::new(table).run(stream, tokens, residual.view_mut())?;
        let factor = self.spec.embedding_scale / self.spec.residual_scale;
        if factor != 1.0 {
            scale(stream, factor, residual.view_mut())?;
        }
        if let Some(table) = &self.positions {
            Embedding::new(table).run(stream, pass.sequences.positions, scratch.view_mut())?;
            lowbit::add_in_place(stream, scratch.view(), residual)?;
        }
        if let Some(embeddings) = &self.layer_embeddings {
            embeddings.run(pass, tokens, &mut buffers.hidden, &mut buffers.layer_embedding)?;
        }
        Ok(())
    }
}

fn default_dtype(stream: &Stream, spec: &ModelSpec) -> DType {
    match stream.device().kind() {
        DeviceKind::Cpu => DType::F32,
        _ if spec.overflows_f16 || stream.device().flushes_f16_subnormals() => DType::Bf16,
        _ => DType::F16,
    }
}

/// Refuses a type that cannot hold this model's keys and values.
fn require_kv_type(kv_type: DType, spec: &ModelSpec) -> Result<()> {
    use DType::{Bf16, F16, F32, Fp8, Q4_0, Q8_0};
    if !matches!(kv_type, F32 | F16 | Bf16 | Fp8 | Q8_0 | Q4_0) {
        return Err(Error::Argument(format!("a KV cache is f32, f16, bf16, fp8, q8_0 or q4_0, not {kv_type}")));
    }
    for attention in spec.attentions() {
        let (block, head_size) = (kv_type.block_len(), attention.head_size);
        if !head_size.is_multiple_of(block) {
            let cause = format!("a {kv_type} KV cache has blocks of {block}, which do not divide heads of {head_size}");
            return Err(Error::Argument(cause));
        }
    }
    Ok(())
}

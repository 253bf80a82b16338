//! From a checkpoint to packed weights, a tensor at a time.

use lowbit::{Activations, DType, DeviceKind, Experts, Format, Rotation, Router, Stream, Tensor, Weight};

use super::ffn::{Dense, Expansion, ExpertProduct, FeedForward, Mixed};
use super::layer::{Layer, Norm, Product, Projection};
use super::{Cache, Model};
use crate::checkpoint::schema::{EMBEDDING, OUTPUT, POSITIONS, ROPE_DIVISORS};
use crate::checkpoint::{Bytes, Entry};
use crate::quantize::encode_rotated;
use crate::{Checkpoint, Error, Mixture, Progress, Recipe, Result, Unit};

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

    /// Sets the type of the activations, which is otherwise f32 on the CPU and f16 on a GPU.
    ///
    /// The residual sum and the logits are always f32.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets the type of the cache of keys and values, which is otherwise that of the activations.
    pub fn kv_type(self, kv_type: DType) -> Self {
        Self { kv_type: Some(kv_type), ..self }
    }

    /// Sets what the products with weights in a block format round their input to.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }
}

impl Model {
    /// Packs a checkpoint's weights for the stream's device. The checkpoint is not needed afterwards.
    pub fn load(
        stream: &Stream,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let on_cpu = stream.device().kind() == DeviceKind::Cpu;
        let dtype = options.dtype.unwrap_or(if on_cpu { DType::F32 } else { DType::F16 });
        if ![DType::F32, DType::F16, DType::Bf16].contains(&dtype) {
            return Err(Error::Argument(format!("activations are f32, f16 or bf16, not {dtype}")));
        }
        let kv_type = options.kv_type.unwrap_or(dtype);
        Cache::require_type(kv_type, checkpoint.config())?;
        let (config, loader) = (checkpoint.config().clone(), Loader { stream, checkpoint, options, progress });
        progress.begin("loading", checkpoint.entries().iter().map(|entry| loader.size(entry)).sum(), Unit::Bytes);

        // The largest go first, while there is the most room for what packing them takes.
        let tied = checkpoint.entry(OUTPUT).is_none();
        let mut output = loader.projection(&[if tied { EMBEDDING } else { OUTPUT }.into()])?;
        // The rows share a large common part, which cancels among the logits but whose rounding errors would not.
        output.products.iter_mut().for_each(|product| product.exact = true);
        let embedding = if tied { None } else { loader.table(EMBEDDING)? };
        let model = Self {
            dtype,
            kv_type,
            embedding,
            output,
            positions: loader.table(POSITIONS)?,
            rope_divisors: loader.vector(&[ROPE_DIVISORS.into()])?,
            layers: (0..config.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            norm: loader.norm("output_norm", config.multipliers.logit_divisor)?,
            config,
        };
        progress.end();
        Ok(model)
    }
}

struct Loader<'a> {
    stream: &'a Stream,
    checkpoint: &'a Checkpoint,
    options: LoadOptions,
    progress: &'a dyn Progress,
}

impl<'a> Loader<'a> {
    /// The checkpoint holds just the tensors of its architecture, so those that are present decide the layer's form.
    fn layer(&self, index: usize) -> Result<Layer> {
        let weight = |part: &str| format!("blk.{index}.{part}.weight");
        let projection = |parts: &[&str]| self.projection(&Vec::from_iter(parts.iter().copied().map(weight)));
        Ok(Layer {
            attention_norm: self.norm(&format!("blk.{index}.attn_norm"), 1.0)?,
            qkv: projection(&["attn_qkv", "attn_q", "attn_k", "attn_v"])?,
            head_norms: self.vector(&[weight("attn_q_norm")])?.zip(self.vector(&[weight("attn_k_norm")])?),
            attention_output: projection(&["attn_output"])?,
            ffn_norm: self.norm(&format!("blk.{index}.ffn_norm"), 1.0)?,
            ffn: match self.checkpoint.config().mixture {
                Some(mixture) => FeedForward::Mixed(self.mixed(index, mixture)?.into()),
                None => FeedForward::Dense(Dense {
                    expand: self.expansion(&["ffn_gate", "ffn_up"].map(weight))?,
                    contract: projection(&["ffn_down"])?,
                }),
            },
        })
    }

    fn mixed(&self, index: usize, mixture: Mixture) -> Result<Mixed> {
        let name = |part: &str| format!("blk.{index}.ffn_{part}.weight");
        let [gate, up, down] = ["gate_exps", "up_exps", "down_exps"].map(|part| self.required(&name(part)));
        let (gate, up, down) = (gate?, up?, down?);
        let product = |entries: &[&'a Entry]| -> Result<_> {
            let (parts, rotation) = self.read_together(entries)?;
            let experts = match &parts[..] {
                [gate, up] => Experts::load_gated(self.stream, gate.data()?, up.data()?)?,
                _ => Experts::load(self.stream, parts[0].data()?)?,
            };
            Ok(ExpertProduct { activations: self.activations(experts.format()), experts, rotation })
        };
        let expand = if self.format(gate) == self.format(up) {
            Expansion::Fused(product(&[gate, up])?.into())
        } else {
            Expansion::Apart([product(&[gate])?, product(&[up])?].into())
        };
        let router = if mixture.renormalize { Router::new().renormalize() } else { Router::new() };
        Ok(Mixed { scorer: self.projection(&[name("gate_inp")])?, router, expand, contract: product(&[down])? })
    }

    /// A norm of the residual sum, which is kept as [`Model::forward`] says. Its result is divided by `divisor`.
    fn norm(&self, stem: &str, divisor: f32) -> Result<Norm> {
        let config = self.checkpoint.config();
        let mut weight = self.read(self.required(&format!("{stem}.weight"))?)?.data()?.to_f32();
        weight.iter_mut().for_each(|weight| *weight /= divisor);
        Ok(Norm {
            epsilon: config.norm_epsilon / config.multipliers.residual.powi(2),
            weight: Tensor::from_slice(self.stream, &weight, [weight.len()])?,
            bias: self.vector(&[format!("{stem}.bias")])?,
        })
    }

    fn projection(&self, names: &[String]) -> Result<Projection> {
        let entries = self.present(names);
        let products = entries.chunk_by(|a, b| self.are_one(a, b)).map(|entries| self.product(entries));
        Ok(Projection { products: products.collect::<Result<_>>()?, gated: false })
    }

    fn product(&self, entries: &[&'a Entry]) -> Result<Product> {
        let (weight, rotation) = match entries {
            [entry] if self.is_rotated(entry) => {
                let (parts, rotation) = self.read_together(entries)?;
                (Weight::load(self.stream, parts[0].data()?)?, rotation)
            }
            _ => (self.stack(entries)?, None),
        };
        let bias = self.vector(&Vec::from_iter(entries.iter().copied().map(bias_of)))?;
        Ok(Product { activations: self.activations(weight.format()), weight, bias, rotation, exact: false })
    }

    /// A gate and an up projection. Rotated ones leave their SwiGLU to the launch that rotates for the next product.
    fn expansion(&self, names: &[String]) -> Result<Projection> {
        let &[gate, up] = &self.present(names)[..] else { return self.projection(names) };
        if self.is_rotated(gate) || self.is_rotated(up) {
            return self.projection(names);
        }
        let products = if self.are_one(gate, up) && !self.has_bias(gate) && gate.slot.shape[0].is_multiple_of(8) {
            let weight = Weight::load_gated(self.stream, self.read(gate)?.data()?, self.read(up)?.data()?)?;
            let activations = self.activations(weight.format());
            vec![Product { weight, bias: None, rotation: None, activations, exact: false }]
        } else {
            vec![self.product(&[gate])?, self.product(&[up])?]
        };
        Ok(Projection { products, gated: true })
    }

    /// Whether two matrices of one input can be one weight.
    fn are_one(&self, a: &Entry, b: &Entry) -> bool {
        let kind = |entry| (self.format(entry), self.has_bias(entry));
        kind(a) == kind(b) && !self.is_rotated(a) && !self.is_rotated(b)
    }

    fn has_bias(&self, entry: &Entry) -> bool {
        self.checkpoint.entry(&bias_of(entry)).is_some()
    }

    fn table(&self, name: &str) -> Result<Option<Weight>> {
        self.checkpoint.entry(name).map(|entry| self.stack(&[entry])).transpose()
    }

    /// Matrices of one format and width, one under the other.
    fn stack(&self, entries: &[&'a Entry]) -> Result<Weight> {
        let (checkpoint, first, format) = (self.checkpoint, &entries[0].slot, self.format(entries[0]));
        let whole = |&entry: &&'a Entry| (!entry.gains_by_strips(format)).then(|| self.read(entry)).transpose();
        let wholes = entries.iter().map(whole).collect::<Result<Vec<_>>>()?;
        if let [Some(single)] = &wholes[..] {
            return Ok(Weight::load(self.stream, single.data()?)?);
        }
        checkpoint.release();
        let shape = [entries.iter().map(|entry| entry.slot.shape[0]).sum(), first.shape[1]];
        let row_bytes = format.row_bytes(shape[1])?;
        Weight::load_strips(self.stream, &first.name, format, shape, |rows| {
            let (mut blocks, mut top) = (Vec::with_capacity(rows.len() * row_bytes), 0);
            for (entry, whole) in entries.iter().zip(&wholes) {
                let bottom = top + entry.slot.shape[0];
                let [start, end] = [rows.start, rows.end].map(|row| row.clamp(top, bottom) - top);
                if let Some(whole) = whole {
                    blocks.extend(&whole.data()?.bytes()[start * row_bytes..end * row_bytes]);
                } else if start < end {
                    let importance = self.importance(entry)?;
                    blocks.extend(checkpoint.read_strip(entry, start..end, format, importance.as_deref())?);
                    self.progress.advance(((end - start) * row_bytes) as u64);
                }
                top = bottom;
            }
            Ok(blocks)
        })
    }

    /// Those of these vectors that are present, end to end in f32.
    fn vector(&self, names: &[String]) -> Result<Option<Tensor>> {
        let mut values = Vec::new();
        for entry in self.present(names) {
            values.extend(self.read(entry)?.data()?.to_f32());
        }
        Ok((!values.is_empty()).then(|| Tensor::from_slice(self.stream, &values, [values.len()])).transpose()?)
    }

    fn activations(&self, format: Format) -> Activations {
        if format.is_dense() { Activations::Native } else { self.options.activations }
    }

    fn required(&self, name: &str) -> Result<&'a Entry> {
        self.checkpoint.entry(name).ok_or_else(|| Error::Invalid(format!("the tensor {name} is missing")))
    }

    fn present(&self, names: &[String]) -> Vec<&'a Entry> {
        names.iter().filter_map(|name| self.checkpoint.entry(name)).collect()
    }

    fn is_rotated(&self, entry: &Entry) -> bool {
        self.options.recipe.map_or(entry.is_rotated(), |recipe| recipe.rotates(&entry.slot, self.checkpoint.config()))
    }

    /// Tensors of one format, and the rotation that they share if they have one.
    fn read_together(&self, entries: &[&'a Entry]) -> Result<(Vec<Bytes<'a>>, Option<Rotation>)> {
        if !self.is_rotated(entries[0]) {
            return Ok((entries.iter().map(|entry| self.read(entry)).collect::<Result<_>>()?, None));
        }
        let (parts, rotation) = if self.options.recipe.is_some() {
            let (parts, rotation) = encode_rotated(self.checkpoint, entries, self.format(entries[0]), None)?;
            (parts, Some(rotation))
        } else {
            let stored = entries.iter().map(|entry| self.checkpoint.read_stored(entry));
            let (parts, mut rotations): (Vec<_>, Vec<_>) = stored.collect::<Result<_>>()?;
            (parts, rotations.swap_remove(0))
        };
        self.progress.advance(entries.iter().map(|entry| self.size(entry)).sum());
        Ok((parts, rotation.map(|data| Rotation::load(self.stream, &data)).transpose()?))
    }

    fn read(&self, entry: &'a Entry) -> Result<Bytes<'a>> {
        let (checkpoint, format) = (self.checkpoint, self.format(entry));
        // Or the whole model would be resident twice.
        checkpoint.release();
        let bytes = if format != entry.format || (self.options.recipe.is_some() && entry.is_rotated()) {
            checkpoint.read_as(entry, format, self.importance(entry)?.as_deref())?
        } else {
            checkpoint.read(entry)?
        };
        self.progress.advance(self.size(entry));
        Ok(bytes)
    }

    fn importance(&self, entry: &Entry) -> Result<Option<Vec<f32>>> {
        self.options.recipe.map_or(Ok(None), |recipe| recipe.importance(&entry.slot, self.checkpoint))
    }

    fn format(&self, entry: &Entry) -> Format {
        self.options.recipe.map_or(entry.format, |recipe| recipe.format(&entry.slot, self.checkpoint.config()))
    }

    fn size(&self, entry: &Entry) -> u64 {
        entry.slot.bytes(self.format(entry)) as u64
    }
}

fn bias_of(entry: &Entry) -> String {
    entry.slot.name.replace(".weight", ".bias")
}

//! One layer, and the buffers that every layer works in.

use std::mem;

use lowbit::{
    Activations, Attention, CacheWrite, DType, LayerNorm, Linear, MergedLinear, Position, Producer, RmsNorm, Rope,
    Rotation, Stream, Tensor, View, ViewMut, Weight,
};

use super::Model;
use super::ffn::{FeedForward, Scratch};
use crate::{Config, Result};

/// The memory for a pass over a fixed number of tokens.
pub(super) struct Workspace {
    /// A row of tokens and a row of their positions.
    pub inputs: Tensor,
    pub buffers: Buffers,
}

/// Each has a row for each token.
pub(super) struct Buffers {
    pub sums: Sums,
    /// What takes an embedding to the scale of `residual`, unless that is one.
    pub embedding_factors: Option<Tensor>,
    qkv: Tensor,
    queries: Tensor,
    pub attended: Tensor,
    pub ffn: Scratch,
}

/// What lies between two blocks.
pub(super) struct Sums {
    /// The sum that runs through the layers. It and `update` are f32, as a few channels grow very large.
    pub residual: Tensor,
    /// Where a producer writes the next `residual`. It is empty if the model has no use for one.
    spare: Tensor,
    /// What the latest block adds to the sum.
    pub update: Tensor,
    pub normed: Tensor,
}

impl Workspace {
    pub fn new(stream: &Stream, model: &Model, rows: usize) -> Result<Self> {
        let Config { width, heads, kv_heads, head_size, multipliers, .. } = model.config;
        let factor = Some(multipliers.embedding / multipliers.residual).filter(|&factor| factor != 1.0);
        let narrow = |columns| Tensor::zeros(stream, model.dtype, [rows, columns]);
        let wide = |rows| Tensor::zeros(stream, DType::F32, [rows, width]);
        let spare = wide(if model.projections().any(Projection::is_staged) { rows } else { 0 })?;
        let buffers = Buffers {
            sums: Sums { residual: wide(rows)?, spare, update: wide(rows)?, normed: narrow(width)? },
            embedding_factors: factor.map(|f| Tensor::from_slice(stream, &vec![f; rows], [rows, 1])).transpose()?,
            qkv: narrow((heads + 2 * kv_heads) * head_size)?,
            queries: narrow(heads * head_size)?,
            attended: narrow(heads * head_size)?,
            ffn: Scratch::new(stream, model, rows)?,
        };
        Ok(Self { inputs: Tensor::zeros(stream, DType::U32, [2, rows])?, buffers })
    }

    pub fn rows(&self) -> usize {
        self.inputs.shape()[1]
    }

    pub fn set_inputs(&mut self, stream: &Stream, tokens: &[u32], position: usize) -> Result<()> {
        let positions = position as u32..;
        let inputs = match *tokens {
            [token] => &[token, positions.start][..],
            _ => &Vec::from_iter(tokens.iter().copied().chain(positions.take(tokens.len()))),
        };
        Ok(self.inputs.view_mut().copy_from_slice(stream, inputs)?)
    }
}

pub(super) struct Layer {
    pub attention_norm: Norm,
    /// The queries, the keys and the values, side by side.
    pub qkv: Projection,
    /// The weights of the RMSNorms on each head of the queries and of the keys.
    pub head_norms: Option<(Tensor, Tensor)>,
    pub attention_output: Projection,
    pub ffn_norm: Norm,
    pub ffn: FeedForward,
}

impl Layer {
    /// From the sum to `qkv`. It `adds` an update first, unless no block came before.
    pub fn project(&self, stream: &Stream, adds: bool, Buffers { sums, qkv, .. }: &mut Buffers) -> Result<()> {
        self.attention_norm.feed(stream, adds, sums, &self.qkv, qkv.view_mut())
    }

    /// From `qkv` to `update`.
    pub fn attend(
        &self,
        stream: &Stream,
        config: &Config,
        rope: Option<Rope>,
        position: Position,
        [keys, values]: &mut [Tensor; 2],
        buffers: &mut Buffers,
    ) -> Result<()> {
        let Config { heads, kv_heads, head_size, norm_epsilon, .. } = *config;
        let Buffers { sums, qkv, queries, attended, .. } = buffers;
        let rows = qkv.shape()[0];

        let mut write = rope.into_iter().fold(CacheWrite::new(position), CacheWrite::rope);
        if let Some((query_norm, key_norm)) = &self.head_norms {
            let norm = RmsNorm::new(norm_epsilon);
            write = write.query_norm(norm.weight(query_norm)).key_norm(norm.weight(key_norm));
        }
        let qkv = qkv.view().reshape([rows, heads + 2 * kv_heads, head_size])?;
        let part = |first, count| qkv.narrow(1, first..first + count);
        let new = (part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?);
        let turned = queries.view_mut().reshape([rows, heads, head_size])?;
        write.run_with_queries(
            stream,
            new,
            (turned, keys.view_mut().transpose(0, 1)?, values.view_mut().transpose(0, 1)?),
        )?;

        let (by_token, cache) = ([1, rows, heads, head_size], [1, kv_heads, keys.shape()[1], keys.shape()[2]]);
        let attention = config.multipliers.attention.into_iter().fold(Attention::new(), Attention::scale);
        attention.causal().position(position).run(
            stream,
            queries.view().reshape(by_token)?.transpose(1, 2)?,
            keys.view().reshape(cache)?,
            values.view().reshape(cache)?,
            attended.view_mut().reshape(by_token)?.transpose(1, 2)?,
        )?;
        self.attention_output.run(stream, attended.view(), sums.update.view_mut())
    }
}

/// A LayerNorm if it has a bias, and otherwise an RMSNorm.
pub(super) struct Norm {
    pub epsilon: f32,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Norm {
    /// From `residual` to `normed`. If it `adds`, `update` joins `residual` first.
    pub fn run(&self, stream: &Stream, adds: bool, Sums { update, residual, normed, .. }: &mut Sums) -> Result<()> {
        Ok(match (&self.bias, adds) {
            (Some(bias), false) => self.centred(bias).run(stream, &*residual, normed),
            (Some(bias), true) => self.centred(bias).run_with_residual(stream, &*update, residual, normed),
            (None, false) => self.uncentred().run(stream, &*residual, normed),
            (None, true) => self.uncentred().run_with_residual(stream, &*update, residual, normed),
        }?)
    }

    /// The same, and on through a projection to `y`.
    pub fn feed(&self, stream: &Stream, adds: bool, sums: &mut Sums, to: &Projection, y: ViewMut) -> Result<()> {
        if self.bias.is_some() || !to.is_staged() {
            self.run(stream, adds, sums)?;
            return to.run(stream, sums.normed.view(), y);
        }
        let Sums { update, residual, spare, normed } = sums;
        let producer = if adds {
            mem::swap(residual, spare);
            Producer::add_rms_norm(self.uncentred(), &*update, &*spare, residual)
        } else {
            Producer::rms_norm(self.uncentred(), &*residual)
        };
        to.run_after(stream, producer, normed.view_mut(), y)
    }

    fn centred<'a>(&'a self, bias: &'a Tensor) -> LayerNorm<'a> {
        LayerNorm::new(self.epsilon).weight(&self.weight).bias(bias)
    }

    fn uncentred(&self) -> RmsNorm<'_> {
        RmsNorm::new(self.epsilon).weight(&self.weight)
    }
}

/// Products of one input whose outputs lie side by side. They are one launch, and neighbours of one format
/// that have no rotations are one weight.
pub(super) struct Projection {
    pub products: Vec<Product>,
    /// Whether it is a gate and an up projection, in one weight or in two, and the result their SwiGLU.
    pub gated: bool,
}

pub(super) struct Product {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    pub rotation: Option<Rotation>,
    pub activations: Activations,
    /// Whether a GPU must not round the weight.
    pub exact: bool,
}

impl Projection {
    pub fn first_weight(&self) -> &Weight {
        &self.products[0].weight
    }

    pub fn rows(&self) -> usize {
        self.products.iter().map(|product| product.weight.rows()).sum()
    }

    pub fn run(&self, stream: &Stream, x: View, y: ViewMut) -> Result<()> {
        Ok(self.merged(&self.linears()).run(stream, x, y)?)
    }

    /// Whether its input is rotated or rounded by a launch of its own, which a producer can share.
    pub fn is_staged(&self) -> bool {
        let Product { rotation, activations, .. } = &self.products[0];
        rotation.is_some() || !matches!(activations, Activations::Auto | Activations::Native | Activations::Int8)
    }

    pub fn run_after<'a>(&self, stream: &Stream, producer: Producer<'a>, x: ViewMut<'a>, y: ViewMut<'a>) -> Result<()> {
        Ok(self.merged(&self.linears()).run_after(stream, producer, x, y)?)
    }

    fn merged<'a>(&self, linears: &'a [Linear<'a>]) -> MergedLinear<'a> {
        let merged = MergedLinear::new(&linears[..self.products.len()]);
        if self.gated && self.products.len() == 2 { merged.gated() } else { merged }
    }

    /// The last is repeated to fill the array, which spares a step the allocation.
    fn linears(&self) -> [Linear<'_>; 3] {
        [0, 1, 2].map(|index| self.products[index.min(self.products.len() - 1)].linear())
    }
}

impl Product {
    fn linear(&self) -> Linear<'_> {
        let linear = self.bias.iter().fold(Linear::new(&self.weight).activations(self.activations), Linear::bias);
        let linear = self.rotation.iter().fold(linear, Linear::rotation);
        if self.exact { linear.exact_weights() } else { linear }
    }
}

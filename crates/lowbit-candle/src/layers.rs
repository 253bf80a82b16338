//! Modules over a packed weight.

use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Tensor};
use lowbit::{Activations, Embedding, Format, Linear, TensorData, Weight};

use crate::bridge::{as_rows, produce, with, with_columns};
use crate::with_stream;

/// `x Wᵀ + bias`, in the type of `x`, for a weight in any [`Format`]. Clones share the weight.
#[derive(Clone, Debug)]
pub struct QuantLinear {
    weight: Arc<Weight>,
    bias: Option<Tensor>,
    activations: Activations,
}

impl QuantLinear {
    /// A layer with no bias and [`Activations::Auto`].
    pub fn new(weight: impl Into<Arc<Weight>>) -> Self {
        Self { weight: weight.into(), bias: None, activations: Activations::Auto }
    }

    /// Packs a tensor of shape `[N, K]`, such as one of a GGUF file, for `device`.
    pub fn load(data: TensorData, device: &Device) -> Result<Self> {
        with_stream(device, |stream| Weight::load(stream, data)).map(Self::new)
    }

    /// Encodes a matrix of shape `[N, K]`, and packs it for its device.
    pub fn quantize(matrix: &Tensor, format: Format) -> Result<Self> {
        let values = matrix.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        with_stream(matrix.device(), |stream| Weight::quantize(stream, &values, matrix.dims(), format)).map(Self::new)
    }

    /// Adds a bias of shape `[N]`.
    pub fn bias(self, bias: Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Chooses the precision of the activations.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Its weight, which a [`QuantEmbedding`] may share.
    pub fn weight(&self) -> &Arc<Weight> {
        &self.weight
    }
}

impl Module for QuantLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let inputs = ([&as_rows(x)?], [self.bias.as_ref()]);
        let shape = with_columns(x, self.weight.rows());
        produce("linear", inputs, (x.dtype(), &shape), |stream, [x], [bias], y| {
            with(Linear::new(&self.weight).activations(self.activations), bias, Linear::bias).run(stream, x, y)
        })
    }
}

/// Looks up the rows of a weight that u32 ids name.
#[derive(Clone, Debug)]
pub struct QuantEmbedding {
    weight: Arc<Weight>,
    dtype: DType,
}

impl QuantEmbedding {
    /// A lookup whose results are of `dtype`.
    pub fn new(weight: impl Into<Arc<Weight>>, dtype: DType) -> Self {
        Self { weight: weight.into(), dtype }
    }
}

impl Module for QuantEmbedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let shape = [ids.dims(), &[self.weight.columns()]].concat();
        produce("embedding", ([&ids.contiguous()?], []), (self.dtype, &shape), |stream, [ids], [], out| {
            Embedding::new(&self.weight).run(stream, ids, out)
        })
    }
}

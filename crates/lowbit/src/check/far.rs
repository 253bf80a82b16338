//! Operands whose last row starts 2³¹ elements after their first.

use crate::{DType, Result, Stream, Tensor, View, ViewMut};

const STRIDE: usize = 131_072;

/// [`ROWS`](Self::ROWS) rows of bf16, of which all but the last are zeros.
pub(crate) struct Far {
    tensor: Tensor,
    len: usize,
}

impl Far {
    pub const ROWS: usize = 16_385;

    pub fn new(stream: &Stream, last: &[f32]) -> Result<Self> {
        let mut far = Self { tensor: Tensor::zeros(stream, DType::Bf16, [Self::ROWS, STRIDE])?, len: last.len() };
        far.view_mut()?.select(0, Self::ROWS - 1)?.copy_from_f32(stream, last)?;
        Ok(far)
    }

    pub fn view(&self) -> Result<View<'_>> {
        self.tensor.view().narrow(1, 0..self.len)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.tensor.view_mut().narrow(1, 0..self.len)
    }

    pub fn last(&self, stream: &Stream) -> Result<Vec<f32>> {
        self.view()?.select(0, Self::ROWS - 1)?.to_f32_vec(stream)
    }
}

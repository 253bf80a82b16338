//! Memory that takes whatever shape a pass needs.

use lowbit::{DType, Stream, Tensor, View, ViewMut};

use crate::Result;

/// A flat tensor, whose start is viewed in any shape that fits.
pub(crate) struct Buffer(Tensor);

impl Buffer {
    /// Room for `max_tokens` rows of the greatest of `widths`.
    pub fn new(
        stream: &Stream,
        dtype: DType,
        max_tokens: usize,
        widths: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        Ok(Self(Tensor::zeros(stream, dtype, [max_tokens * widths.into_iter().max().unwrap_or(0)])?))
    }

    pub fn view<const RANK: usize>(&self, shape: [usize; RANK]) -> Result<View<'_>> {
        Ok(self.0.view().narrow(0, 0..shape.iter().product())?.reshape(shape)?)
    }

    pub fn view_mut<const RANK: usize>(&mut self, shape: [usize; RANK]) -> Result<ViewMut<'_>> {
        Ok(self.0.view_mut().narrow(0, 0..shape.iter().product())?.reshape(shape)?)
    }
}

/// Cuts a dimension of a view into runs of these lengths.
pub(crate) fn split<const N: usize>(whole: View<'_>, dimension: usize, lens: [usize; N]) -> Result<[View<'_>; N]> {
    let (mut parts, mut start) = ([whole; N], 0);
    for (part, len) in parts.iter_mut().zip(lens) {
        *part = whole.narrow(dimension, start..start + len)?;
        start += len;
    }
    Ok(parts)
}

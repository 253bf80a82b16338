//! A sort followed by a gather. It lies here because the scatters use the sort.

use super::gather;
use crate::error::require;
use crate::ops::tensor::sort::OP;
use crate::{Result, Sort, Stream, View, ViewMut};

impl Sort {
    /// Also writes the values in that order. They have the type of `x` and the shape of `places`.
    pub fn run_with_values<'a>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a>>,
        dim: usize,
        (values, places): (impl Into<ViewMut<'a>>, impl Into<ViewMut<'a>>),
    ) -> Result<()> {
        let (x, values, mut places) = (x.into(), values.into(), places.into());
        values.require_on(stream, OP, "values")?;
        require!(values.dtype() == x.dtype(), DType, OP, "values is {}, but x is {}", values.dtype(), x.dtype());
        let shapes = [values.shape(), places.shape()];
        require!(shapes[0] == shapes[1], Shape, OP, "values is {:?}, but places is {:?}", shapes[0], shapes[1]);
        self.run(stream, x, dim, &mut places)?;
        gather(stream, x, dim, &places, values)
    }
}

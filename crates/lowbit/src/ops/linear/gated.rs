//! A product whose rows alternate between a gate and an up projection. On a GPU, `Gated` in jobs.cuh joins them.

use super::{Linear, OP};
use crate::error::require;
use crate::weight::GATE_RUN;
use crate::{DType, Result, Stream, SwiGlu, Tensor, ViewMut};

/// For one of `parts` merged products.
pub(super) fn check(Linear { weight, bias, .. }: &Linear, parts: usize) -> Result<()> {
    require!(parts == 1, Argument, OP, "a gated product cannot be merged");
    require!(bias.is_none(), Argument, OP, "a gated product takes no bias");
    let (rows, pair) = (weight.rows(), 2 * GATE_RUN);
    require!(rows.is_multiple_of(pair), Shape, OP, "a gated weight has a multiple of {pair} rows, not {rows}");
    Ok(())
}

/// `product` writes both projections, and `y` is a matrix.
pub(super) fn on_cpu(stream: &Stream, y: ViewMut, product: impl FnOnce(ViewMut) -> Result<()>) -> Result<()> {
    let (m, runs) = (y.shape()[0], y.shape()[1] / GATE_RUN);
    let mut both = Tensor::zeros(stream, DType::F32, [m, 2 * runs * GATE_RUN])?;
    product(both.view_mut())?;
    let both = both.view().reshape([m, runs, 2, GATE_RUN])?;
    SwiGlu::new().run(stream, both.select(2, 0)?, both.select(2, 1)?, y.reshape([m, runs, GATE_RUN])?)
}

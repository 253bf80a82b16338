//! A product whose rows alternate between a gate and an up projection. `Sums::gate` joins them on the CPU, and
//! `Gated` in jobs.cuh on a GPU.

use super::{Linear, OP};
use crate::Result;
use crate::error::require;
use crate::weight::GATE_RUN;

/// For one of `parts` merged products.
pub(super) fn check(Linear { weight, bias, .. }: &Linear, parts: usize) -> Result<()> {
    require!(parts == 1, Argument, OP, "a gated product cannot be merged");
    require!(bias.is_none(), Argument, OP, "a gated product takes no bias");
    let (rows, pair) = (weight.rows(), 2 * GATE_RUN);
    require!(rows.is_multiple_of(pair), Shape, OP, "a gated weight has a multiple of {pair} rows, not {rows}");
    Ok(())
}

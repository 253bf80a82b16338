//! A gate inside a matmul. In one weight the rows alternate between a gate and an up projection: `Accumulators::gate` joins
//! them on the CPU, and the epilogue on a GPU. Of two weights, the second matmul finds the first's outputs in `y`.

use super::{Linear, OP};
use crate::Result;
use crate::error::require;

/// For one of `parts` merged matmuls.
pub(super) fn check(Linear { bias, .. }: &Linear, parts: usize) -> Result<()> {
    require!(parts == 1, Argument, OP, "a gated weight cannot be merged");
    require!(bias.is_none(), Argument, OP, "a gated weight takes no bias");
    Ok(())
}

pub(super) fn check_pair(parts: &[Linear]) -> Result<()> {
    require!(parts.len() == 2, Argument, OP, "a gate and an up projection are 2 parts, not {}", parts.len());
    let [gate, up] = [0, 1].map(|index| parts[index].weight.rows());
    require!(gate == up, Shape, OP, "the gate has {gate} rows, but the up projection has {up}");
    Ok(())
}

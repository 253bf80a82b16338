//! The shapes and settings of ops on images. An image of one dimension is one of a single row.

use super::gemm::SIZE_LIMIT;
use crate::Result;
use crate::error::require;

/// A setting as it was given: one number for all of an image's dimensions, or one for each.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    len: usize,
    values: [usize; 2],
}

impl Extent {
    pub fn new(values: &[usize]) -> Self {
        Self { len: values.len(), values: [values.first(), values.last()].map(|value| value.copied().unwrap_or(0)) }
    }

    /// For both dimensions of a tensor of this rank. `least` is also what leaves a single row as it is.
    pub fn resolve(self, op: &'static str, name: &str, rank: usize, least: usize) -> Result<[usize; 2]> {
        let Self { len, values } = self;
        require!(len == 1 || len == rank - 2, Argument, op, "{name} has {len} numbers, for {} dimensions", rank - 2);
        let fits = values.iter().all(|value| (least..SIZE_LIMIT).contains(value));
        require!(fits, Argument, op, "{name} is {:?}, not from {least} to 2^30", &values[..len]);
        Ok(if rank == 3 { [least, values[1]] } else { values })
    }
}

/// The shape as `[batch, channels, height, width]`. All of an op's tensors have the rank of `x`.
pub(super) fn as_image(op: &'static str, name: &str, shape: &[usize], rank: usize) -> Result<[usize; 4]> {
    require!(matches!(rank, 3 | 4), Shape, op, "x has {rank} dimensions, not 3 or 4");
    require!(shape.len() == rank, Shape, op, "{name} is {shape:?}, but x has {rank} dimensions");
    Ok([shape[0], shape[1], if rank == 3 { 1 } else { shape[2] }, shape[rank - 1]])
}

//! Bringing operands of any rank to the few dimensions that kernels index.

use super::elements::walk::{Walk, dims};
use crate::error::require;
use crate::{Result, View};

/// A shape that all of `views`, which have one shape, can take. It keeps their rows, and merges the other dimensions
/// wherever all allow it.
pub(crate) fn fold<const RANK: usize, const N: usize>(
    op: &'static str,
    views: &[Option<View>; N],
) -> Result<[usize; RANK]> {
    let first = views.iter().flatten().next().expect("an op has an operand");
    let shape = first.shape();
    let mut folded = [1; RANK];
    require!(!shape.is_empty(), Shape, op, "a scalar has no rows");
    let leading = &shape[..shape.len() - 1];
    let empty = shape.contains(&0);
    let strides = views.each_ref().map(|view| view.as_ref().unwrap_or(first).strides());
    let walk = Walk::new(dims(leading, strides).map(|(size, strides)| (size, if empty { [0; N] } else { strides })));
    let fits = walk.dims().len() < RANK;
    require!(fits, Shape, op, "the strides of these {shape:?} views do not fold into {RANK} dimensions");
    folded[RANK - 1] = shape[leading.len()];
    walk.dims().iter().enumerate().for_each(|(inwards, &(size, _))| folded[RANK - 2 - inwards] = size);
    Ok(folded)
}

/// Where the row of a folded shape with this number starts.
pub(crate) fn row<const RANK: usize>(shape: &[usize; RANK], mut index: usize) -> [usize; RANK] {
    let mut at = [0; RANK];
    for (place, size) in at.iter_mut().zip(shape).rev().skip(1) {
        (*place, index) = (index % size, index / size);
    }
    at
}

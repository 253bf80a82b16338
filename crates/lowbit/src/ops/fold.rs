//! Bringing operands of any rank to the few dimensions that kernels index.

use crate::error::require;
use crate::{Result, View};

/// Whether the last dimension means something to an op.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Last {
    Keep,
    Merge,
}

/// A shape that all of `views`, which have one shape, can take: neighbouring dimensions merge wherever all allow it.
pub(super) fn fold<const RANK: usize>(op: &'static str, views: &[Option<View>], last: Last) -> Result<[usize; RANK]> {
    let views = || views.iter().flatten();
    let shape = views().next().expect("an op has an operand").shape();
    let (mut folded, mut slot, mut dims) = ([1; RANK], RANK - 1, 0..shape.len());
    if last == Last::Keep {
        require!(!shape.is_empty(), Shape, op, "a scalar has no rows");
        (folded[RANK - 1], slot, dims.end) = (shape[dims.end - 1], RANK - 2, dims.end - 1);
    }
    let mut inner: Option<usize> = None;
    for dim in dims.rev().filter(|&dim| shape[dim] != 1) {
        let follows = |inner: usize| views().all(|view| view.strides()[dim] == view.strides()[inner] * shape[inner]);
        if !inner.is_none_or(follows) && !shape.contains(&0) {
            require!(slot > 0, Shape, op, "the strides of these {shape:?} views do not fold into {RANK} dimensions");
            slot -= 1;
        }
        folded[slot] *= shape[dim];
        inner = Some(dim);
    }
    Ok(folded)
}

/// The indices of the rows of a folded shape.
pub(super) fn rows<const RANK: usize>(shape: &[usize]) -> impl Iterator<Item = [usize; RANK]> + use<RANK> {
    let sizes: [usize; RANK] = std::array::from_fn(|dim| if dim < RANK - 1 { shape[dim] } else { 1 });
    (0..sizes.iter().product()).map(move |index| row(&sizes, index))
}

/// Where one of those rows starts.
pub(super) fn row<const RANK: usize>(shape: &[usize; RANK], mut index: usize) -> [usize; RANK] {
    let mut at = [0; RANK];
    for (place, size) in at.iter_mut().zip(shape).rev().skip(1) {
        (*place, index) = (index % size, index / size);
    }
    at
}

//! Bringing operands of any rank to the three dimensions that kernels index.

use crate::error::require;
use crate::{Result, View};

/// Whether the last dimension means something to an op.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Last {
    Keep,
    Merge,
}

/// A shape that all of `views`, which have one shape, can take: neighbouring dimensions merge wherever all allow it.
pub(super) fn fold(op: &'static str, views: &[Option<View>], last: Last) -> Result<[usize; 3]> {
    let views = || views.iter().flatten();
    let shape = views().next().expect("an op has an operand").shape();
    let (mut folded, mut slot, mut dims) = ([1; 3], 2, 0..shape.len());
    if last == Last::Keep {
        require!(!shape.is_empty(), Shape, op, "a scalar has no rows");
        (folded[2], slot, dims.end) = (shape[dims.end - 1], 1, dims.end - 1);
    }
    let mut inner: Option<usize> = None;
    for dim in dims.rev().filter(|&dim| shape[dim] != 1) {
        let follows = |inner: usize| views().all(|view| view.strides()[dim] == view.strides()[inner] * shape[inner]);
        if !inner.is_none_or(follows) && !shape.contains(&0) {
            require!(slot > 0, Shape, op, "the strides of these {shape:?} views do not fold into three dimensions");
            slot -= 1;
        }
        folded[slot] *= shape[dim];
        inner = Some(dim);
    }
    Ok(folded)
}

/// The indices of the rows of a folded shape.
pub(super) fn rows(shape: &[usize]) -> impl Iterator<Item = [usize; 3]> + use<> {
    let inner = shape[1];
    (0..shape[0]).flat_map(move |i| (0..inner).map(move |j| [i, j, 0]))
}

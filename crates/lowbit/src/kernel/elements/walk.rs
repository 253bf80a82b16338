//! One count through the elements of several operands, over as few dimensions as their strides allow.

use std::array::from_fn;
use std::ops::Range;

use crate::tensor::MAX_RANK;

/// A dimension's size, and each operand's stride along it.
pub(crate) type Dim<const N: usize> = (usize, [usize; N]);

/// It has at least one dimension, and they are kept fastest first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Walk<const N: usize> {
    rank: usize,
    dims: [Dim<N>; MAX_RANK],
}

/// The dimensions of operands of one shape, slowest first.
pub(crate) fn dims<const N: usize>(
    shape: &[usize],
    strides: [&[usize]; N],
) -> impl DoubleEndedIterator<Item = Dim<N>> + ExactSizeIterator + Clone {
    shape.iter().enumerate().map(move |(dim, &size)| (size, strides.map(|strides| strides[dim])))
}

impl<const N: usize> Walk<N> {
    /// In the order given, slowest first. Neighbouring dimensions merge wherever all operands allow it.
    pub fn new(dims: impl DoubleEndedIterator<Item = Dim<N>>) -> Self {
        let mut walk = Self { rank: 1, dims: [(1, [0; N]); MAX_RANK] };
        for (size, strides) in dims.rev().filter(|&(size, _)| size != 1) {
            let (inner, steps) = &mut walk.dims[walk.rank - 1];
            if *inner == 1 {
                (*inner, *steps) = (size, strides);
            } else if steps.map(|step| step * *inner) == strides {
                *inner *= size;
            } else {
                walk.dims[walk.rank] = (size, strides);
                walk.rank += 1;
            }
        }
        walk
    }

    /// In the order of the first operand's memory.
    pub fn sorted(dims: impl Iterator<Item = Dim<N>>) -> Self {
        let mut all = [(1, [0; N]); MAX_RANK];
        dims.enumerate().for_each(|(i, dim)| all[i] = dim);
        all.sort_by_key(|(_, strides)| std::cmp::Reverse(strides[0]));
        Self::new(all.into_iter())
    }

    /// The same order, for some of the operands.
    pub fn of<const M: usize>(&self, operands: [usize; M]) -> Walk<M> {
        Walk::new(self.dims().iter().rev().map(|&(size, strides)| (size, operands.map(|operand| strides[operand]))))
    }

    pub fn dims(&self) -> &[Dim<N>] {
        &self.dims[..self.rank]
    }

    /// The length of the fastest dimension.
    pub fn row_len(&self) -> usize {
        self.dims[0].0
    }

    /// The strides of the fastest dimension.
    pub fn steps(&self) -> [usize; N] {
        self.dims[0].1
    }

    pub fn count(&self) -> usize {
        self.dims().iter().map(|(size, _)| size).product()
    }

    /// Where each operand has the element with this number.
    #[inline]
    pub fn locate(&self, mut index: usize) -> [usize; N] {
        let mut at = [0; N];
        for &(size, strides) in self.dims() {
            let rest = if index < size { 0 } else { index / size };
            at = from_fn(|operand| at[operand] + (index - rest * size) * strides[operand]);
            index = rest;
        }
        at
    }

    /// Cuts a range of elements at the ends of rows: where each piece starts, and which part of the range it is.
    #[inline]
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = ([usize; N], Range<usize>)> {
        let mut done = 0;
        let mut room = self.row_len() - range.start % self.row_len().max(1);
        std::iter::from_fn(move || {
            let part = done..range.len().min(done + room);
            done = part.end;
            room = self.row_len();
            (!part.is_empty()).then(|| (self.locate(range.start + part.start), part))
        })
    }
}

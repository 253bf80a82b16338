//! Where a view's elements lie in its memory.
//!
//! A layout starts contiguous and changes only by the methods here. None of them leaves the memory that it began
//! with or lets two indices meet, which is what makes every op's accesses in bounds and its parallel writes disjoint.
//! The exceptions are `broadcast`, whose result is only ever read, and `strided`, which is written only if it
//! `is_disjoint`.

use std::ops::Range;

use crate::Result;
use crate::error::require;

pub(crate) const MAX_RANK: usize = 8;

/// A shape with strides and an offset, counted in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    offset: usize,
}

impl Layout {
    pub fn contiguous(op: &'static str, shape: &[usize]) -> Result<Self> {
        require!(shape.len() <= MAX_RANK, Shape, op, "rank {} is over the limit of {MAX_RANK}", shape.len());
        // With room for elements of 64 bytes, so that no count of bytes can overflow either.
        let bytes = shape.iter().try_fold(64isize, |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
        require!(bytes.is_some(), Shape, op, "the shape {shape:?} has too many elements");
        let mut layout = Self { rank: shape.len(), shape: [1; MAX_RANK], strides: [1; MAX_RANK], offset: 0 };
        let mut stride = 1;
        for (dim, &size) in shape.iter().enumerate().rev() {
            (layout.shape[dim], layout.strides[dim]) = (size, stride);
            stride *= size.max(1);
        }
        Ok(layout)
    }

    /// With another library's strides. Those that no step ever takes are left as a contiguous layout has them.
    pub fn strided(op: &'static str, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let mut layout = Self::contiguous(op, shape)?;
        require!(strides.len() == shape.len(), Shape, op, "the shape {shape:?} cannot have the strides {strides:?}");
        let mut reach = 0usize;
        let is_empty = layout.count() == 0;
        for (dim, (&size, &stride)) in shape.iter().zip(strides).enumerate().filter(|(_, (size, _))| **size > 1) {
            if !is_empty {
                layout.strides[dim] = stride;
                reach = reach.saturating_add(size.saturating_mul(stride));
            }
        }
        require!(reach <= isize::MAX as usize / 64, Shape, op, "the strides {strides:?} reach past any memory");
        Ok(layout)
    }

    /// Whether each dimension steps over all that the finer ones span, so that no two indices meet.
    pub fn is_disjoint(&self) -> bool {
        let dims = || (0..self.rank).filter(|&dim| self.shape[dim] > 1);
        dims().all(|dim| {
            let finer = dims().filter(|&other| other != dim && self.strides[other] <= self.strides[dim]);
            finer.map(|other| (self.shape[other] - 1) * self.strides[other]).sum::<usize>() < self.strides[dim]
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn offset(&self) -> usize {
        if self.count() == 0 { 0 } else { self.offset }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// From the first element to just past the last.
    pub fn span(&self) -> Range<usize> {
        if self.count() == 0 {
            return 0..0;
        }
        let last: usize = self.shape().iter().zip(self.strides()).map(|(size, stride)| (size - 1) * stride).sum();
        self.offset..self.offset + last + 1
    }

    /// The stretches of neighbouring elements, in row-major order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut outer = self.rank;
        let mut length = 1;
        while outer > 0 && (self.shape[outer - 1] == 1 || self.strides[outer - 1] == length) {
            outer -= 1;
            length *= self.shape[outer];
        }
        (0..self.count().checked_div(length).unwrap_or(0)).map(move |mut index| {
            let mut start = self.offset;
            for dim in (0..outer).rev() {
                start += index % self.shape[dim] * self.strides[dim];
                index /= self.shape[dim];
            }
            start..start + length
        })
    }

    fn require_dim(&self, op: &'static str, dim: usize) -> Result<()> {
        require!(dim < self.rank, Shape, op, "the shape {:?} has no dimension {dim}", self.shape());
        Ok(())
    }

    pub fn narrow(mut self, op: &'static str, dim: usize, range: Range<usize>) -> Result<Self> {
        self.require_dim(op, dim)?;
        let fits = range.start <= range.end && range.end <= self.shape[dim];
        require!(fits, Shape, op, "{range:?} is outside dimension {dim} of the shape {:?}", self.shape());
        self.offset += range.start * self.strides[dim];
        self.shape[dim] = range.len();
        Ok(self)
    }

    pub fn select(self, dim: usize, index: usize) -> Result<Self> {
        let mut layout = self.narrow("select", dim, index.min(usize::MAX - 1)..index.saturating_add(1))?;
        layout.shape.copy_within(dim + 1.., dim);
        layout.strides.copy_within(dim + 1.., dim);
        layout.rank -= 1;
        Ok(layout)
    }

    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        self.require_dim("transpose", a.max(b))?;
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let fits = order.len() == self.rank && (0..self.rank).all(|dim| order.contains(&dim));
        require!(fits, Shape, "permute", "{order:?} is no order of the dimensions of {:?}", self.shape());
        let mut new = self;
        for (to, &from) in order.iter().enumerate() {
            (new.shape[to], new.strides[to]) = (self.shape[from], self.strides[from]);
        }
        Ok(new)
    }

    /// The same elements in the same order under another shape, if strides can say that.
    pub fn reshape(self, op: &'static str, shape: &[usize]) -> Result<Self> {
        let mut new = Self { offset: self.offset, ..Self::contiguous(op, shape)? };
        require!(new.count() == self.count(), Shape, op, "the shape {:?} cannot become {shape:?}", self.shape());
        if self.count() == 0 {
            return Ok(new);
        }
        // From the inside out, each new dimension takes its share of an evenly spaced stretch of old ones.
        let mut old = self.shape().iter().zip(self.strides()).rev().filter(|(size, _)| **size > 1);
        let (mut left, mut stride) = (1, 1);
        for dim in (0..new.rank).rev() {
            while left % new.shape[dim] != 0 {
                let (&size, &outer) = old.next().expect("the counts are equal");
                if left == 1 {
                    stride = outer;
                }
                let from = self.shape();
                let strides = self.strides();
                require!(
                    outer == stride * left,
                    Shape,
                    op,
                    "{from:?} with strides {strides:?} is no view of {shape:?}"
                );
                left *= size;
            }
            new.strides[dim] = stride;
            stride *= new.shape[dim];
            left /= new.shape[dim];
        }
        Ok(new)
    }

    /// Lines the dimensions up with the last of `shape`, and repeats those that are missing or of size one.
    pub fn broadcast(self, op: &'static str, shape: &[usize]) -> Result<Self> {
        let mut new = Self { offset: self.offset, strides: [0; MAX_RANK], ..Self::contiguous(op, shape)? };
        let fits = self.shape().iter().rev().zip(shape.iter().rev()).all(|(from, to)| from == to || *from == 1);
        require!(fits && self.rank <= new.rank, Shape, op, "{:?} does not broadcast to {shape:?}", self.shape());
        for (from, to) in (new.rank - self.rank..new.rank).enumerate() {
            new.strides[to] = if self.shape[from] == shape[to] { self.strides[from] } else { 0 };
        }
        Ok(new)
    }

    /// With each element cut into `units`, which are a new last dimension.
    pub fn split_elements(self, op: &'static str, units: usize) -> Result<Self> {
        let mut new = Self { offset: self.offset * units, ..Self::contiguous(op, &[self.shape(), &[units]].concat())? };
        new.strides.iter_mut().zip(self.strides()).for_each(|(new, stride)| *new = stride * units);
        Ok(new)
    }

    /// As a matrix whose rows are the last dimension.
    pub fn rows(self, op: &'static str) -> Result<Self> {
        require!(self.rank > 0, Shape, op, "a scalar has no rows");
        let (leading, last) = self.shape().split_at(self.rank - 1);
        self.reshape(op, &[leading.iter().product(), last[0]])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn elements(layout: &Layout) -> Vec<usize> {
        layout.runs().flatten().collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn views_stay_inside_and_never_overlap(
            shape in prop::collection::vec(0..7usize, 0..5),
            steps in prop::collection::vec((0..5, 0..5usize, 0..5usize, 0..7usize), 0..8),
        ) {
            let mut layout = Layout::contiguous("test", &shape).unwrap();
            let count = layout.count();
            for (kind, a, b, c) in steps {
                let next = match kind {
                    0 => layout.narrow("test", a, b..c),
                    1 => layout.select(a, b),
                    2 => layout.transpose(a, b),
                    4 => layout.permute(&[a, b, c][..layout.rank.min(3)]),
                    _ => layout.reshape("test", &[b, layout.count() / (b * c).max(1), c]),
                };
                let Ok(next) = next else { continue };
                if kind == 3 {
                    prop_assert_eq!(elements(&next), elements(&layout));
                }
                layout = next;
                let mut seen = elements(&layout);
                prop_assert!(seen.iter().all(|at| layout.span().contains(at)) && layout.span().end <= count);
                seen.sort_unstable();
                seen.dedup();
                prop_assert_eq!(seen.len(), layout.count());
            }
        }

        #[test]
        fn strides_that_count_as_disjoint_are(dims in prop::collection::vec((0..4usize, 0..12usize), 0..4)) {
            let (shape, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
            let layout = Layout::strided("test", &shape, &strides).unwrap();
            let distinct: std::collections::HashSet<_> = elements(&layout).into_iter().collect();
            prop_assert!(distinct.iter().all(|at| layout.span().contains(at)));
            prop_assert!(!layout.is_disjoint() || distinct.len() == layout.count());
        }
    }

    #[test]
    fn a_narrowed_row_splits_but_does_not_merge() {
        let layout = Layout::contiguous("test", &[3, 10]).unwrap().narrow("test", 1, 2..8).unwrap();
        assert_eq!(layout.reshape("test", &[3, 2, 3]).unwrap().strides(), [10, 3, 1]);
        assert!(layout.reshape("test", &[18]).is_err());
    }

    #[test]
    fn dimensions_are_reordered_and_repeated() {
        let layout = Layout::contiguous("test", &[2, 1, 3]).unwrap();
        assert_eq!(elements(&layout.permute(&[2, 0, 1]).unwrap()), [0, 3, 1, 4, 2, 5]);
        assert!(layout.permute(&[0, 0, 1]).is_err() && layout.permute(&[1, 0]).is_err());
        let repeated = layout.broadcast("test", &[2, 2, 2, 3]).unwrap();
        assert_eq!(elements(&repeated), [0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5].repeat(2));
        for shape in [&[2, 3][..], &[4, 1, 3], &[1 << 60, 2, 1, 3]] {
            assert!(layout.broadcast("test", shape).is_err());
        }
    }

    #[test]
    fn absurd_shapes_are_refused() {
        assert!(Layout::contiguous("test", &[1; 9]).unwrap_err().to_string().contains("rank 9"));
        assert!(Layout::contiguous("test", &[1 << 40, 1 << 40]).unwrap_err().to_string().contains("too many"));
    }
}

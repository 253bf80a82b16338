//! One row's dot products with a block of keys or values. Lanes are channels.

use std::ops::Range;

use crate::cpu::simd::Simd;

/// The weight of a key that a row does not see, whose value must not be touched. No exponential gives it.
pub(super) const UNSEEN: f32 = -0.0;

/// Lines of f32, each a whole number of vectors.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub values: &'a [f32],
    /// From one line to the next.
    pub stride: usize,
    /// The key of the first line.
    pub first: usize,
}

impl<'a> Block<'a> {
    #[inline(always)]
    fn line(self, key: usize, channels: Range<usize>) -> &'a [f32] {
        &self.values[(key - self.first) * self.stride + channels.start..][..channels.len()]
    }

    /// Prefetches the memory that a line would have, whether or not the block reaches so far.
    #[inline(always)]
    fn prefetch<S: Simd>(self, simd: S, key: usize, channels: Range<usize>) {
        let line = self.values.as_ptr().wrapping_add(key.wrapping_sub(self.first).wrapping_mul(self.stride));
        for channel in channels.step_by(16) {
            simd.prefetch(line.wrapping_add(channel).cast());
        }
    }

    /// The query's dot product with each of `keys`. `scores` has room for their number rounded up to eight. The same lines
    /// of `next` are prefetched on the way.
    #[inline(always)]
    pub fn score<S: Simd>(self, simd: S, query: &[f32], keys: Range<usize>, scores: &mut [f32], next: Option<Self>) {
        for (start, scores) in keys.clone().step_by(8).zip(scores.as_chunks_mut::<8>().0) {
            let mut lines = [query; 8];
            let mut acc = [simd.float(0.0); 8];
            for (i, line) in lines.iter_mut().enumerate() {
                *line = self.line((start + i).min(keys.end - 1), 0..query.len());
                if let Some(next) = next {
                    next.prefetch(simd, start + i, 0..query.len());
                }
            }
            for at in (0..query.len() / S::LANES).map(|vector| vector * S::LANES) {
                let query = simd.load(&query[at..]);
                for i in 0..8 {
                    acc[i] = simd.mul_add(query, simd.load(&lines[i][at..]), acc[i]);
                }
            }
            *scores = simd.totals(acc);
        }
    }

    /// `acc = acc * rescale + Σ weight * value`, over the keys from `first` on.
    #[inline(always)]
    pub fn weigh<S: Simd>(self, simd: S, terms: Terms, acc: &mut [f32], next: Option<Self>) {
        let mut at = 0;
        while at < acc.len() {
            at += match (acc.len() - at) / S::LANES {
                8.. => self.weigh_part::<S, 8>(simd, terms, at, acc, next),
                4.. => self.weigh_part::<S, 4>(simd, terms, at, acc, next),
                2.. => self.weigh_part::<S, 2>(simd, terms, at, acc, next),
                _ => self.weigh_part::<S, 1>(simd, terms, at, acc, next),
            };
        }
    }

    /// Takes `N` vectors from channel `at` on, and gives their length.
    #[inline(always)]
    fn weigh_part<S: Simd, const N: usize>(
        self,
        simd: S,
        Terms { first, weights, rescale }: Terms,
        at: usize,
        acc: &mut [f32],
        next: Option<Self>,
    ) -> usize {
        let mut partial = [simd.float(0.0); N];
        let len = N * S::LANES;
        for (key, &weight) in (first..).zip(weights) {
            if let Some(next) = next {
                next.prefetch(simd, key, at..at + len);
            }
            if weight.to_bits() != UNSEEN.to_bits() {
                let line = &self.line(key, at..at + len)[..len];
                for i in 0..N {
                    partial[i] = simd.mul_add(simd.float(weight), simd.load(&line[i * S::LANES..]), partial[i]);
                }
            }
        }
        for (partial, acc) in partial.into_iter().zip(acc[at..].chunks_exact_mut(S::LANES)) {
            simd.store(simd.mul_add(simd.load(acc), simd.float(rescale), partial), acc);
        }
        len
    }
}

/// What a block adds to a row.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    /// The key of the first weight.
    pub first: usize,
    pub weights: &'a [f32],
    /// What the row's accumulators are multiplied by.
    pub rescale: f32,
}

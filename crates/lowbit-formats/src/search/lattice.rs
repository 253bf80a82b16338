//! The search for points of a grid.
//!
//! At scale `s`, point `g` leaves a run `x` the error `Σw·x² + s²·Σw·g² − 2s·Σw·g·x`. Two sums, which do not depend on
//! the scale, thus give a point's error at every scale. One vectorised pass over the whole grid finds a run's best
//! point at each of a few trial scales, and the scales are then chosen among those short lists alone.

use std::array;

use super::{Best, Block, Target, inverse, round_scale_up, round_within};
use crate::codec::MAX_BLOCK;

const TRIALS: usize = 6;

/// Where the signs of values are kept.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Signs {
    InPoints,
    /// A bit for each value.
    Free,
    /// Seven bits for eight values, of which an even number must be negative.
    Even,
}

/// The two sums of one point and one run, or their totals over a group.
#[derive(Clone, Copy, Default)]
struct Sums {
    norm: f32,
    dot: f32,
}

impl Sums {
    #[inline(always)]
    fn of<const DIM: usize>(
        columns: &[&[f32]; DIM],
        point: usize,
        weights: &[f32; DIM],
        weighted: &[f32; DIM],
    ) -> Self {
        let mut sums = Self { norm: -0.0, dot: -0.0 };
        for i in 0..DIM {
            let coordinate = columns[i][point];
            sums.norm += weights[i] * coordinate * coordinate;
            sums.dot += weighted[i] * coordinate;
        }
        sums
    }

    /// Less the term that no choice changes.
    #[inline(always)]
    fn error(self, scale: f32) -> f32 {
        scale * (scale * self.norm - 2.0 * self.dot)
    }

    #[inline(always)]
    fn best_scale(self) -> f32 {
        self.dot.max(0.0) * inverse(self.norm)
    }
}

/// A run's best point at each trial scale.
type ShortList = [(u16, Sums); TRIALS];

#[inline(always)]
fn best_at(list: &ShortList, scale: f32) -> (u16, Sums) {
    let mut best = Best::or(list[0]);
    list.iter().for_each(|&entry| best.offer(entry.1.error(scale), entry));
    best.choice
}

#[inline(always)]
fn total(sums: impl Iterator<Item = Sums>) -> Sums {
    sums.fold(Sums::default(), |a, b| Sums { norm: a.norm + b.norm, dot: a.dot + b.dot })
}

/// Points of `DIM` coordinates.
pub(crate) struct Grid<const DIM: usize> {
    /// A list for each coordinate, so that a pass over the points vectorises.
    columns: [Vec<f32>; DIM],
    root_mean_square: f32,
    peak: f32,
}

impl<const DIM: usize> Grid<DIM> {
    /// `points` are a power of two in number.
    pub fn new(points: &[[i8; DIM]]) -> Self {
        let all = || points.as_flattened().iter().map(|&x| f32::from(x));
        Self {
            columns: array::from_fn(|i| all().skip(i).step_by(DIM).collect()),
            root_mean_square: (all().map(|x| x * x).sum::<f32>() / all().len() as f32).sqrt(),
            peak: all().fold(0.0, f32::max),
        }
    }

    /// Fills in a block whose groups of `LEN` have the scale `block.scale · unit · (2n + 1)`, for an n below `steps`.
    /// The grid is cut into `PARTS`, and all the points of a group come from one of them.
    #[inline(always)]
    pub fn search<const LEN: usize, const PARTS: usize>(
        &self,
        target: Target,
        signs: Signs,
        steps: u8,
        unit: f32,
        block: &mut Block,
    ) {
        // With a peak of one, no sum overflows.
        let peak = target.peak().abs();
        let mut values: [f32; MAX_BLOCK] = array::from_fn(|i| target.values[i] * inverse(peak));
        take_signs(&mut values, target.weights, signs, &mut block.signs);

        let runs = LEN / DIM;
        let part_len = self.columns[0].len() / PARTS;
        let mut lists = [[ShortList::default(); MAX_BLOCK / 4]; PARTS];
        let mut scales = [0.0; 16];
        for (j, group) in (Target { values: &values, ..target }).groups(LEN).enumerate() {
            let trials = self.trial_scales(group);
            let mut best = Best::or(0.0);
            for (part, lists) in lists.iter_mut().enumerate() {
                let lists = &mut lists[j * runs..][..runs];
                for (list, run) in lists.iter_mut().zip(group.groups(DIM)) {
                    *list = self.short_list(part * part_len, part_len, run, trials);
                }
                for trial in 0..TRIALS {
                    let sums = total(lists.iter().map(|list| list[trial].1));
                    best.offer(sums.error(sums.best_scale()), sums.best_scale());
                }
            }
            scales[j] = best.choice;
        }

        // Gives each group its best odd multiple of `base` and its points, and returns their sums in units of `base`.
        let assign = |base: f32, block: &mut Block| {
            total((0..MAX_BLOCK / LEN).map(|j| {
                let mut best = Best::or((0, 0.0, Sums::default()));
                for (part, lists) in lists.iter().enumerate() {
                    for nudge in [-1.0, 0.0] {
                        let n = round_within(0.5 * scales[j] * inverse(base) + nudge, 0.0, f32::from(steps - 1));
                        let scale = base * (2.0 * n + 1.0);
                        let sums = total(lists[j * runs..][..runs].iter().map(|list| best_at(list, scale).1));
                        best.offer(sums.error(scale), (part, n, sums));
                    }
                }
                let (part, n, Sums { norm, dot }) = best.choice;
                let odd = 2.0 * n + 1.0;
                block.scale_steps[j] = n as i8;
                (j * runs..).take(runs).for_each(|run| block.points[run] = best_at(&lists[part][run], base * odd).0);
                Sums { norm: odd * odd * norm, dot: odd * dot }
            }))
        };
        let tightest = scales.into_iter().fold(0.0, f32::max) / f32::from(2 * steps - 1);
        let mut best = Best::or(tightest);
        for stretch in [1.0, 0.96, 1.04] {
            let sums = assign(tightest * stretch, block);
            best.offer(sums.error(sums.best_scale()), sums.best_scale());
        }
        block.scale = round_scale_up(best.choice * peak / unit);
        assign(block.scale * unit * inverse(peak), block);
    }

    /// Scales from below the one that matches the group's energy up to one that reaches its peak. The last is far
    /// above, for a group that a larger neighbour forces onto too large a scale.
    #[inline(always)]
    fn trial_scales(&self, group: Target) -> [f32; TRIALS] {
        let [energy, weight] = group.sums(|value| [value * value, 1.0]);
        let matched = (energy / weight).sqrt().max(1e-6) / self.root_mean_square;
        let low = 0.8 * matched;
        let high = (1.25 * matched).max(group.peak().abs() / self.peak);
        array::from_fn(
            |i| if i == TRIALS - 1 { 4.0 * high } else { low + (high - low) * i as f32 / (TRIALS - 2) as f32 },
        )
    }

    #[inline(always)]
    fn short_list(&self, first: usize, len: usize, run: Target, scales: [f32; TRIALS]) -> ShortList {
        let columns: [&[f32]; DIM] = array::from_fn(|i| &self.columns[i][first..][..len]);
        let weights: [f32; DIM] = array::from_fn(|i| run.weights[i]);
        let weighted: [f32; DIM] = array::from_fn(|i| run.weights[i] * run.values[i]);
        let energy: f32 = (0..DIM).map(|i| weighted[i] * run.values[i]).sum();

        // With the constant term an error is not negative, so its bits order as an integer's. The point's number rides
        // in the lowest of them, and one minimum finds both.
        let terms = scales.map(|scale| (0.5 * scale, 0.5 * energy / scale));
        let mask = len as i32 - 1;
        let mut least = [i32::MAX; TRIALS];
        for point in 0..len {
            let Sums { norm, dot } = Sums::of(&columns, point, &weights, &weighted);
            for (least, (half_scale, constant)) in least.iter_mut().zip(terms) {
                let error = half_scale * norm - dot + constant;
                *least = (error.to_bits() as i32 & !mask | point as i32).min(*least);
            }
        }
        least
            .map(|key| (key & mask) as usize)
            .map(|point| ((first + point) as u16, Sums::of(&columns, point, &weights, &weighted)))
    }
}

/// Moves the signs of `values` into `bits`. Where their number must be even and is not, the value that costs least is
/// given the wrong sign, and so stays negative.
#[inline(always)]
fn take_signs(values: &mut [f32], weights: &[f32], signs: Signs, bits: &mut [u8]) {
    if signs == Signs::InPoints {
        return;
    }
    for ((values, weights), bits) in values.chunks_exact_mut(8).zip(weights.chunks_exact(8)).zip(bits) {
        let mut cheapest = Best::or(0);
        for (i, (value, weight)) in values.iter_mut().zip(weights).enumerate() {
            *bits |= u8::from(*value < 0.0) << i;
            *value = value.abs();
            cheapest.offer(weight * *value, i);
        }
        if signs == Signs::Even && bits.count_ones() % 2 == 1 {
            *bits ^= 1 << cheapest.choice;
            values[cheapest.choice] *= -1.0;
        }
    }
}

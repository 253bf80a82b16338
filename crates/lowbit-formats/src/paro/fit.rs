//! Choosing a rotation from weights, with no training.
//!
//! Rounding adds about the same noise to every weight of a row's group, in proportion to the group's range, and each
//! channel passes that on in proportion to its scaled activations. The scales give the least product of the two energies.
//! The rotations keep both energies and narrow the range: each lowers its two columns' fourth powers as far as it can.

use half::f16;
use rayon::prelude::*;

use super::{GROUP, Givens, MAX_ROUNDS, RotationData};
use crate::TensorData;
use crate::codec::{MAX_BLOCK, vectorised};
use crate::error::{Result, ensure};
use crate::importance::Importance;

/// The most rows that are looked at.
const SAMPLE: usize = 4096;
/// The partners that each channel tries in a round. Over all the rounds it tries every other.
const PARTNERS: usize = GROUP / MAX_ROUNDS;
/// The furthest that a scale lies from its group's mean, so that f16 activations stay in range.
const SCALE_LIMIT: f32 = 16.0;
const LANES: usize = 8;

/// The relative importance of each column, over all of a stack's matrices.
pub(super) fn column_importance(weight: TensorData, importance: Option<&[f32]>) -> Result<Vec<f32>> {
    let k = weight.shape().last().copied().unwrap_or(1);
    let Some(importance) = importance else { return Ok(vec![1.0; k]) };
    let weights = Importance::new(weight.shape(), importance).map_err(|error| error.in_tensor(weight.name()))?.weights;
    let mean = |column| weights.iter().skip(column).step_by(k).sum::<f32>() / (weights.len() / k) as f32;
    Ok((0..k).map(mean).collect())
}

impl RotationData {
    /// One of 8 rounds that suits all these weights, of one K. Its numbers are exact in f16.
    ///
    /// `importance` is as in [`TensorData::encode_with_importance`], for the first of them.
    pub fn fit(weights: &[TensorData], importance: Option<&[f32]>) -> Result<Self> {
        let k = weights.first().and_then(|weight| weight.shape().last()).copied().unwrap_or(0);
        let fits = k > 0 && k % GROUP == 0 && weights.iter().all(|weight| weight.shape().last() == Some(&k));
        ensure!(fits, "a rotation needs one K that {GROUP} divides, unlike {weights:?}");
        let joined = Vec::from_iter(weights.iter().map(TensorData::joined));
        let weights = &Vec::from_iter(
            weights.iter().zip(&joined).map(|(&own, joined)| joined.as_ref().map_or(own, |it| it.data())),
        );
        let importance = column_importance(weights[0], importance)?;
        let fit_group = |(group, importance)| {
            let mut columns = sample(weights, k, group);
            let scales = choose_scales(&mut columns, importance);
            level_rows(&mut columns);
            (scales, Vec::from_iter((0..MAX_ROUNDS).map(|round| choose_round(&mut columns, round))))
        };
        let groups: Vec<_> = importance.par_chunks(GROUP).enumerate().map(fit_group).collect();
        let scales = Vec::from_iter(groups.iter().flat_map(|(scales, _)| scales).copied());
        let rotations = (0..MAX_ROUNDS).flat_map(|round| groups.iter().flat_map(move |(_, rounds)| &rounds[round]));
        let (pairs, angles): (Vec<_>, Vec<_>) =
            rotations.map(|&(pair, angle)| (pair.map(|at| at as i16), angle)).unzip();
        Self::new(&scales, pairs.as_flattened(), &angles)
    }
}

/// A group's columns in evenly spread rows, filled up to whole vectors with zeros. What is not finite counts as zero.
fn sample(weights: &[TensorData], k: usize, group: usize) -> Vec<Vec<f32>> {
    let rows = weights.iter().flat_map(|weight| {
        let format = weight.format();
        weight.bytes().chunks(k / format.block_len() * format.block_bytes()).map(move |row| (format, row))
    });
    let mut columns = vec![Vec::new(); GROUP];
    // An odd step meets every place in a head.
    for (format, row) in rows.clone().step_by(rows.count().div_ceil(SAMPLE) | 1) {
        let len = format.block_len().max(GROUP);
        let mut values = [0.0; MAX_BLOCK];
        let bytes = len / format.block_len() * format.block_bytes();
        format.decode_blocks(&row[group * GROUP / len * bytes..][..bytes], &mut values[..len]);
        for (column, &value) in columns.iter_mut().zip(&values[group * GROUP % len..]) {
            column.push(if value.is_finite() { value } else { 0.0 });
        }
    }
    columns.iter_mut().for_each(|column| column.resize(column.len().next_multiple_of(LANES), 0.0));
    columns
}

/// Divides the columns by the scales that it gives.
fn choose_scales(columns: &mut [Vec<f32>], importance: &[f32]) -> Vec<f32> {
    let energies =
        Vec::from_iter(columns.iter().map(|column| column.iter().map(|&w| f64::from(w).powi(2)).sum::<f64>()));
    let floor = energies.iter().sum::<f64>() * 1e-6 + f64::MIN_POSITIVE;
    let logs = Vec::from_iter(energies.iter().zip(importance).map(|(w, &x)| ((w + floor) / f64::from(x)).ln() / 4.0));
    let mean = logs.iter().sum::<f64>() / GROUP as f64;
    let scale = |(column, log): (&mut Vec<f32>, &f64)| {
        let scale = f16::from_f32(((log - mean).exp() as f32).clamp(SCALE_LIMIT.recip(), SCALE_LIMIT)).to_f32();
        column.iter_mut().for_each(|weight| *weight /= scale);
        scale
    };
    columns.iter_mut().zip(&logs).map(scale).collect()
}

/// Makes each row's fourth powers count as its squared range does: in proportion to its energy, not to the square of that.
fn level_rows(columns: &mut [Vec<f32>]) {
    let energy = |row: usize| columns.iter().map(|column| f64::from(column[row]).powi(2)).sum::<f64>();
    let energies = Vec::from_iter((0..columns[0].len()).map(energy));
    let total: f64 = energies.iter().sum();
    let factor = |energy: &f64| if *energy > 0.0 { (energy * total).powf(-0.25) } else { 0.0 };
    let factors = Vec::from_iter(energies.iter().map(factor));
    for column in columns {
        column.iter_mut().zip(&factors).for_each(|(weight, factor)| *weight = (f64::from(*weight) * factor) as f32);
    }
}

/// One round's pairs and angles, which it applies. The pairs that gain most are taken first.
fn choose_round(columns: &mut [Vec<f32>], round: usize) -> Vec<([usize; 2], f32)> {
    let masks = (0..PARTNERS).map(|i| i * MAX_ROUNDS + (round + i) % MAX_ROUNDS);
    let pairs = masks.flat_map(|mask| (0..GROUP).map(move |i| [i, i ^ mask])).filter(|[i, j]| i < j);
    let mut offers = Vec::from_iter(pairs.map(|pair @ [i, j]| (pair, best_rotation(&columns[i], &columns[j]))));
    offers.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
    let mut is_free = [true; GROUP];
    let mut rotations = Vec::new();
    for (pair @ [i, j], (_, angle)) in offers {
        if is_free[i] && is_free[j] {
            (is_free[i], is_free[j]) = (false, false);
            rotations.push((pair, angle));
        }
    }
    let rest = Vec::from_iter((0..GROUP).filter(|&channel| is_free[channel]));
    rotations.extend(rest.as_chunks().0.iter().map(|&pair @ [i, j]| (pair, best_rotation(&columns[i], &columns[j]).1)));
    for &(pair, angle) in &rotations {
        let givens = Givens::new([0; 2], angle);
        let [a, b] = columns.get_disjoint_mut(pair).expect("the two differ");
        a.iter_mut().zip(b).for_each(|(a, b)| [*a, *b] = givens.apply([*a, *b]));
    }
    rotations
}

/// How much of `Σ a⁴ + b⁴` a rotation can take away, and its angle.
///
/// With `S = Σ (a + ib)⁴`, that sum after a rotation by θ is a constant and a quarter of the real part of `S e^(−4iθ)`.
fn best_rotation(a: &[f32], b: &[f32]) -> (f32, f32) {
    let sums = vectorised(
        #[inline(always)]
        || {
            let mut sums = [[0.0; LANES]; 2];
            for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
                for lane in 0..LANES {
                    let real = a[lane] * a[lane] - b[lane] * b[lane];
                    let imaginary = 2.0 * a[lane] * b[lane];
                    sums[0][lane] += real * real - imaginary * imaginary;
                    sums[1][lane] += 2.0 * real * imaginary;
                }
            }
            sums
        },
    );
    let [real, imaginary] = std::hint::black_box(sums).map(|lanes| lanes.iter().sum::<f32>());
    let gain = (real + real.hypot(imaginary)) / 4.0;
    let angle = (-imaginary).atan2(-real) / 4.0;
    (gain, f16::from_f32(angle).to_f32())
}

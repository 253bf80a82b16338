//! Searches for `scale · code`.
//!
//! The error is jagged in the scale, so no descent finds its least. Each trial instead puts the group's peak at
//! another place among the codes, rounds the values, and fits the scale to those codes by least squares.

use super::levels::Levels;
use super::{Best, Block, Target, inverse, round_scale_up, round_within};

/// Rounds to eleven significant bits, at any magnitude.
#[inline(always)]
fn to_f16_precision(scale: f32) -> f32 {
    f32::from_bits(scale.to_bits().wrapping_add(0x1000) & !0x1FFF)
}

/// The best scale for a group.
#[inline(always)]
fn fit<L: Levels>(group: Target, peak: f32) -> f32 {
    let mut best = Best::or(peak / L::PEAK);
    if L::SWEEPS.is_empty() {
        return best.choice;
    }
    for &(first, step, count) in [(L::PEAK, 0.0, 1)].iter().chain(L::SWEEPS) {
        for i in 0..count {
            let scale = peak / (first + step * f32::from(i));
            let to_code = inverse(scale);
            // Sums of what rounding loses, not of the values: the error is then no difference of large numbers.
            let [lost_lost, lost_code, code_code] = group.sums(|value| {
                let code = L::nearest(value * to_code);
                let lost = value - scale * code;
                [lost * lost, lost * code, code * code]
            });
            // A trial is charged for what storing its scale loses, which decides among those that fit almost exactly.
            let change = to_f16_precision(scale + lost_code * inverse(code_code)) - scale;
            best.offer((lost_lost - change * (2.0 * lost_code - change * code_code)).abs(), scale + change);
        }
    }
    best.choice
}

/// Picks the candidate whose `scale` gives the least error, and stores its codes.
#[inline(always)]
pub(crate) fn pick<L: Levels, T: Copy + Default>(
    group: Target,
    candidates: impl Iterator<Item = T> + Clone,
    scale: impl Fn(T) -> f32,
    codes: &mut [i8],
) -> T {
    let mut best = Best::or(candidates.clone().next().unwrap_or_default());
    for candidate in candidates {
        let (scale, to_code) = (scale(candidate), inverse(scale(candidate)));
        let [error] = group.sums(|value| [(value - scale * L::nearest(value * to_code)).powi(2)]);
        best.offer(error, candidate);
    }
    let to_code = inverse(scale(best.choice));
    group.write_codes(codes, |value| L::nearest(value * to_code));
    best.choice
}

/// A block with one f16 scale.
#[inline(always)]
pub(crate) fn one_scale<L: Levels>(target: Target, block: &mut Block) {
    let peak = target.peak();
    let scales = [peak / L::PEAK, fit::<L>(target, peak)].map(round_scale_up);
    block.scale = pick::<L, _>(target, scales.into_iter(), |scale| scale, &mut block.codes);
}

/// A block whose groups of `LEN` have a scale of `-limit..limit` steps.
#[inline(always)]
pub(crate) fn stepped<L: Levels, const LEN: usize>(target: Target, limit: f32, block: &mut Block) {
    let mut scales = [0.0; 16];
    for (scale, group) in scales.iter_mut().zip(target.groups(LEN)) {
        *scale = fit::<L>(group, group.peak());
    }
    let unit = round_scale_up(Target { values: &scales, weights: &[] }.peak() / -limit);
    block.scale = unit;
    for (j, group) in target.groups(LEN).enumerate() {
        let steps = [0.0, -1.0, 1.0].map(|by| round_within(scales[j] * inverse(unit) + by, -limit, limit - 1.0));
        let codes = &mut block.codes[j * LEN..];
        block.scale_steps[j] = pick::<L, _>(group, steps.into_iter(), |steps| unit * steps, codes) as i8;
    }
}

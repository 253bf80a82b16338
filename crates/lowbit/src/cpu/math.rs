//! Functions of one number with no branch, table or call, so that a loop over them becomes vector code.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};
use std::f64::consts::TAU;

/// Adding this to a small number rounds it to the nearest even integer, which is then the low bits of the sum.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

/// The lowest power comes first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for i in (0..N - 1).rev() {
        sum = sum * x + coefficients[i];
    }
    sum
}

/// Within 4e-7 of eˣ, relatively. It is zero below −87.7 and infinite above 88.4, where f32 is about to end.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // The first part of ln 2 has few enough bits for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-88.0, 89.0);
    let shifted = x * LOG2_E + (ROUNDER + 127.0);
    let whole = shifted - (ROUNDER + 127.0);
    let rest = x - whole * LN_2[0] - whole * LN_2[1];
    let series = polynomial(rest, [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0]);
    series * f32::from_bits(shifted.to_bits() << 23)
}

/// `x` times the sigmoid of `gate`.
#[inline(always)]
pub(crate) fn gated(x: f32, gate: f32) -> f32 {
    x / (1.0 + exp(-gate))
}

/// GELU with the tanh approximation, where (1 + tanh u) / 2 is the sigmoid of 2u.
#[inline(always)]
pub(crate) fn gelu_tanh(x: f32) -> f32 {
    gated(x, SQRT_2 * FRAC_2_SQRT_PI * x * (1.0 + 0.044715 * x * x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let near = x * polynomial(x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
    let decay = exp(-2.0 * x.abs());
    if x.abs() < 0.25 { near } else { ((1.0 - decay) / (1.0 + decay)).copysign(x) }
}

/// 1 − erf x. The polynomial is a least-squares fit of `erfc(z) · exp(z²) / t`, for z from 0 to 9.5.
#[inline(always)]
pub(crate) fn erfc(x: f32) -> f32 {
    const FIT: [f32; 9] = [
        0.28208324,
        0.28243786,
        0.24259995,
        0.20486678,
        -0.032194782,
        0.28671566,
        -0.4952148,
        0.28864753,
        -0.059941493,
    ];
    let t = 2.0 / (2.0 + x.abs());
    let tail = t * polynomial(t, FIT) * exp(-x * x);
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// The sine and the cosine of an angle in whole turns.
#[inline(always)]
pub(crate) fn sin_cos(turns: f64) -> (f32, f32) {
    /// For up to a quarter of a turn.
    #[inline(always)]
    fn sine(turns: f64) -> f32 {
        let angle = TAU * turns;
        let mut series = 1.0;
        for n in [12.0, 10.0, 8.0, 6.0, 4.0, 2.0] {
            series = 1.0 - series * (angle * angle) * (1.0 / (n * (n + 1.0)));
        }
        (angle * series) as f32
    }
    let turns = turns - turns.round_ties_even();
    let from_quarter = 0.25 - turns.abs();
    (sine((0.25 - from_quarter.abs()).copysign(turns)), sine(from_quarter))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sweep(from: f32, to: f32) -> impl Iterator<Item = f32> {
        (0..=100_003).map(move |i| from + (to - from) * (i as f32 / 100_003.0))
    }

    #[test]
    fn each_is_close_over_its_range() {
        let close = |name, ours: fn(f32) -> f32, exact: fn(f64) -> f64, (from, to), bound: f64| {
            for x in sweep(from, to) {
                let want = exact(x.into());
                assert!((f64::from(ours(x)) - want).abs() <= bound * want.abs(), "{name}({x}) is {}", ours(x));
            }
            assert!(ours(f32::NAN).is_nan(), "{name}");
        };
        close("exp", exp, f64::exp, (-87.0, 88.0), 4e-7);
        close("tanh", tanh, f64::tanh, (-12.0, 12.0), 1e-6);
        close("erfc", erfc, libm::erfc, (-9.0, 9.0), 5e-6);
        for turns in sweep(-3.0, 3.0).map(f64::from) {
            let (sin, cos) = sin_cos(turns + 1e6);
            let (want_sin, want_cos) = (TAU * turns).sin_cos();
            assert!((f64::from(sin) - want_sin).abs() < 5e-8 && (f64::from(cos) - want_cos).abs() < 5e-8, "{turns}");
        }
    }

    #[test]
    fn the_ends_are_exact() {
        let ends = [f32::NEG_INFINITY, f32::MIN, 0.0, f32::MAX, f32::INFINITY];
        assert_eq!(ends.map(exp), [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!(ends.map(tanh), [-1.0, -1.0, 0.0, 1.0, 1.0]);
        assert_eq!([f32::NEG_INFINITY, f32::INFINITY].map(erfc), [2.0, 0.0]);
        assert_eq!([0.0, 0.25, 0.5].map(sin_cos), [(0.0, 1.0), (1.0, 0.0), (0.0, -1.0)]);
    }
}

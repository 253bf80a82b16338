//! The sets of codes that formats without an offset choose from.

use super::round_within;
use crate::codebook::{E2M1_DOUBLED, IQ4_VALUES};

pub(crate) trait Levels {
    /// The code of greatest magnitude, which stands for a group's peak unless the search finds better.
    const PEAK: f32;
    /// Where else to try putting the peak: the first place, the distance to the next, and their number.
    const SWEEPS: &[(f32, f32, u8)];

    /// The code nearest to `value`.
    fn nearest(value: f32) -> f32;
}

/// Two's complement integers.
pub(crate) struct Signed<const BITS: u32>;

impl<const BITS: u32> Levels for Signed<BITS> {
    const PEAK: f32 = -((1 << (BITS - 1)) as f32);
    const SWEEPS: &[(f32, f32, u8)] = match BITS {
        3 => &[(-4.9, 0.3, 7), (2.8, 0.4, 2)],
        4 => &[(-8.9, 0.25, 9), (6.9, 0.4, 2)],
        5 => &[(-16.9, 0.3, 11)],
        _ => &[(-32.7, 0.45, 12)],
    };

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        round_within(value, Self::PEAK, -Self::PEAK - 1.0)
    }
}

/// Bytes without −128, which the int8 dot products of other libraries cannot negate.
pub(crate) struct Byte;

impl Levels for Byte {
    const PEAK: f32 = 127.0;
    const SWEEPS: &[(f32, f32, u8)] = &[];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        round_within(value, -127.0, 127.0)
    }
}

pub(crate) struct Ternary;

impl Levels for Ternary {
    const PEAK: f32 = 1.0;
    const SWEEPS: &[(f32, f32, u8)] = &[(1.4, 0.3, 10)];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        round_within(value, -1.0, 1.0)
    }
}

/// −1 to 2. A peak at 1 keeps ternary weights exact.
pub(crate) struct TernaryAndTwo;

impl Levels for TernaryAndTwo {
    const PEAK: f32 = 2.0;
    const SWEEPS: &[(f32, f32, u8)] = &[(1.0, 0.3, 9), (-2.6, 0.4, 4)];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        round_within(value, -1.0, 2.0)
    }
}

/// The nearest entry of a rising table, as a sum of steps. It is written out for each place, because only code without a
/// loop, a branch or a lookup vectorises.
macro_rules! nearest_of {
    ($table:expr, $value:expr, $($place:literal)*) => {
        f32::from($table[0]) $(+ {
            let (low, high) = (f32::from($table[$place - 1]), f32::from($table[$place]));
            if $value > 0.5 * (low + high) { high - low } else { 0.0 }
        })*
    };
}

pub(crate) struct Iq4;

impl Levels for Iq4 {
    const PEAK: f32 = -127.0;
    const SWEEPS: &[(f32, f32, u8)] = &[(-142.0, 6.0, 8), (95.0, 6.0, 7)];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        nearest_of!(IQ4_VALUES, value, 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    }
}

/// Twice the values of E2M1.
pub(crate) struct E2m1;

impl Levels for E2m1 {
    const PEAK: f32 = 12.0;
    const SWEEPS: &[(f32, f32, u8)] = &[];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        nearest_of!(E2M1_DOUBLED, value.abs(), 1 2 3 4 5 6 7).copysign(value)
    }
}

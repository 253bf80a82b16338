//! The sets of codes that formats without an offset choose from.

use super::round_within;
use crate::codebook::IQ4_VALUES;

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

/// Bytes without −128, which the byte products of other libraries cannot negate.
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

/// The nearest entry of a rising table, without a branch or a lookup.
#[inline(always)]
fn nearest_of<const N: usize>(table: [i8; N], value: f32) -> f32 {
    let mut nearest = f32::from(table[0]);
    for i in 1..N {
        let (low, high) = (f32::from(table[i - 1]), f32::from(table[i]));
        nearest += if value > 0.5 * (low + high) { high - low } else { 0.0 };
    }
    nearest
}

pub(crate) struct Iq4;

impl Levels for Iq4 {
    const PEAK: f32 = -127.0;
    const SWEEPS: &[(f32, f32, u8)] = &[(-142.0, 6.0, 8), (95.0, 6.0, 7)];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        nearest_of(IQ4_VALUES, value)
    }
}

/// Twice the values of E2M1.
pub(crate) struct E2m1;

impl Levels for E2m1 {
    const PEAK: f32 = 12.0;
    const SWEEPS: &[(f32, f32, u8)] = &[];

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        nearest_of([0, 1, 2, 3, 4, 6, 8, 12], value.abs()).copysign(value)
    }
}

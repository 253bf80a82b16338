//! How encoders choose scales and codes. Every search lowers the same thing, `Σ weight · (value − decoded)²`, and
//! knows nothing of how a format lays its fields out.

pub(crate) mod affine;
pub(crate) mod lattice;
pub(crate) mod levels;
pub(crate) mod symmetric;

use half::f16;

use crate::codec::MAX_BLOCK;

/// The fields of a block, unpacked. A format uses those that it has.
pub(crate) struct Block {
    /// Exact in the type that it is stored in; not finite if the values are too large for the format.
    pub scale: f32,
    pub offset: f32,
    /// Each group's own multiple of `scale`.
    pub scale_steps: [i8; 16],
    pub offset_steps: [i8; 16],
    pub codes: [i8; MAX_BLOCK],
    /// In place of codes, a lattice format has a point of its grid for each run of four or eight values.
    pub points: [u16; MAX_BLOCK / 4],
    /// And a bit for each value, set where the point's coordinate is negated.
    pub signs: [u8; MAX_BLOCK / 8],
}

impl Block {
    pub const ZERO: Self = Self {
        scale: 0.0,
        offset: 0.0,
        scale_steps: [0; 16],
        offset_steps: [0; 16],
        codes: [0; _],
        points: [0; _],
        signs: [0; _],
    };
}

/// Sums are kept in this many lanes, so that they vectorise and give the same bits with any instruction set.
const LANES: usize = 8;

/// Finite values to approximate, a multiple of [`LANES`] in number, and the positive weight of each one's error.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub values: &'a [f32],
    pub weights: &'a [f32],
}

impl Target<'_> {
    #[inline(always)]
    pub fn groups(self, len: usize) -> impl Iterator<Item = Self> {
        let pairs = self.values.chunks_exact(len).zip(self.weights.chunks_exact(len));
        pairs.map(|(values, weights)| Self { values, weights })
    }

    /// The weighted sum of each of `terms`.
    #[inline(always)]
    pub fn sums<const N: usize>(self, terms: impl Fn(f32) -> [f32; N]) -> [f32; N] {
        let mut sums = [[0.0; LANES]; N];
        for (values, weights) in self.values.as_chunks::<LANES>().0.iter().zip(self.weights.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                for (sum, term) in sums.iter_mut().zip(terms(values[lane])) {
                    sum[lane] += weights[lane] * term;
                }
            }
        }
        // Seen together with the tree of additions below, the loop would be vectorised only two lanes wide.
        std::hint::black_box(sums).map(|s| ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])))
    }

    /// The least and the greatest value.
    #[inline(always)]
    pub fn range(self) -> (f32, f32) {
        let fold = |(low, high): (f32, f32), &value: &f32| (low.min(value), high.max(value));
        self.values.iter().fold((f32::MAX, f32::MIN), fold)
    }

    /// The value of greatest magnitude.
    #[inline(always)]
    pub fn peak(self) -> f32 {
        let (low, high) = self.range();
        if -low > high { low } else { high }
    }

    /// Stores the code of each value, which must be a whole number.
    #[inline(always)]
    pub fn write_codes(self, codes: &mut [i8], code: impl Fn(f32) -> f32) {
        codes.iter_mut().zip(self.values).for_each(|(out, &value)| *out = (code(value) + ROUNDER).to_bits() as i8);
    }
}

/// Adding this leaves a small number's nearest integer in the low bits of the sum.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The integer in `low..=high` that is nearest to `value`. Unlike `f32::round`, it vectorises on every target.
#[inline(always)]
fn round_within(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    let value = if value < high { value } else { high };
    value + ROUNDER - ROUNDER
}

/// `1 / value`, kept finite. That of zero is zero, so that a scale of zero gives codes of zero.
#[inline(always)]
fn inverse(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { (1.0 / value).clamp(f32::MIN, f32::MAX) }
}

/// The nearest f16.
#[inline(always)]
pub(crate) fn round_scale(scale: f32) -> f32 {
    f16::from_f32(scale).to_f32()
}

/// The nearest f16, except that a subnormal is rounded away from zero: those lie so far apart that rounding down would
/// clip the largest values, or lose them all.
#[inline(always)]
fn round_scale_up(scale: f32) -> f32 {
    let rounded = round_scale(scale);
    let least = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    let clips = rounded.abs() < scale.abs() && rounded.abs() < f16::MIN_POSITIVE.to_f32_const();
    if clips { rounded + least.copysign(scale) } else { rounded }
}

/// The candidate of least error so far. The first one offered stands until another is strictly better.
struct Best<T> {
    error: f32,
    choice: T,
}

impl<T> Best<T> {
    /// `fallback` stands if no candidate has a finite error.
    #[inline(always)]
    fn or(fallback: T) -> Self {
        Self { error: f32::INFINITY, choice: fallback }
    }

    #[inline(always)]
    fn offer(&mut self, error: f32, choice: T) {
        if error < self.error {
            *self = Self { error, choice };
        }
    }
}

//! Matmuls of bytes: an exact integer sum for each group, scaled and added in f32.

use bytemuck::{Pod, Zeroable};

use super::panel::{Accumulators, Arithmetic, Tokens, VECTORS};
use crate::cpu::math::ROUNDER;
use crate::cpu::simd::Simd;
use crate::weight::cpu::decoders::{Decoder, GROUP, Group};

/// 32 activations, each `scale * code`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Int8 {
    codes: [[i8; 4]; 8],
    scale: f32,
    /// The sum of the codes, which a weight's offset multiplies: of the first half, of the second, and of all.
    totals: [f32; 3],
    /// The same times minus the weight's zero.
    corrections: [i32; 3],
}

impl Arithmetic for Int8 {
    #[inline(always)]
    fn encode(values: &[f32; GROUP], zero: i32) -> Self {
        // As integers, magnitudes keep their order, and a NaN is above them all.
        let peak = f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
        let scale = if peak.is_finite() { peak / 127.0 } else { f32::NAN };
        let mut codes = [0; GROUP];
        if scale > 0.0 {
            for (code, value) in codes.iter_mut().zip(values) {
                // A subnormal scale is coarse enough to send a quotient past 127.
                *code =
                    (value / scale + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed().clamp(-127, 127);
            }
        }
        let total = |codes: &[i32]| codes.iter().fold(0i32, |total, &code| total.wrapping_add(code));
        let first = total(&codes[..16]);
        let second = total(&codes[16..]);
        let mut out = Self { scale, ..Self::zeroed() };
        out.codes.as_flattened_mut().iter_mut().zip(&codes).for_each(|(byte, &code)| *byte = code as i8);
        out.totals = [first, second, first + second].map(|total| total as f32);
        out.against(zero)
    }

    #[inline(always)]
    fn accumulate<S: Simd, D: Decoder>(
        simd: S,
        groups: &[Group<S>],
        tokens: Tokens<Self>,
        row: usize,
        acc: &mut [Accumulators],
    ) {
        for (x, Accumulators(acc)) in tokens.rows.iter().zip(acc) {
            let x = &x[tokens.group];
            let acc = &mut acc[row..];
            let mut new = [simd.float(0.0); VECTORS];
            // A store among these would make the compiler load x again.
            for i in 0..groups.len() {
                let product = x.product::<S, D>(simd, &groups[i]);
                new[i] = simd.mul_add(product, simd.float(x.scale), simd.load(&acc[i * S::LANES..]));
            }
            for i in 0..groups.len() {
                simd.store(new[i], &mut acc[i * S::LANES..]);
            }
        }
    }
}

impl Int8 {
    /// The dot product with a group, in units of the scale.
    #[inline(always)]
    fn product<S: Simd, D: Decoder>(&self, simd: S, group: &Group<S>) -> S::Floats {
        let mut product = self.dot::<S, D>(simd, group, 0) * group.factors[0];
        if D::HALVES {
            product = simd.mul_add(self.dot::<S, D>(simd, group, 1), group.factors[1], product);
        }
        if D::HAS_OFFSET && D::HALVES {
            product = simd.mul_add(simd.float(self.totals[0]), group.offsets[0], product);
            product = simd.mul_add(simd.float(self.totals[1]), group.offsets[1], product);
        } else if D::HAS_OFFSET {
            product = simd.mul_add(simd.float(self.totals[2]), group.offsets[0], product);
        }
        product
    }

    /// The same values, for a weight with this zero.
    #[inline(always)]
    pub fn against(self, zero: i32) -> Self {
        Self { corrections: self.totals.map(|total| -zero * total as i32), ..self }
    }

    /// The integer dot product over one half of a group, or over all of it if its halves share a scale.
    #[inline(always)]
    fn dot<S: Simd, D: Decoder>(&self, simd: S, group: &Group<S>, half: usize) -> S::Floats {
        let (words, part) = if D::HALVES { (4 * half..4 * half + 4, half) } else { (0..8, 2) };
        simd.convert(simd.dot(D::BITS, &group.codes[words.clone()], &self.codes[words], self.corrections[part]))
    }
}

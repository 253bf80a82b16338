//! The narrow numbers that activations are rounded to, and the scales that they share. grid.cuh does the same on a
//! GPU, to the bit.

use lowbit_gpu::kernel_args;

use crate::{Activations, ScaleRule};

const EXPONENT: u32 = 0x7F80_0000;

kernel_args! {
    /// A small float. An integer is one whose values are all subnormal.
    pub(crate) struct Grid {
        largest: f32,
        least_normal: f32,
        fraction_bits: u32,
        /// The values that share a scale, or zero for a whole row.
        span: u32,
        /// A scale is the peak over `largest`, and at least this. If it is zero, a scale is a power of two.
        least_scale: f32,
        inverse_largest: f32,
        /// What is added to the peak's bits before a power of two is taken from them.
        carry: u32,
    }
}

/// What a span's values share. If one of them is not finite, the scale is a NaN and all become zero.
#[derive(Clone, Copy)]
pub(crate) struct Scaling {
    pub scale: f32,
    inverse: f32,
    /// A power of two in E8M0.
    pub byte: u8,
}

impl Grid {
    pub const MXFP4_BLOCK: usize = 32;
    /// For a kernel that rounds nothing.
    pub const NONE: Self = Self { span: 0, ..Self::new(0.0, 0.0, 0) };
    /// For `Int8Hadamard`, in the calls that round it.
    pub const HADAMARD: Self = Self { span: 0, least_scale: f32::MIN_POSITIVE, ..Self::INT8 };
    const INT8: Self = Self::new(127.0, 128.0, 7);

    pub fn of(activations: Activations) -> Option<Self> {
        let int8 = Self::INT8;
        let e4m3 = Self::new(448.0, 1.0 / 64.0, 3);
        Some(match activations {
            Activations::Auto | Activations::Native | Activations::Int8Hadamard => return None,
            Activations::Int8 => Self { span: 32, least_scale: f32::MIN_POSITIVE, ..int8 },
            Activations::Int8Group => int8,
            Activations::Int8Token => Self { span: 0, ..int8 },
            Activations::Fp8 => e4m3,
            Activations::Fp8Token => Self { span: 0, ..e4m3 },
            Activations::Mxfp4 => Self::mxfp4(ScaleRule::Rounded),
        })
    }

    pub fn mxfp4(rule: ScaleRule) -> Self {
        let carry = if rule == ScaleRule::Rounded { 1 << 21 } else { 0 };
        Self { span: Self::MXFP4_BLOCK as u32, least_scale: 0.0, carry, ..Self::new(6.0, 1.0, 1) }
    }

    const fn new(largest: f32, least_normal: f32, fraction_bits: u32) -> Self {
        let inverse_largest = largest.recip();
        Self { largest, least_normal, fraction_bits, span: 128, least_scale: 1e-10, inverse_largest, carry: 0 }
    }

    #[inline(always)]
    pub fn scaling(&self, span: &[f32]) -> Scaling {
        // As integers, magnitudes keep their order, and a NaN is above them all.
        let peak = span.iter().fold(0, |peak, value| value.abs().to_bits().max(peak));
        if peak >= EXPONENT {
            return Scaling { scale: f32::NAN, inverse: 0.0, byte: u8::MAX };
        }
        if self.least_scale > 0.0 {
            let scale = (f32::from_bits(peak) * self.inverse_largest).max(self.least_scale);
            return Scaling { scale, inverse: scale.recip(), byte: 0 };
        }
        let byte = ((peak + self.carry) >> 23).saturating_sub(2);
        let [scale, inverse] = [(byte << 23).max(1 << 22), (254 - byte) << 23].map(f32::from_bits);
        Scaling { scale, inverse, byte: byte as u8 }
    }

    /// The nearest number to a value over its scale, with ties to even, and the code of that number's magnitude.
    #[inline(always)]
    pub fn nearest(&self, value: f32, scaling: Scaling) -> (f32, u32) {
        let value = if scaling.inverse == 0.0 { 0.0 } else { value * scaling.inverse };
        let magnitude = value.abs().min(self.largest);
        let least = self.least_normal.to_bits();
        let shift = 23 - self.fraction_bits;
        let binade = (magnitude.to_bits() & EXPONENT).max(least);
        // The last bit of this number is worth one step of the binade.
        let rounder = f32::from_bits(binade + (shift << 23));
        let sum = magnitude + rounder;
        ((sum - rounder).copysign(value), sum.to_bits() - rounder.to_bits() + ((binade - least) >> shift))
    }
}

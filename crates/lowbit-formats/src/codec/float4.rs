//! Four-bit floats (E2M1) under one-byte float scales. Codes are twice the E2M1 value, and factors half the scale.

use super::bits::{Plane, get_f32, look_up, places, put_f32};
use super::{Codec, Scale};
use crate::codebook::{E2M1_DOUBLED, NVFP4_FACTORS};
use crate::search::{Block, Target, levels::E2m1, symmetric};

/// `mxfp4`: a power of two (E8M0), codes.
pub(crate) struct Mxfp4;

impl Mxfp4 {
    const NAN: u8 = 255;

    /// 2^(byte − 128), which is subnormal for the two lowest bytes.
    #[inline(always)]
    fn factor(byte: u8) -> f32 {
        f32::from_bits(if byte < 2 { 0x0020_0000 << byte } else { u32::from(byte - 1) << 23 })
    }
}

impl Codec for Mxfp4 {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales[0] = Scale::of(Self::factor(bytes[0]));
        Plane::<4, 16>::read(&bytes[1..], 0, codes);
        look_up(codes, &E2M1_DOUBLED);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        // This scale puts the peak in [4, 8), where it may clip; the next one cannot, but is coarser.
        let floor = ((target.peak().abs().to_bits() >> 23) as u8).saturating_sub(2);
        let bytes = [floor, (floor + 1).min(252)].into_iter();
        block.scale_steps[0] = symmetric::pick::<E2m1, _>(target, bytes, Self::factor, &mut block.codes) as i8;
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        bytes[0] = if block.scale.is_nan() { Self::NAN } else { block.scale_steps[0] as u8 };
        Plane::<4, 16>::write(&places::<32>(&block.codes, &E2M1_DOUBLED), 0, &mut bytes[1..]);
    }
}

/// `nvfp4`: an unsigned E4M3 scale for each of four groups, codes.
pub(crate) struct Nvfp4;

impl Nvfp4 {
    pub const BYTES: usize = 36;
    pub const NAN: u8 = 0x7F;

    #[inline(always)]
    fn factor(byte: u8) -> f32 {
        NVFP4_FACTORS[usize::from(byte)]
    }
}

impl Codec for Nvfp4 {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = Scale::of(Self::factor(byte)));
        Plane::<4, 8>::read(&bytes[4..], 0, codes);
        look_up(codes, &E2M1_DOUBLED);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        let factors = &NVFP4_FACTORS[..Self::NAN.into()];
        for (j, group) in target.groups(16).enumerate() {
            let unclipped = factors.partition_point(|factor| 12.0 * factor < group.peak().abs()) as u8;
            if unclipped == Self::NAN {
                block.scale = f32::INFINITY;
                return;
            }
            // Eight bytes are an octave: the peak may land on any code from 3 to 6, or clip a little.
            let bytes = unclipped.saturating_sub(2)..Self::NAN.min(unclipped + 7);
            block.scale_steps[j] =
                symmetric::pick::<E2m1, _>(group, bytes, Self::factor, &mut block.codes[16 * j..]) as i8;
        }
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        for (byte, step) in bytes[..4].iter_mut().zip(block.scale_steps) {
            *byte = if block.scale.is_nan() { Self::NAN } else { step as u8 };
        }
        Plane::<4, 8>::write(&places::<64>(&block.codes, &E2M1_DOUBLED), 0, &mut bytes[4..]);
    }
}

/// `nvfp4_scaled`: a block of `nvfp4`, and an f32 that multiplies its scales.
pub(crate) struct Nvfp4Scaled;

impl Nvfp4Scaled {
    /// The scale brings a block's peak to between this and twice this. The search tries an octave of E4M3 above that.
    const LEAST_PEAK: f32 = 512.0;
    /// It keeps every factor a normal number.
    const LEAST_SCALE: f32 = f32::MIN_POSITIVE * 1024.0;
}

impl Codec for Nvfp4Scaled {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        Nvfp4::unpack(&bytes[..Nvfp4::BYTES], codes, scales);
        scales.iter_mut().for_each(|scale| scale.factor *= get_f32(bytes, Nvfp4::BYTES));
    }

    /// The scale is a power of two, so that blocks can be brought under one scale without a change of their values.
    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        let power_of_two = f32::from_bits(target.peak().to_bits() & 0x7F80_0000);
        let scale = (power_of_two / Self::LEAST_PEAK).max(Self::LEAST_SCALE);
        let values: [f32; 64] = std::array::from_fn(|i| target.values[i] / scale);
        Nvfp4::search(Target { values: &values, ..target }, block);
        let value = |i: usize| Nvfp4::factor(block.scale_steps[i / 16] as u8) * scale * f32::from(block.codes[i]);
        let overflows = target.peak().abs() > f32::MAX / 2.0 && (0..64).any(|i| !value(i).is_finite());
        block.scale = if overflows { f32::INFINITY } else { scale };
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        Nvfp4::pack(block, &mut bytes[..Nvfp4::BYTES]);
        put_f32(bytes, Nvfp4::BYTES, block.scale);
    }
}

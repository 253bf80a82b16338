//! Eight-bit floats (E4M3) under an f32 scale.

use super::bits::{get_f32, put_f32};
use super::{Codec, Decode, Scale};
use crate::search::{Block, Target};

/// `fp8`: scale, codes.
pub(crate) struct Fp8;

/// The bytes before the codes.
pub(crate) const HEADER: usize = 4;
/// The code of the largest value, and that value. The next code is E4M3's NaN.
pub(crate) const TOP_CODE: u8 = 0x7E;
const TOP: f32 = 448.0;
/// Below the least normal number, the codes count in steps of `STEP`.
const LEAST_NORMAL: f32 = 1.0 / 64.0;
const STEP: f32 = LEAST_NORMAL / 8.0;
/// What a code's seven bits lack, to be the exponent and the first three bits of an f32.
const REBIAS: u32 = (127 - 7) << 3;

/// The NaNs are read by the rule for numbers, as ±480, which costs a kernel nothing. No encoder or importer makes them.
#[inline(always)]
pub(crate) fn value(code: u8) -> f32 {
    let bits = code & 0x7F;
    let magnitude = if bits < 8 { f32::from(bits) * STEP } else { f32::from_bits((u32::from(bits) + REBIAS) << 20) };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// Rounds to nearest even, and saturates.
#[inline(always)]
fn nearest(value: f32) -> u8 {
    let magnitude = value.abs().min(TOP);
    let bits = magnitude.to_bits();
    let code = match magnitude < LEAST_NORMAL {
        true => (magnitude / STEP).round_ties_even() as u32,
        false => ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - REBIAS,
    };
    code as u8 | u8::from(value < 0.0) << 7
}

impl Codec for Fp8 {
    const GROUP_LEN: usize = 32;
    const HAS_INTEGER_CODES: bool = false;
    const DECODE: Option<Decode> = Some(|bytes, out| {
        let scale = get_f32(bytes, 0);
        out.iter_mut().zip(&bytes[HEADER..]).for_each(|(out, &code)| *out = scale * value(code));
    });

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.fill(Scale::of(get_f32(bytes, 0)));
        codes.iter_mut().zip(&bytes[HEADER..]).for_each(|(code, &byte)| *code = byte as i8);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        let scale = (target.peak().abs() / TOP).max(f32::MIN_POSITIVE);
        block.scale = if (scale * TOP).is_finite() { scale } else { f32::INFINITY };
        block.codes.iter_mut().zip(target.values).for_each(|(code, value)| *code = nearest(value / scale) as i8);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f32(bytes, 0, block.scale);
        bytes[HEADER..].iter_mut().zip(block.codes).for_each(|(byte, code)| *byte = code as u8);
    }
}

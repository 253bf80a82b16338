//! The element types that are kept as bytes, to and from f32. ops/cache.cuh does the same on a GPU, to the bit.

use half::f16;

use super::DType;

/// The values that share a scale.
pub(super) const BLOCK: usize = 32;

const FP8_NAN: u8 = 0x7F;
const FP8_LARGEST: f32 = 448.0;
/// Below this, fp8's values are the multiples of an eighth of it.
const FP8_LEAST_NORMAL: f32 = 1.0 / 64.0;
/// From fp8's exponent and fraction to the same bits of an f32.
const FP8_REBIAS: u32 = (127 - 7) << 3;

/// The values of one element.
#[inline]
pub(crate) fn decode(dtype: DType, element: &[u8], values: &mut [f32]) {
    let block = || (f16::from_le_bytes([element[0], element[1]]).to_f32(), &element[2..]);
    match dtype {
        DType::U8 => values[0] = element[0].into(),
        DType::I16 => values[0] = i16::from_ne_bytes([element[0], element[1]]).into(),
        DType::Fp8 => values[0] = fp8_value(element[0]),
        DType::Q8_0 => {
            let (scale, codes) = block();
            values.iter_mut().zip(codes).for_each(|(value, &code)| *value = f32::from(code as i8) * scale);
        }
        DType::Q4_0 => {
            let (scale, codes) = block();
            let (low, high) = values.split_at_mut(BLOCK / 2);
            for ((low, high), &codes) in low.iter_mut().zip(high).zip(codes) {
                (*low, *high) = ((f32::from(codes & 15) - 8.0) * scale, (f32::from(codes >> 4) - 8.0) * scale);
            }
        }
        other => unreachable!("{other} is not kept as bytes"),
    }
}

/// The element for these values. A block's scale follows from its largest value, with no search.
pub(crate) fn encode(dtype: DType, values: &[f32], element: &mut [u8]) {
    match dtype {
        DType::U8 => element[0] = values[0] as u8,
        DType::I16 => element.copy_from_slice(&(values[0] as i16).to_ne_bytes()),
        DType::Fp8 => element[0] = fp8_code(values[0]),
        DType::Q8_0 | DType::Q4_0 => encode_block(dtype == DType::Q8_0, values, element),
        other => unreachable!("{other} is not kept as bytes"),
    }
}

pub(crate) fn fp8_value(code: u8) -> f32 {
    let magnitude = match code & 0x7F {
        FP8_NAN => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) * (FP8_LEAST_NORMAL / 8.0),
        normal => f32::from_bits((u32::from(normal) + FP8_REBIAS) << 20),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

pub(crate) fn fp8_code(value: f32) -> u8 {
    let sign = u8::from(value.is_sign_negative()) << 7;
    let magnitude = value.abs().min(FP8_LARGEST);
    let bits = magnitude.to_bits();
    match magnitude {
        _ if !value.is_finite() => FP8_NAN,
        ..FP8_LEAST_NORMAL => sign | (magnitude * (8.0 / FP8_LEAST_NORMAL)).round_ties_even() as u8,
        _ => sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - FP8_REBIAS) as u8,
    }
}

fn encode_block(eight_bits: bool, values: &[f32], block: &mut [u8]) {
    let peak = values.iter().fold(0f32, |peak, &x| if x.abs() > peak.abs() || x.is_nan() { x } else { peak });
    let (scale, most) = if eight_bits { (peak.abs() / 127.0, 127.0) } else { (peak / -8.0, 7.0) };
    let scale = Some(f16::from_f32(scale)).filter(|scale| scale.is_finite()).unwrap_or(f16::NAN);
    let inverse = Some(1.0 / scale.to_f32()).filter(|inverse| inverse.is_finite());
    let code = |e: usize| inverse.map_or(0, |by| (values[e] * by).round_ties_even().clamp(-most - 1.0, most) as i8);
    block[..2].copy_from_slice(&scale.to_le_bytes());
    for (e, byte) in block[2..].iter_mut().enumerate() {
        *byte = if eight_bits { code(e) as u8 } else { (code(e) + 8) as u8 | ((code(e + BLOCK / 2) + 8) as u8) << 4 };
    }
}

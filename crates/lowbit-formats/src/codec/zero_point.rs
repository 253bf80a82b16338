//! The grids of AWQ, GPTQ and ParoQuant: unsigned codes under one scale and one whole zero point.

use super::bits::{Plane, get_f16, get_f32, put_f16, put_f32};
use super::{Codec, Decode, Scale};
use crate::search::{Block, Target, affine};

/// `int4` and `int5`: scale, zero point, the low four bits of the codes, their fifth bits.
pub(crate) struct ZeroPoint<const BITS: u32>;

/// The bytes before the codes.
pub(crate) const HEADER: usize = 3;
const FIFTH_BITS: usize = HEADER + 64;

#[inline(always)]
pub(crate) fn read_codes(block: &[u8], codes: &mut [i8]) {
    Plane::<4, 16>::read(&block[HEADER..FIFTH_BITS], 0, codes);
    Plane::<1, 1>::read(&block[FIFTH_BITS..], 4, codes);
}

#[inline(always)]
pub(crate) fn write_codes(codes: &[i8], block: &mut [u8]) {
    Plane::<4, 16>::write(codes, 0, &mut block[HEADER..FIFTH_BITS]);
    Plane::<1, 1>::write(codes, 4, &mut block[FIFTH_BITS..]);
}

impl<const BITS: u32> Codec for ZeroPoint<BITS> {
    const GROUP_LEN: usize = 32;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let factor = get_f16(bytes, 0);
        scales.fill(Scale { factor, offset: factor * f32::from(bytes[2]) });
        read_codes(bytes, codes);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        affine::zero_point::<BITS>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        bytes[2] = block.offset_steps[0] as u8;
        write_codes(&block.codes[..128], bytes);
    }
}

/// `int8`: zero point, an f32 scale, codes. They are unpacked less 128, so that they are signed bytes.
pub(crate) struct Int8;

impl Codec for Int8 {
    const GROUP_LEN: usize = 32;
    const HAS_OFFSET: bool = true;
    /// A scale may have all of f32's digits, so the zero point is taken off before anything is rounded.
    const DECODE: Option<Decode> = Some(|bytes, out| {
        let scale = get_f32(bytes, 1);
        let zero = f32::from(bytes[0]);
        out.iter_mut().zip(&bytes[5..]).for_each(|(out, &code)| *out = scale * (f32::from(code) - zero));
    });

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let signed = |byte: u8| byte.wrapping_sub(128) as i8;
        let factor = get_f32(bytes, 1);
        scales[0] = Scale { factor, offset: factor * f32::from(signed(bytes[0])) };
        codes.iter_mut().zip(&bytes[5..]).for_each(|(code, &byte)| *code = signed(byte));
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        affine::zero_point::<8>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        bytes[0] = block.offset_steps[0] as u8;
        put_f32(bytes, 1, block.scale);
        bytes[5..].iter_mut().zip(block.codes).for_each(|(byte, code)| *byte = code as u8);
    }
}

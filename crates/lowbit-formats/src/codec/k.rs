//! Blocks of 256 whose groups have small integer scales under one f16 scale.

use super::bits::{Plane, biased, get_f16, look_up, places, put_f16, unbias};
use super::{Codec, Scale};
use crate::codebook::IQ4_VALUES;
use crate::search::{Block, Target, affine, levels, symmetric};

#[inline(always)]
fn multiply(scale: f32, steps: &[i8], scales: &mut [Scale]) {
    scales.iter_mut().zip(steps).for_each(|(out, &step)| *out = Scale::of(scale * f32::from(step)));
}

/// `q2_k`: a four-bit scale and offset for each group, codes, the block's scale and offset.
pub(crate) struct Q2;

impl Codec for Q2 {
    const GROUP_LEN: usize = 16;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let (scale, offset) = (get_f16(bytes, 80), get_f16(bytes, 82));
        for (out, steps) in scales.iter_mut().zip(bytes) {
            *out = Scale { factor: scale * f32::from(steps & 15), offset: offset * f32::from(steps >> 4) };
        }
        Plane::<2, 32>::read(&bytes[16..80], 0, codes);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        affine::stepped::<2, 16>(target, 15.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        Plane::<4, 16>::write([block.scale_steps, block.offset_steps].as_flattened(), 0, &mut bytes[..16]);
        Plane::<2, 32>::write(&block.codes, 0, &mut bytes[16..80]);
        put_f16(bytes, 80, block.scale);
        put_f16(bytes, 82, block.offset);
    }
}

/// `q3_k`: the codes' top bits, their low bits, six-bit group scales, the block's scale.
pub(crate) struct Q3;

impl Codec for Q3 {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        Plane::<1, 32>::read(&bytes[..32], 2, codes);
        Plane::<2, 32>::read(&bytes[32..96], 0, codes);
        unbias(codes, 4);
        let mut steps = [0; 16];
        Plane::<4, 8>::read(&bytes[96..104], 0, &mut steps);
        Plane::<2, 4>::read(&bytes[104..108], 4, &mut steps);
        unbias(&mut steps, 32);
        multiply(get_f16(bytes, 108), &steps, scales);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::stepped::<levels::Signed<3>, 16>(target, 32.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        let codes = biased::<256>(&block.codes, 4);
        let steps = biased::<16>(&block.scale_steps, 32);
        Plane::<1, 32>::write(&codes, 2, &mut bytes[..32]);
        Plane::<2, 32>::write(&codes, 0, &mut bytes[32..96]);
        Plane::<4, 8>::write(&steps, 0, &mut bytes[96..104]);
        Plane::<2, 4>::write(&steps, 4, &mut bytes[104..108]);
        put_f16(bytes, 108, block.scale);
    }
}

/// `q4_k` and `q5_k`: the block's scale and offset, a six-bit scale and offset for each group, the codes' fifth bits
/// if they have them, their low bits.
///
/// Groups 0 to 3 keep their scales in the low bits of four bytes and their offsets in the next four. Groups 4 to 7
/// have their top bits in what those bytes leave, and their low bits in four more.
pub(crate) struct Shifted<const BITS: u32>;

impl<const BITS: u32> Codec for Shifted<BITS> {
    const GROUP_LEN: usize = 32;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let (scale, offset) = (get_f16(bytes, 0), get_f16(bytes, 2));
        let stepped = |s: u8, o: u8| Scale { factor: scale * f32::from(s), offset: offset * f32::from(o) };
        for j in 0..4 {
            let (s, o, low) = (bytes[4 + j], bytes[8 + j], bytes[12 + j]);
            scales[j] = stepped(s & 63, o & 63);
            scales[j + 4] = stepped(s >> 6 << 4 | low & 15, o >> 6 << 4 | low >> 4);
        }
        let (top, low) = bytes[16..].split_at(if BITS == 5 { 32 } else { 0 });
        Plane::<1, 32>::read(top, 4, codes);
        Plane::<4, 32>::read(low, 0, codes);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        affine::stepped::<BITS, 32>(target, 63.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        put_f16(bytes, 2, block.offset);
        let s = block.scale_steps.map(i8::cast_unsigned);
        let o = block.offset_steps.map(i8::cast_unsigned);
        for j in 0..4 {
            bytes[4 + j] = s[j + 4] >> 4 << 6 | s[j];
            bytes[8 + j] = o[j + 4] >> 4 << 6 | o[j];
            bytes[12 + j] = o[j + 4] << 4 | s[j + 4] & 15;
        }
        let (top, low) = bytes[16..].split_at_mut(if BITS == 5 { 32 } else { 0 });
        Plane::<1, 32>::write(&block.codes, 4, top);
        Plane::<4, 32>::write(&block.codes, 0, low);
    }
}

/// `q6_k`: the codes' low bits, their top bits, eight-bit group scales, the block's scale.
pub(crate) struct Q6;

impl Codec for Q6 {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        Plane::<4, 64>::read(&bytes[..128], 0, codes);
        Plane::<2, 32>::read(&bytes[128..192], 4, codes);
        unbias(codes, 32);
        let steps: [i8; 16] = std::array::from_fn(|j| bytes[192 + j] as i8);
        multiply(get_f16(bytes, 208), &steps, scales);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::stepped::<levels::Signed<6>, 16>(target, 128.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        let codes = biased::<256>(&block.codes, 32);
        Plane::<4, 64>::write(&codes, 0, &mut bytes[..128]);
        Plane::<2, 32>::write(&codes, 4, &mut bytes[128..192]);
        bytes[192..208].copy_from_slice(&block.scale_steps.map(i8::cast_unsigned));
        put_f16(bytes, 208, block.scale);
    }
}

/// `iq4_xs`: the block's scale, the top and low bits of six-bit group scales, places in a table.
pub(crate) struct Iq4Xs;

impl Codec for Iq4Xs {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let mut steps = [0; 8];
        Plane::<2, 1>::read(&bytes[2..4], 4, &mut steps);
        Plane::<4, 1>::read(&bytes[4..8], 0, &mut steps);
        unbias(&mut steps, 32);
        multiply(get_f16(bytes, 0), &steps, scales);
        Plane::<4, 16>::read(&bytes[8..], 0, codes);
        look_up(codes, &IQ4_VALUES);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::stepped::<levels::Iq4, 32>(target, 32.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        let steps = biased::<8>(&block.scale_steps, 32);
        put_f16(bytes, 0, block.scale);
        Plane::<2, 1>::write(&steps, 4, &mut bytes[2..4]);
        Plane::<4, 1>::write(&steps, 0, &mut bytes[4..8]);
        Plane::<4, 16>::write(&places::<256>(&block.codes, &IQ4_VALUES), 0, &mut bytes[8..]);
    }
}

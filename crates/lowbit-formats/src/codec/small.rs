//! Formats with one f16 scale for a whole block.

use super::bits::{Plane, biased, get_f16, look_up, places, put_f16, unbias};
use super::{Codec, Scale};
use crate::codebook::IQ4_VALUES;
use crate::search::{Block, Target, affine, levels, round_scale, symmetric};

/// Reads 32 codes of four bits, or of five when a word of top bits comes first.
#[inline(always)]
fn read_codes<const BITS: u32>(bytes: &[u8], codes: &mut [i8]) {
    let (top, low) = bytes.split_at(if BITS == 5 { 4 } else { 0 });
    Plane::<1, 1>::read(top, 4, codes);
    Plane::<4, 16>::read(low, 0, codes);
}

#[inline(always)]
fn write_codes<const BITS: u32>(codes: &[i8], bytes: &mut [u8]) {
    let (top, low) = bytes.split_at_mut(if BITS == 5 { 4 } else { 0 });
    Plane::<1, 1>::write(codes, 4, top);
    Plane::<4, 16>::write(codes, 0, low);
}

/// `q4_0` and `q5_0`: scale, codes.
pub(crate) struct Centred<const BITS: u32>;

impl<const BITS: u32> Codec for Centred<BITS> {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales[0] = Scale::of(get_f16(bytes, 0));
        read_codes::<BITS>(&bytes[2..], codes);
        unbias(codes, 1 << (BITS - 1));
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::one_scale::<levels::Signed<BITS>>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        write_codes::<BITS>(&biased::<32>(&block.codes, 1 << (BITS - 1)), &mut bytes[2..]);
    }
}

/// `q4_1` and `q5_1`: scale, least value, codes.
pub(crate) struct Shifted<const BITS: u32>;

impl<const BITS: u32> Codec for Shifted<BITS> {
    const GROUP_LEN: usize = 32;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales[0] = Scale { factor: get_f16(bytes, 0), offset: -get_f16(bytes, 2) };
        read_codes::<BITS>(&bytes[4..], codes);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        affine::one_scale::<BITS>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        put_f16(bytes, 2, -block.offset);
        write_codes::<BITS>(&block.codes, &mut bytes[4..]);
    }
}

/// `q8_0`: scale, codes. `q8_1` has the sum of the block's values between them.
pub(crate) struct Q8<const HAS_SUM: bool>;

impl<const HAS_SUM: bool> Codec for Q8<HAS_SUM> {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales[0] = Scale::of(get_f16(bytes, 0));
        codes.iter_mut().zip(&bytes[bytes.len() - 32..]).for_each(|(code, &byte)| *code = byte as i8);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::one_scale::<levels::Byte>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        let (head, codes) = bytes.split_at_mut(bytes.len() - 32);
        put_f16(head, 0, block.scale);
        if HAS_SUM {
            put_f16(head, 2, block.scale * block.codes[..32].iter().map(|&code| f32::from(code)).sum::<f32>());
        }
        codes.iter_mut().zip(block.codes).for_each(|(byte, code)| *byte = code as u8);
    }
}

/// `iq4_nl`: scale, places in a table.
pub(crate) struct Iq4Nl;

impl Codec for Iq4Nl {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales[0] = Scale::of(get_f16(bytes, 0));
        read_codes::<4>(&bytes[2..], codes);
        look_up(codes, &IQ4_VALUES);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::one_scale::<levels::Iq4>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        write_codes::<4>(&places::<32>(&block.codes, &IQ4_VALUES), &mut bytes[2..]);
    }
}

/// `q1_0`: scale, a bit that is set for each positive value.
pub(crate) struct Q1;

impl Codec for Q1 {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.fill(Scale::of(get_f16(bytes, 0)));
        Plane::<1, 1>::read(&bytes[2..], 1, codes);
        unbias(codes, 1);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        let [magnitude, weight] = target.sums(|value| [value.abs(), 1.0]);
        block.scale = round_scale(magnitude / weight);
        target.write_codes(&mut block.codes, |value| if value < 0.0 { -1.0 } else { 1.0 });
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        Plane::<1, 1>::write(&biased::<128>(&block.codes, 1), 1, &mut bytes[2..]);
    }
}

/// `q2_0`: scale, codes of −1 to 2, stored plus one.
pub(crate) struct Q2;

impl Codec for Q2 {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.fill(Scale::of(get_f16(bytes, 0)));
        Plane::<2, 1>::read(&bytes[2..], 0, codes);
        unbias(codes, 1);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::one_scale::<levels::TernaryAndTwo>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        Plane::<2, 1>::write(&biased::<64>(&block.codes, 1), 0, &mut bytes[2..]);
    }
}

//! Formats whose scales are plain floats.

use lowbit_formats::codebook::{E2M1_DOUBLED, IQ4_VALUES, NVFP4_FACTORS};

use super::{Decoder, Fields, Group, SIGNS, biased};
use crate::cpu::simd::Simd;

/// `q4_0` and `q5_0`, or with an offset `q4_1` and `q5_1`.
pub(crate) struct Nibbles<const BITS: u32, const OFFSET: bool>;

impl<const BITS: u32, const OFFSET: bool> Decoder for Nibbles<BITS, OFFSET> {
    const BYTES: usize = if OFFSET { 4 } else { 2 } + 4 * BITS as usize;
    const BITS: u32 = BITS;
    const ZERO: i32 = if OFFSET { 0 } else { 1 << (BITS - 1) };
    const HAS_OFFSET: bool = OFFSET;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(0));
        if OFFSET {
            out.offsets = [block.f16(2); 2];
        }
        for w in 0..8 {
            out.codes[w] = block.plane::<4, 16>(Self::BYTES - 16, [0, w], 0);
            if BITS == 5 {
                out.codes[w] = out.codes[w] | block.column_bits(Self::BYTES - 20, w, 4);
            }
        }
        out
    }
}

/// `int4` and `int5`.
pub(crate) struct ZeroPoint<const BITS: u32>;

impl<const BITS: u32> Decoder for ZeroPoint<BITS> {
    const BYTES: usize = 3 + 16 * BITS as usize;
    const GROUPS: usize = 4;
    const BITS: u32 = BITS;
    const ZERO: i32 = 0;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let scale = block.f16(0);
        let mut out = Group::scaled(simd, scale);
        out.offsets = [scale * simd.convert(block.byte(2)) * simd.float(-1.0); 2];
        for w in 0..8 {
            out.codes[w] = block.plane::<4, 16>(3 + 16 * group, [0, w], 0);
            if BITS == 5 {
                out.codes[w] = out.codes[w] | block.column_bits(67 + 4 * group, w, 4);
            }
        }
        out
    }
}

pub(crate) struct Int8;

impl Decoder for Int8 {
    const BYTES: usize = 37;
    const BITS: u32 = 8;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let simd = block.simd;
        let scale = block.f32(1);
        let mut out = Group::scaled(simd, scale);
        out.offsets = [scale * simd.mul_add(simd.convert(block.byte(0)), simd.float(-1.0), simd.float(128.0)); 2];
        for w in 0..8 {
            out.codes[w] = block.word(5 + 4 * w);
        }
        out
    }
}

/// `q8_0` and `q8_1`, by the size of a block.
pub(crate) struct Bytes<const BYTES: usize>;

impl<const BYTES: usize> Decoder for Bytes<BYTES> {
    const BYTES: usize = BYTES;
    const BITS: u32 = 8;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(0));
        for w in 0..8 {
            out.codes[w] = block.word(BYTES - 32 + 4 * w) ^ block.simd.word(SIGNS);
        }
        out
    }
}

pub(crate) struct Q1_0;

impl Decoder for Q1_0 {
    const BYTES: usize = 18;
    const GROUPS: usize = 4;
    const BITS: u32 = 2;
    const ZERO: i32 = 1;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(0));
        for w in 0..8 {
            out.codes[w] = block.column_bits(2 + 4 * group, w, 1);
        }
        out
    }
}

pub(crate) struct Q2_0;

impl Decoder for Q2_0 {
    const BYTES: usize = 18;
    const GROUPS: usize = 2;
    const BITS: u32 = 2;
    const ZERO: i32 = 1;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(0));
        for w in 0..8 {
            out.codes[w] = block.plane::<2, 4>(2, [group, w], 0);
        }
        out
    }
}

pub(crate) struct Tq2_0;

impl Decoder for Tq2_0 {
    const BYTES: usize = 66;
    const GROUPS: usize = 8;
    const BITS: u32 = 2;
    const ZERO: i32 = 1;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(64));
        for w in 0..8 {
            out.codes[w] = block.plane::<2, 32>(0, [group, w], 0);
        }
        out
    }
}

pub(crate) struct Tq1_0;

impl Decoder for Tq1_0 {
    const BYTES: usize = 54;
    const GROUPS: usize = 8;
    const BITS: u32 = 2;
    const ZERO: i32 = 1;

    /// A byte is a fraction of 256, whose digit `i` in base 3 leads once it is multiplied by 3ⁱ. The even and the odd
    /// bytes go apart, with room for their products.
    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let even = block.simd.word(0x00FF_00FF);
        let mut out = Group::scaled(simd, block.f16(52));
        for w in 0..8 {
            let (at, digit) = match group {
                ..5 => (4 * w, group),
                7 if w >= 4 => (48, w - 4),
                _ => (32 + w % 4 * 4, 2 * (group - 5) + w / 4),
            };
            for byte in 0..2 {
                let fraction = ((block.word(at) >> (8 * byte) & even) * simd.word([1, 3, 9, 27, 81][digit])) & even;
                let leading = (fraction + fraction + fraction) & simd.word(0x0300_0300);
                out.codes[w] = out.codes[w] | leading >> (8 - 8 * byte);
            }
        }
        out
    }
}

/// A group of the nibbles at `at`, as their entries in a table.
#[inline(always)]
pub(super) fn looked_up<S: Simd, const RUN: usize>(block: Fields<S>, at: usize, table: [u8; 16]) -> [S::Words; 8] {
    let mut codes = [block.simd.word(0); 8];
    for (w, codes) in codes.iter_mut().enumerate() {
        *codes = block.simd.look_up(table, block.plane::<4, RUN>(at, [0, w], 0));
    }
    codes
}

pub(super) const IQ4_CODES: [u8; 16] = biased(IQ4_VALUES, 128);
const E2M1_CODES: [u8; 16] = biased(E2M1_DOUBLED, 16);

pub(crate) struct Iq4Nl;

impl Decoder for Iq4Nl {
    const BYTES: usize = 18;
    const BITS: u32 = 8;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        Group { codes: looked_up::<S, 16>(block, 2, IQ4_CODES), ..Group::scaled(block.simd, block.f16(0)) }
    }
}

pub(crate) struct Mxfp4;

impl Decoder for Mxfp4 {
    const BYTES: usize = 17;
    const BITS: u32 = 5;

    /// The factor is 2^(byte − 128). For the two lowest bytes it is subnormal, and only there is the second form larger.
    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let simd = block.simd;
        let byte = block.byte(0);
        let factor = simd.max((byte + simd.word(u32::MAX)) << 23, (byte + simd.word(1)) << 21);
        Group { codes: looked_up::<S, 16>(block, 1, E2M1_CODES), ..Group::scaled(simd, simd.as_floats(factor)) }
    }
}

pub(crate) struct Nvfp4;

impl Decoder for Nvfp4 {
    const BYTES: usize = 36;
    const GROUPS: usize = 2;
    const BITS: u32 = 5;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let factors = bytemuck::cast_ref::<_, [u32; 256]>(&NVFP4_FACTORS);
        let mut out = Group::scaled(simd, simd.float(0.0));
        for half in 0..2 {
            out.factors[half] = simd.as_floats(simd.gather(factors, block.word(0) >> (16 * group + 8 * half)));
        }
        Group { codes: looked_up::<S, 8>(block, 4 + 16 * group, E2M1_CODES), ..out }
    }
}

pub(crate) struct Nvfp4Scaled;

impl Decoder for Nvfp4Scaled {
    const BYTES: usize = Nvfp4::BYTES + 4;
    const GROUPS: usize = Nvfp4::GROUPS;
    const BITS: u32 = Nvfp4::BITS;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let plain = Nvfp4::decode(block, group);
        let scale = block.f32(Nvfp4::BYTES);
        Group { factors: [plain.factors[0] * scale, plain.factors[1] * scale], ..plain }
    }
}

//! Blocks of 256 whose groups have small integer scales under one f16 scale.

use super::small::{IQ4_CODES, looked_up};
use super::{Decoder, Fields, Group};
use crate::cpu::simd::Simd;

/// The value of a scale of six bits, which is stored with a bias of 32.
#[inline(always)]
fn centred<S: Simd>(simd: S, low_four: S::Words, top_two: S::Words) -> S::Floats {
    simd.convert((low_four | top_two << 4) + simd.word(-32i32 as u32))
}

pub(crate) struct Q2;

impl Decoder for Q2 {
    const BYTES: usize = 84;
    const GROUPS: usize = 8;
    const BITS: u32 = 2;
    const ZERO: i32 = 0;
    const HALVES: bool = true;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let unit = block.f16(82) * block.simd.float(-1.0);
        let mut out = Group::scaled(simd, block.f16(80));
        for half in 0..2 {
            out.factors[half] = out.factors[half] * simd.convert(block.item(0, 4, 4 * group + 2 * half));
            out.offsets[half] = unit * simd.convert(block.item(0, 4, 4 * group + 2 * half + 1));
        }
        for w in 0..8 {
            out.codes[w] = block.plane::<2, 32>(16, [group, w], 0);
        }
        out
    }
}

pub(crate) struct Q3;

impl Decoder for Q3 {
    const BYTES: usize = 110;
    const GROUPS: usize = 8;
    const BITS: u32 = 3;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(108));
        for half in 0..2 {
            let j = 2 * group + half;
            let low = block.item(96, 4, j % 8 * 2 + j / 8);
            let top = block.item(104, 2, j % 4 * 4 + j / 4);
            out.factors[half] = out.factors[half] * centred(block.simd, low, top);
        }
        for w in 0..8 {
            out.codes[w] = block.plane::<2, 32>(32, [group, w], 0) | block.plane::<1, 32>(0, [group, w], 2);
        }
        out
    }
}

/// `q4_k` and `q5_k`.
pub(crate) struct Shifted<const BITS: u32>;

impl<const BITS: u32> Decoder for Shifted<BITS> {
    const BYTES: usize = 16 + 32 * BITS as usize;
    const GROUPS: usize = 8;
    const BITS: u32 = BITS;
    const ZERO: i32 = 0;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let byte = group % 4 * 8;
        let mut steps = [block.word(4) >> byte, block.word(8) >> byte];
        for (i, step) in steps.iter_mut().enumerate() {
            *step = match group {
                ..4 => *step & simd.word(63),
                _ => *step >> 2 & simd.word(48) | block.bits(12, byte + 4 * i, 4),
            };
        }
        let mut out = Group::scaled(simd, block.f16(0) * simd.convert(steps[0]));
        out.offsets = [block.f16(2) * simd.float(-1.0) * simd.convert(steps[1]); 2];
        for w in 0..8 {
            out.codes[w] = block.plane::<4, 32>(Self::BYTES - 128, [group, w], 0);
            if BITS == 5 {
                out.codes[w] = out.codes[w] | block.plane::<1, 32>(16, [group, w], 4);
            }
        }
        out
    }
}

pub(crate) struct Q6;

impl Decoder for Q6 {
    const BYTES: usize = 210;
    const GROUPS: usize = 8;
    const BITS: u32 = 6;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(208));
        for half in 0..2 {
            let step = block.word(192 + group / 2 * 4) << (24 - 16 * (group % 2) - 8 * half) >> 24;
            out.factors[half] = out.factors[half] * block.simd.convert(step);
        }
        for w in 0..8 {
            out.codes[w] = block.plane::<4, 64>(0, [group, w], 0) | block.plane::<2, 32>(128, [group, w], 4);
        }
        out
    }
}

pub(crate) struct Iq4Xs;

impl Decoder for Iq4Xs {
    const BYTES: usize = 136;
    const GROUPS: usize = 8;
    const BITS: u32 = 8;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let step = centred(simd, block.item(4, 4, group), block.half(2) >> (2 * group) & simd.word(3));
        Group {
            codes: looked_up::<S, 16>(block, 8 + 16 * group, IQ4_CODES),
            ..Group::scaled(simd, block.f16(0) * step)
        }
    }
}

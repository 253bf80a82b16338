//! From an interleaved block to codes and scales in registers, one row to a lane.

use lowbit_formats::Scale;

use super::{Fields, MAX_BLOCK, PANEL};
use crate::Format;
use crate::cpu::simd::Simd;

/// Columns that are decoded at a time, and activations that share a scale.
pub(crate) const GROUP: usize = 32;

const NIBBLES: u32 = 0x0F0F_0F0F;
/// Turns signed bytes into unsigned ones with a zero of 128.
const SIGNS: u32 = 0x8080_8080;

/// 32 columns of some rows. A value is `factor * (code - zero) + offset`.
pub(crate) struct Group<S: Simd> {
    /// Unsigned bytes, in the order of the columns.
    pub codes: [S::Words; 8],
    /// For the first 16 columns and the last.
    pub factors: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    fn scaled(simd: S, factor: S::Floats) -> Self {
        Self { codes: [simd.word(0); 8], factors: [factor; 2], offsets: [simd.float(0.0); 2] }
    }
}

/// A block format, as the products see it.
pub(crate) trait Decoder {
    /// Bytes in one row's block.
    const BYTES: usize;
    /// Groups in a block.
    const GROUPS: usize = 1;
    /// Bits in a code.
    const BITS: u32;
    /// The code that stands for zero.
    const ZERO: i32 = 1 << (Self::BITS - 1);
    /// Whether the two halves of a group can differ in scale.
    const HALVES: bool = false;
    const HAS_OFFSET: bool = false;

    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S>;
}

/// `q4_0` and `q5_0`.
pub(crate) struct Centred<const BITS: u32>;

impl<const BITS: u32> Decoder for Centred<BITS> {
    const BYTES: usize = 2 + 4 * BITS as usize;
    const BITS: u32 = BITS;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let simd = block.simd;
        let mut out = Group::scaled(simd, block.f16(0));
        for w in 0..8 {
            out.codes[w] = block.word(Self::BYTES - 16 + w % 4 * 4) >> (w / 4 * 4) & simd.word(NIBBLES);
            if BITS == 5 {
                let fifth = if w < 4 { block.word(2) << (4 - w) } else { block.word(2) >> (w - 4) };
                out.codes[w] = out.codes[w] | fifth & simd.word(0x1010_1010);
            }
        }
        out
    }
}

pub(crate) struct Q8_0;

impl Decoder for Q8_0 {
    const BYTES: usize = 34;
    const BITS: u32 = 8;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let mut out = Group::scaled(block.simd, block.f16(0));
        for w in 0..8 {
            out.codes[w] = block.word(2 + 4 * w) ^ block.simd.word(SIGNS);
        }
        out
    }
}

pub(crate) struct Q4K;

impl Decoder for Q4K {
    const BYTES: usize = 144;
    const GROUPS: usize = 8;
    const BITS: u32 = 4;
    const ZERO: i32 = 0;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let (simd, byte) = (block.simd, group % 4 * 8);
        let mut steps = [block.word(4) >> byte, block.word(8) >> byte];
        for (i, step) in steps.iter_mut().enumerate() {
            *step = match group {
                ..4 => *step & simd.word(63),
                _ => *step >> 2 & simd.word(48) | block.word(12) >> (byte + 4 * i) & simd.word(15),
            };
        }
        let mut out = Group::scaled(simd, block.f16(0) * simd.convert(steps[0]));
        out.offsets = [block.f16(2) * simd.float(-1.0) * simd.convert(steps[1]); 2];
        for w in 0..8 {
            out.codes[w] = block.word(16 + group / 2 * 32 + 4 * w) >> (group % 2 * 4) & simd.word(NIBBLES);
        }
        out
    }
}

pub(crate) struct Q6K;

impl Decoder for Q6K {
    const BYTES: usize = 210;
    const GROUPS: usize = 8;
    const BITS: u32 = 6;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let (simd, side, quarter) = (block.simd, group / 4, group % 4);
        let mut out = Group::scaled(simd, block.f16(208));
        for half in 0..2 {
            let step = block.word(192 + group / 2 * 4) << (24 - 16 * (group % 2) - 8 * half) >> 24;
            out.factors[half] = out.factors[half] * simd.convert(step);
        }
        for w in 0..8 {
            let low = block.word(64 * side + quarter % 2 * 32 + 4 * w) >> (quarter / 2 * 4);
            let high = block.word(128 + 32 * side + 4 * w) >> (2 * quarter) << 4;
            out.codes[w] = low & simd.word(NIBBLES) | high & simd.word(0x3030_3030);
        }
        out
    }
}

/// What any block format can be widened to on its way to a product: 32 signed bytes, two factors and two offsets.
pub(crate) struct Wide;

impl Wide {
    /// Room for the longest block of a panel.
    pub const ROOM: usize = MAX_BLOCK / GROUP * PANEL * Self::BYTES;

    /// Widens `len` columns from `start` on, of a panel whose rows are as on disk.
    #[inline(always)]
    pub fn widen<'a>(format: Format, panel: &[u8], start: usize, len: usize, room: &'a mut [u8]) -> &'a [u8] {
        let bytes = |values: usize| values / format.block_len() * format.block_bytes();
        let (from, per_group) = (bytes(start)..bytes(start + len), GROUP / format.group_len());
        let (mut codes, mut scales) = ([0; MAX_BLOCK], [Scale::default(); MAX_BLOCK / 16]);
        let (codes, scales) = (&mut codes[..len], &mut scales[..len / format.group_len()]);
        let blocks: &mut [[[[u8; 4]; PANEL]; Self::BYTES / 4]] =
            bytemuck::cast_slice_mut(&mut room[..len / GROUP * PANEL * Self::BYTES]);
        for (row, stored) in (0..PANEL).zip(panel.chunks(panel.len() / PANEL)) {
            format.unpack(&stored[from.clone()], codes, scales).expect("the lengths are whole blocks");
            let groups = codes.as_chunks::<GROUP>().0.iter().zip(scales.chunks(per_group));
            for (block, (codes, scales)) in blocks.iter_mut().zip(groups) {
                let (first, last) = (scales[0], scales[per_group - 1]);
                let scales = [first.factor, last.factor, -first.offset, -last.offset].map(f32::to_le_bytes);
                let codes: [[u8; 4]; 8] = bytemuck::cast(*codes);
                (0..8).for_each(|w| block[w][row] = codes[w]);
                (0..4).for_each(|i| block[8 + i][row] = scales[i]);
            }
        }
        bytemuck::cast_slice(blocks)
    }
}

impl Decoder for Wide {
    const BYTES: usize = 48;
    const BITS: u32 = 8;
    const HALVES: bool = true;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let mut codes = [block.simd.word(SIGNS); 8];
        for (w, codes) in codes.iter_mut().enumerate() {
            *codes = *codes ^ block.word(4 * w);
        }
        Group { codes, factors: [block.f32(32), block.f32(36)], offsets: [block.f32(40), block.f32(44)] }
    }
}

//! Blocks of 256 in which each run of four or eight values is a point of a fixed grid, and each group's scale is an
//! odd multiple of the block's.

use std::{array, sync::LazyLock};

use half::f16;

use super::bits::{Plane, get_f16, get_u16, get_u32, put_f16, put_u16, put_u32};
use super::{Codec, Scale};
use crate::codebook::{IQ1_S_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID, even_signs};
use crate::search::lattice::{Grid, Signs};
use crate::search::{Block, Target};

/// The scale of a group whose field holds `steps`. Every product here is exact, so their order is free.
#[inline(always)]
fn odd_multiple(unit: f32, steps: u32) -> Scale {
    Scale::of(unit * (2 * steps + 1) as f32)
}

/// Sets a run of eight codes to `magnitudes`, negated where `signs` has a bit set.
#[inline(always)]
fn set_signed(run: &mut [i8; 8], magnitudes: [i8; 8], signs: u8) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // Byte i of `own_bits` keeps bit i of `signs`, and byte i of `negated` is then 0 or 1.
    let own_bits = (u64::from(signs) * ONES) & 0x8040_2010_0804_0201;
    let negated = (own_bits + 0x7F * ONES) >> 7 & ONES;
    // No magnitude is zero, so adding one to a complemented byte never carries into the next.
    let word = (u64::from_le_bytes(magnitudes.map(i8::cast_unsigned)) ^ (negated * 0xFF)) + negated;
    *run = word.to_le_bytes().map(u8::cast_signed);
}

#[inline(always)]
fn joined(first: [i8; 4], second: [i8; 4]) -> [i8; 8] {
    array::from_fn(|i| if i < 4 { first[i] } else { second[i - 4] })
}

#[inline(always)]
fn runs(codes: &mut [i8]) -> impl Iterator<Item = (usize, &mut [i8; 8])> {
    codes.as_chunks_mut().0.iter_mut().enumerate()
}

#[inline(always)]
fn read_nibble_scales(unit: f32, bytes: &[u8], scales: &mut [Scale]) {
    for (j, scale) in scales.iter_mut().enumerate() {
        *scale = odd_multiple(unit, u32::from(bytes[j / 2] >> (j % 2 * 4) & 15));
    }
}

/// Stores the low byte of each point, and returns the bits above it.
#[inline(always)]
fn write_low_bytes(block: &Block, bytes: &mut [u8]) -> [i8; 64] {
    bytes.iter_mut().zip(block.points).for_each(|(byte, point)| *byte = point as u8);
    block.points.map(|point| (point >> 8) as i8)
}

/// The word that `iq2_xxs` and `iq3_xxs` have for each group: seven signs of each of its four runs, then its scale.
#[inline(always)]
fn group_word(block: &Block, group: usize) -> u32 {
    let signs = block.signs[4 * group..][..4].iter().rev();
    signs.fold(block.scale_steps[group] as u32, |word, signs| word << 7 | u32::from(signs & 0x7F))
}

/// A point of `iq1_s` or `iq1_m`, in eighths: eleven bits pick from the grid, and a twelfth moves it down an eighth
/// instead of up.
#[inline(always)]
fn iq1_point(point: usize) -> [i8; 8] {
    let shift = if point & 2048 == 0 { 1 } else { -1 };
    IQ1_S_GRID[point & 2047].map(|coordinate| 8 * coordinate + shift)
}

static IQ1_GRID: LazyLock<Grid<8>> = LazyLock::new(|| Grid::new(&Vec::from_iter((0..4096).map(iq1_point))));

/// `iq1_s`: scale, low bytes of points, a word for each group: three high bits of each point, its scale, its shift.
pub(crate) struct Iq1S;

impl Codec for Iq1S {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let unit = get_f16(bytes, 0) / 8.0;
        let word = |group: usize| usize::from(get_u16(bytes, 34 + 2 * group));
        for (v, run) in runs(codes) {
            let word = word(v / 4);
            *run = iq1_point(word >> 15 << 11 | (word >> (v % 4 * 3) & 7) << 8 | usize::from(bytes[2 + v]));
        }
        scales.iter_mut().enumerate().for_each(|(j, scale)| *scale = odd_multiple(unit, word(j) as u32 >> 12 & 7));
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        IQ1_GRID.search::<32, 2>(target, Signs::InPoints, 8, 0.125, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        let high = write_low_bytes(block, &mut bytes[2..34]);
        for (j, high) in high[..32].chunks_exact(4).enumerate() {
            let top = (high[0] & 8 | block.scale_steps[j]) as u16;
            put_u16(bytes, 34 + 2 * j, high.iter().rev().fold(top, |word, high| word << 3 | (high & 7) as u16));
        }
    }
}

/// `iq1_m`: low bytes of points, their high nibbles, four words that each hold four group scales and a nibble of the
/// block's scale.
pub(crate) struct Iq1M;

impl Codec for Iq1M {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        for (v, run) in runs(codes) {
            *run = iq1_point(usize::from(bytes[32 + v / 2] >> (v % 2 * 4) & 15) << 8 | usize::from(bytes[v]));
        }
        let words: [u16; 4] = array::from_fn(|i| get_u16(bytes, 48 + 2 * i));
        let unit = f16::from_bits(words.iter().rev().fold(0, |bits, word| bits << 4 | word >> 12)).to_f32() / 8.0;
        for (j, scale) in scales.iter_mut().enumerate() {
            *scale = odd_multiple(unit, u32::from(words[j / 4] >> (j % 4 * 3) & 7));
        }
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        IQ1_GRID.search::<16, 1>(target, Signs::InPoints, 8, 0.125, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        let high = write_low_bytes(block, &mut bytes[..32]);
        Plane::<4, 1>::write(&high, 0, &mut bytes[32..48]);
        for (i, steps) in block.scale_steps.chunks_exact(4).enumerate() {
            let nibble = f16::from_f32(block.scale).to_bits() >> (4 * i) & 15;
            put_u16(bytes, 48 + 2 * i, steps.iter().rev().fold(nibble, |word, &steps| word << 3 | steps as u16));
        }
    }
}

/// `iq2_xxs`: scale, then for each group four points and its word.
pub(crate) struct Iq2Xxs;

impl Codec for Iq2Xxs {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let unit = get_f16(bytes, 0) / 8.0;
        let word = |group: usize| get_u32(bytes, 6 + 8 * group);
        for (v, run) in runs(codes) {
            let point = IQ2_XXS_GRID[usize::from(bytes[2 + v / 4 * 8 + v % 4])];
            set_signed(run, point, even_signs((word(v / 4) >> (v % 4 * 7)) as u8));
        }
        scales.iter_mut().enumerate().for_each(|(j, scale)| *scale = odd_multiple(unit, word(j) >> 28));
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        static GRID: LazyLock<Grid<8>> = LazyLock::new(|| Grid::new(&IQ2_XXS_GRID));
        GRID.search::<32, 1>(target, Signs::Even, 16, 0.125, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        for (j, bytes) in bytes[2..].chunks_exact_mut(8).enumerate() {
            bytes[..4].iter_mut().zip(&block.points[4 * j..]).for_each(|(byte, &point)| *byte = point as u8);
            put_u32(bytes, 4, group_word(block, j));
        }
    }
}

/// `iq2_xs`: scale, a word of nine bits of point and seven signs for each run, group scales.
pub(crate) struct Iq2Xs;

impl Codec for Iq2Xs {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        for (v, run) in runs(codes) {
            let word = get_u16(bytes, 2 + 2 * v);
            set_signed(run, IQ2_XS_GRID[usize::from(word & 511)], even_signs((word >> 9) as u8));
        }
        read_nibble_scales(get_f16(bytes, 0) / 8.0, &bytes[66..], scales);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        static GRID: LazyLock<Grid<8>> = LazyLock::new(|| Grid::new(&IQ2_XS_GRID));
        GRID.search::<16, 1>(target, Signs::Even, 16, 0.125, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        for (v, (point, signs)) in block.points.into_iter().zip(block.signs).enumerate() {
            put_u16(bytes, 2 + 2 * v, u16::from(signs) << 9 | point);
        }
        Plane::<4, 1>::write(&block.scale_steps, 0, &mut bytes[66..]);
    }
}

/// `iq2_s`: scale, low bytes of points, signs, two high bits of each point, group scales.
pub(crate) struct Iq2S;

impl Codec for Iq2S {
    const GROUP_LEN: usize = 16;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        for (v, run) in runs(codes) {
            let point = usize::from(bytes[66 + v / 4] >> (v % 4 * 2) & 3) << 8 | usize::from(bytes[2 + v]);
            set_signed(run, IQ2_S_GRID[point], bytes[34 + v]);
        }
        read_nibble_scales(get_f16(bytes, 0) / 8.0, &bytes[74..], scales);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        static GRID: LazyLock<Grid<8>> = LazyLock::new(|| Grid::new(&IQ2_S_GRID));
        GRID.search::<16, 1>(target, Signs::Free, 16, 0.125, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        let high = write_low_bytes(block, &mut bytes[2..34]);
        bytes[34..66].copy_from_slice(&block.signs);
        Plane::<2, 1>::write(&high, 0, &mut bytes[66..74]);
        Plane::<4, 1>::write(&block.scale_steps, 0, &mut bytes[74..]);
    }
}

/// `iq3_xxs`: scale, points of four values, a word for each group.
pub(crate) struct Iq3Xxs;

impl Codec for Iq3Xxs {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let unit = get_f16(bytes, 0) / 4.0;
        let word = |group: usize| get_u32(bytes, 66 + 4 * group);
        let point = |u: usize| IQ3_XXS_GRID[usize::from(bytes[2 + u])];
        for (v, run) in runs(codes) {
            set_signed(run, joined(point(2 * v), point(2 * v + 1)), even_signs((word(v / 4) >> (v % 4 * 7)) as u8));
        }
        scales.iter_mut().enumerate().for_each(|(j, scale)| *scale = odd_multiple(unit, word(j) >> 28));
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        static GRID: LazyLock<Grid<4>> = LazyLock::new(|| Grid::new(&IQ3_XXS_GRID));
        GRID.search::<32, 1>(target, Signs::Even, 16, 0.25, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        write_low_bytes(block, &mut bytes[2..66]);
        (0..8).for_each(|j| put_u32(bytes, 66 + 4 * j, group_word(block, j)));
    }
}

/// `iq3_s`: scale, low bytes of points of four values, the high bit of each, signs, group scales.
pub(crate) struct Iq3S;

impl Codec for Iq3S {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        let point =
            |u: usize| IQ3_S_GRID[usize::from(bytes[66 + u / 8] >> (u % 8) & 1) << 8 | usize::from(bytes[2 + u])];
        for (v, run) in runs(codes) {
            set_signed(run, joined(point(2 * v), point(2 * v + 1)), bytes[74 + v]);
        }
        read_nibble_scales(get_f16(bytes, 0), &bytes[106..], scales);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        static GRID: LazyLock<Grid<4>> = LazyLock::new(|| Grid::new(&IQ3_S_GRID));
        GRID.search::<32, 1>(target, Signs::Free, 16, 1.0, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 0, block.scale);
        let high = write_low_bytes(block, &mut bytes[2..66]);
        Plane::<1, 1>::write(&high, 0, &mut bytes[66..74]);
        bytes[74..106].copy_from_slice(&block.signs);
        Plane::<4, 1>::write(&block.scale_steps, 0, &mut bytes[106..]);
    }
}

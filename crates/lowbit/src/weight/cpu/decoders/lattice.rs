//! Blocks of 256 in which each run of four or eight values is a point of a fixed grid.
//!
//! A point is fetched as one word, which has a nibble for each coordinate: its place among the grid's few levels. The
//! signs join as the nibbles' top bits, and a table of sixteen turns the nibbles into codes.

use lowbit_formats::codebook::{IQ1_S_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};

use super::{Decoder, Fields, Group, NIBBLES, biased};
use crate::cpu::simd::Simd;
use crate::weight::cpu::shuffle::nibble;

const IQ2_LEVELS: [i8; 8] = [8, 25, 43, 0, 0, 0, 0, 0];
const IQ3_XXS_LEVELS: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
const IQ3_S_LEVELS: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

static IQ1_POINTS: [u32; 2048] = points(&IQ1_S_GRID, &[-1, 0, 1]);
static IQ2_XXS_POINTS: [u32; 256] = points(&IQ2_XXS_GRID, &IQ2_LEVELS);
static IQ2_XS_POINTS: [u32; 512] = points(&IQ2_XS_GRID, &IQ2_LEVELS);
static IQ2_S_POINTS: [u32; 1024] = points(&IQ2_S_GRID, &IQ2_LEVELS);
static IQ3_XXS_POINTS: [u32; 256] = points(&IQ3_XXS_GRID, &IQ3_XXS_LEVELS);
static IQ3_S_POINTS: [u32; 512] = points(&IQ3_S_GRID, &IQ3_S_LEVELS);

/// In eighths. Here the top bit of a nibble is no sign: it moves a level down an eighth instead of up.
const IQ1_CODES: [u8; 16] = biased([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], 16);
const IQ2_CODES: [u8; 16] = biased(with_signs(IQ2_LEVELS, 1), 64);
/// Halved, which leaves a matmul's accumulators more room.
const IQ3_XXS_CODES: [u8; 16] = biased(with_signs(IQ3_XXS_LEVELS, 2), 32);
const IQ3_S_CODES: [u8; 16] = biased(with_signs(IQ3_S_LEVELS, 1), 16);

const fn points<const DIM: usize, const POINTS: usize>(grid: &[[i8; DIM]; POINTS], levels: &[i8]) -> [u32; POINTS] {
    let mut words = [0; POINTS];
    let mut i = 0;
    while i < POINTS * DIM {
        let mut place = 0;
        while levels[place] != grid[i / DIM][i % DIM] {
            place += 1;
        }
        words[i / DIM] |= (place as u32) << nibble(i % DIM);
        i += 1;
    }
    words
}

const fn with_signs(levels: [i8; 8], divisor: i8) -> [i8; 16] {
    let mut values = [0; 16];
    let mut i = 0;
    while i < 8 {
        (values[i], values[i + 8]) = (levels[i] / divisor, -levels[i] / divisor);
        i += 1;
    }
    values
}

/// A loop that the compiler would not unroll, and so would send the codes through memory.
macro_rules! each_run {
    ($run:ident => $body:block) => {
        each_run!($run => $body, 0 1 2 3)
    };
    ($run:ident => $body:block, $($number:literal)*) => {{$(
        let $run: usize = $number;
        $body
    )*}};
}

impl<S: Simd> Group<S> {
    /// Sets eight codes. Only the top bit of each nibble of `signs` counts.
    #[inline(always)]
    fn set_run(&mut self, simd: S, run: usize, point: S::Words, signs: S::Words, codes: [u8; 16]) {
        let nibbles = point | signs & simd.word(0x8888_8888);
        self.codes[2 * run] = simd.look_up(codes, nibbles & simd.word(NIBBLES));
        self.codes[2 * run + 1] = simd.look_up(codes, nibbles >> 4 & simd.word(NIBBLES));
    }
}

/// The factor of a group whose field holds `steps`, where `unit` scales the block's f16.
#[inline(always)]
fn odd_multiple<S: Simd>(simd: S, scale: S::Floats, unit: f32, steps: S::Words) -> S::Floats {
    scale * simd.mul_add(simd.convert(steps), simd.float(2.0 * unit), simd.float(unit))
}

/// The factors of the two halves of a group, from an array of nibbles.
#[inline(always)]
fn nibble_factors<S: Simd>(block: Fields<S>, at: usize, group: usize) -> Group<S> {
    let mut out = Group::scaled(block.simd, block.f16(0));
    for half in 0..2 {
        out.factors[half] = odd_multiple(block.simd, block.f16(0), 0.125, block.item(at, 4, 2 * group + half));
    }
    out
}

/// Replaces the top four bits by the eighth signs, which make the number of each run's set signs even.
#[inline(always)]
fn even_signs<S: Simd>(simd: S, word: S::Words) -> S::Words {
    let seven = word & simd.word(0x0FFF_FFFF);
    let mut parity = seven;
    for shift in [16, 8, 4] {
        parity = parity ^ parity << shift;
    }
    seven | parity & simd.word(0xF000_0000)
}

/// A point's number, from byte `byte` of a word and the bits above it.
#[inline(always)]
fn joined<S: Simd>(simd: S, low: S::Words, byte: usize, high: S::Words) -> S::Words {
    low >> (8 * byte) & simd.word(255) | high << 8
}

pub(crate) struct Iq1S;

impl Decoder for Iq1S {
    const BYTES: usize = 50;
    const GROUPS: usize = 8;
    const BITS: u32 = 5;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let half = block.item(34, 16, group);
        let mut out = Group::scaled(simd, odd_multiple(simd, block.f16(0), 0.125, half >> 12 & simd.word(7)));
        each_run!(run => {
            let point = simd.gather(&IQ1_POINTS, joined(simd, block.word(2 + 4 * group), run, half >> (3 * run)));
            out.set_run(simd, run, point, half << 16 >> 31, IQ1_CODES);
        });
        out
    }
}

pub(crate) struct Iq1M;

impl Decoder for Iq1M {
    const BYTES: usize = 56;
    const GROUPS: usize = 8;
    const BITS: u32 = 5;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let high = block.item(32, 16, group);
        let mut out = Group::scaled(simd, block.f16(54));
        for half in 0..2 {
            let steps =
                block.item(48, 2, 2 * group + half) | (block.half(52) >> (2 * group + half) & simd.word(1)) << 2;
            out.factors[half] = odd_multiple(simd, block.f16(54), 0.125, steps);
        }
        each_run!(run => {
            let point = simd.gather(&IQ1_POINTS, joined(simd, block.word(4 * group), run, high >> (4 * run)));
            out.set_run(simd, run, point, high << (28 - 4 * run) >> 31, IQ1_CODES);
        });
        out
    }
}

pub(crate) struct Iq2Xxs;

impl Decoder for Iq2Xxs {
    const BYTES: usize = 66;
    const GROUPS: usize = 8;
    const BITS: u32 = 7;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let at = 2 + 8 * group;
        let mut out = Group::scaled(simd, odd_multiple(simd, block.f16(0), 0.125, block.item(at + 4, 4, 7)));
        let signs = even_signs(simd, block.word(at + 4));
        each_run!(run => {
            out.set_run(simd, run, block.entry(&IQ2_XXS_POINTS, at, run), signs << (3 - run), IQ2_CODES);
        });
        out
    }
}

pub(crate) struct Iq2Xs;

impl Decoder for Iq2Xs {
    const BYTES: usize = 74;
    const GROUPS: usize = 8;
    const BITS: u32 = 7;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let low = block.word(2 + 8 * group);
        let word = block.word(6 + 8 * group);
        let mut out = nibble_factors(block, 66, group);
        let signs = even_signs(simd, word);
        each_run!(run => {
            let point = simd.gather(&IQ2_XS_POINTS, joined(simd, low, run, word >> (28 + run)));
            out.set_run(simd, run, point, signs << (3 - run), IQ2_CODES);
        });
        out
    }
}

pub(crate) struct Iq2S;

impl Decoder for Iq2S {
    const BYTES: usize = 82;
    const GROUPS: usize = 8;
    const BITS: u32 = 7;
    const HALVES: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let low = block.word(2 + 4 * group);
        let high = block.item(66, 8, group);
        let mut out = nibble_factors(block, 74, group);
        each_run!(run => {
            let point = simd.gather(&IQ2_S_POINTS, joined(simd, low, run, high >> (2 * run)));
            out.set_run(simd, run, point, block.word(34 + 4 * group) << (3 - run), IQ2_CODES);
        });
        out
    }
}

pub(crate) struct Iq3Xxs;

impl Decoder for Iq3Xxs {
    const BYTES: usize = 98;
    const GROUPS: usize = 8;
    const BITS: u32 = 6;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let word = 66 + 4 * group;
        let mut out = Group::scaled(simd, odd_multiple(simd, block.f16(0), 0.5, block.item(word, 4, 7)));
        let signs = even_signs(simd, block.word(word));
        each_run!(run => {
            let at = 2 + 8 * group + run / 2 * 4;
            let byte = run % 2 * 2;
            let points = block.entry(&IQ3_XXS_POINTS, at, byte) | block.entry(&IQ3_XXS_POINTS, at, byte + 1) << 4;
            out.set_run(simd, run, points, signs << (3 - run), IQ3_XXS_CODES);
        });
        out
    }
}

pub(crate) struct Iq3S;

impl Decoder for Iq3S {
    const BYTES: usize = 110;
    const GROUPS: usize = 8;
    const BITS: u32 = 5;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S> {
        let simd = block.simd;
        let high = block.item(66, 8, group);
        let mut out = Group::scaled(simd, odd_multiple(simd, block.f16(0), 1.0, block.item(106, 4, group)));
        each_run!(run => {
            let low = block.word(2 + 8 * group + run / 2 * 4);
            let mut points = simd.word(0);
            for half in 0..2 {
                let u = 2 * run + half;
                points = points | simd.gather(&IQ3_S_POINTS, joined(simd, low, u % 4, high >> u)) << (4 * half);
            }
            out.set_run(simd, run, points, block.word(74 + 4 * group) << (3 - run), IQ3_S_CODES);
        });
        out
    }
}

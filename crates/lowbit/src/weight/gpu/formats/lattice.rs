//! The rules of the lattice formats, in which an index stands for a run of eight columns, or for half of one.
//!
//! A strand owns one whole run of each span of 32 columns: run `quarter` of span `g` is run 4g + quarter of the block.

use lowbit_formats::codebook::*;

use super::super::rule::{Bits, Rule, bits, half};
use crate::Format;

/// The column of a run that each nibble of a word of signs belongs to.
const IN_ORDER: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const BY_HALVES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub(super) fn rule(format: Format) -> Option<Rule> {
    let rule = |decoder, codebook| Rule { codebook, ..Rule::new(format, decoder, 256) };
    let nibble = |start: usize| move |j: usize| [bits(start, 4 * j, 4)];
    // Of a span's eight half runs, those of strand `l`. It looks up first the one that holds its own pair.
    let halves = |l: usize| [2 * l + l / 2, 2 * l + 1 - l / 2];
    Some(match format {
        Format::Iq2Xxs => rule("Iq2Xxs", by_signed_byte(ranks(&IQ2_XXS_GRID)))
            .signs(&IN_ORDER[..7], |g, l| bits(6 + 8 * g, 7 * l, 1))
            .runs(|g, l| [bits(2 + 8 * g + l, 0, 8)])
            .per_group(|g| [bits(6 + 8 * g, 28, 4)])
            .common([half(0)]),
        Format::Iq2Xs => rule("Iq2Xs", ranks(&IQ2_XS_GRID))
            .signs(&IN_ORDER[..7], |g, l| bits(2 + 8 * g + 2 * l, 9, 1))
            .runs(|g, l| [bits(2 + 8 * g + 2 * l, 0, 9)])
            .per_group(nibble(66))
            .common([half(0)]),
        Format::Iq2S => rule("Iq2S", ranks(&IQ2_S_GRID))
            .signs(&IN_ORDER, |g, l| bits(34 + 4 * g + l, 0, 1))
            .runs(|g, l| [bits(2 + 4 * g + l, 0, 8), bits(66 + g, 2 * l, 2)])
            .per_group(nibble(74))
            .common([half(0)]),
        Format::Iq3Xxs => rule("Iq3Xxs", by_signed_byte(codes(&IQ3_XXS_GRID)))
            .signs(&BY_HALVES[..7], |g, l| bits(66 + 4 * g, 7 * l, 1))
            .runs(|g, l| halves(l).map(|u| bits(2 + 8 * g + u, 0, 8)))
            .per_group(|g| [bits(66 + 4 * g, 28, 4)])
            .common([half(0)]),
        Format::Iq3S => rule("Iq3S", codes(&IQ3_S_GRID))
            .signs(&BY_HALVES, |g, l| bits(74 + 4 * g + l, 0, 1))
            .runs(|g, l| halves(l).into_iter().flat_map(move |u| [bits(2 + 8 * g + u, 0, 8), bits(66 + g, u, 1)]))
            .per_group(nibble(106))
            .common([half(0)]),
        Format::Iq1S => rule("Iq1S", ranks(&IQ1_S_GRID))
            .runs(|g, l| [bits(2 + 4 * g + l, 0, 8), bits(34 + 2 * g, 3 * l, 3)])
            .common((0..8).map(|g| bits(34 + 2 * g, 12, 4)))
            .common([half(0)]),
        Format::Iq1M => rule("Iq1M", ranks(&IQ1_S_GRID))
            .runs(|g, l| [bits(4 * g + l, 0, 8), bits(32 + 2 * g, 4 * l, 4)])
            .common((0..4).map(|i| bits(48 + 2 * i, 12, 4)))
            .common((0..4).map(|i| bits(48 + 2 * i, 0, 12))),
        _ => return None,
    })
}

impl Rule {
    /// The fields of each of a strand's runs, given its span and its place in the span.
    fn runs<I: IntoIterator<Item = Bits>>(self, fields: impl Fn(usize, usize) -> I) -> Self {
        let fields = &fields;
        self.own(|quarter| (0..8).flat_map(move |span| fields(span, quarter)))
    }

    /// The signs of these columns of each run, counted from the one that `first` finds. A nibble holds one column's
    /// signs in four spans, so a shift and a mask line a run's signs up with its codebook entry.
    fn signs(self, columns: &[usize], first: impl Fn(usize, usize) -> Bits) -> Self {
        let first = &first;
        let count = columns.len();
        self.own(|quarter| {
            let sign = move |at: usize| first(at / (4 * count) * 4 + at % 4, quarter).start + columns[at / 4 % count];
            (0..8 * count).map(move |at| bits(0, sign(at), 1))
        })
    }
}

/// Reorders 256 entries so that their indices, read as signed, count from the middle.
fn by_signed_byte(mut codebook: Vec<u8>) -> Vec<u8> {
    let half = codebook.len() / 2;
    codebook.rotate_left(half);
    codebook
}

/// A grid with a code for each coordinate.
fn codes(grid: &[[i8; 4]]) -> Vec<u8> {
    grid.as_flattened().iter().map(|&value| value as u8 ^ 0x80).collect()
}

/// A grid with a nibble for each coordinate: its rank among the values that occur.
fn ranks(grid: &[[i8; 8]]) -> Vec<u8> {
    let mut levels = grid.as_flattened().to_vec();
    levels.sort_unstable();
    levels.dedup();
    let rank = |value: i8| levels.partition_point(|&level| level < value) as u8;
    grid.as_flattened().chunks(2).map(|pair| rank(pair[0]) | rank(pair[1]) << 4).collect()
}

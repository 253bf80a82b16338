//! Where a rule's strings lie in a tile.
//!
//! A string is cut into pieces of 16 bytes, then 8, 4, 2 and 1. A tile holds each piece of all 64 strands side by side,
//! so that a wave loads it in one access, and then the pieces of the 16 rows' common strings.

use std::sync::LazyLock;

use super::rule::{Bits, Rule};
use crate::Format;

pub(crate) const TILE_ROWS: usize = 16;
pub(super) const MAX_DEPTH: usize = 256;

/// The most bytes in a row of a tile.
const MAX_ROW_BYTES: usize = 256;

/// A tile's bytes, in any order.
type TileBytes = [u8; TILE_ROWS * MAX_ROW_BYTES];

/// Moves bits that lie within one byte on both sides. Between a row's blocks and its strings, one after another.
struct Move {
    from: u8,
    to: u8,
    /// How far left they go, in a word of 64 bits.
    rotation: u8,
    /// The bits, in each byte of such a word.
    mask: u64,
}

impl Move {
    /// Of `width` bits, from one bit of a row to another.
    fn new(from: usize, to: usize, width: usize) -> Self {
        let mask = u64::from_ne_bytes([(((1u16 << width) - 1) << (from % 8)) as u8; 8]);
        Self { from: (from / 8) as u8, to: (to / 8) as u8, rotation: ((64 + to % 8 - from % 8) % 64) as u8, mask }
    }
}

/// A run of a row's strings that is contiguous in a tile too.
struct Piece {
    start: usize,
    len: usize,
    /// Where the first row has it in a tile, and how much further each next row does.
    place: usize,
    row_step: usize,
}

impl Piece {
    /// Copies it for each row. With the length known, each copy is one instruction.
    fn copy(&self, from: &[u8], from_step: usize, to: &mut [u8], to_step: usize) {
        fn rows<const LEN: usize>(from: &[u8], from_step: usize, to: &mut [u8], to_step: usize) {
            (0..TILE_ROWS).for_each(|row| to[row * to_step..][..LEN].copy_from_slice(&from[row * from_step..][..LEN]));
        }
        let by_len = [rows::<1>, rows::<2>, rows::<4>, rows::<8>, rows::<16>];
        by_len[self.len.ilog2() as usize](from, from_step, to, to_step);
    }
}

/// How one format lies in a tile.
pub(crate) struct TileLayout {
    pub format: Format,
    /// The name of its decoder in device code.
    pub decoder: &'static str,
    /// The columns of a tile.
    pub depth: usize,
    /// The table that its decoder reads, if any.
    pub codebook: Vec<u8>,
    /// The bytes of `depth` columns in a file.
    pub(super) row_bytes: usize,
    moves: Vec<Move>,
    moves_back: Vec<Move>,
    pieces: Vec<Piece>,
}

impl TileLayout {
    pub fn of(format: Format) -> Option<&'static Self> {
        static LAYOUTS: LazyLock<Vec<TileLayout>> = LazyLock::new(|| {
            Format::ALL.iter().copied().filter_map(super::formats::rule).map(TileLayout::new).collect()
        });
        LAYOUTS.iter().find(|layout| layout.format == format)
    }

    fn new(Rule { format, decoder, depth, own, common, codebook }: Rule) -> Self {
        let row_bytes = format.row_bytes(depth).expect("a tile holds whole blocks");
        assert!(row_bytes <= MAX_ROW_BYTES);
        let mut layout = Self {
            format,
            decoder,
            depth,
            codebook,
            row_bytes,
            moves: Vec::new(),
            moves_back: Vec::new(),
            pieces: Vec::new(),
        };
        let start = layout.place(0, &own);
        layout.place(start, &[common]);
        layout
    }

    /// Lays out the strings that each row has, after the `start` bytes of its others. Gives the bytes of them all.
    fn place(&mut self, start: usize, strings: &[Vec<Bits>]) -> usize {
        let len = strings[0].iter().map(|field| field.width).sum::<usize>() / 8;
        for (index, string) in strings.iter().enumerate() {
            let string_start = start + index * len;
            let mut done = 0;
            while done < len {
                let size = 1 << (len - done).min(16).ilog2();
                let place = TILE_ROWS * (start + strings.len() * done) + index * size;
                self.pieces.push(Piece {
                    start: string_start + done,
                    len: size,
                    place,
                    row_step: strings.len() * size,
                });
                done += size;
            }

            let mut to = 8 * string_start;
            for &Bits { start: mut from, mut width } in string {
                while width > 0 {
                    let run = width.min(8 - from % 8).min(8 - to % 8);
                    self.moves.push(Move::new(from, to, run));
                    self.moves_back.push(Move::new(to, from, run));
                    from += run;
                    to += run;
                    width -= run;
                }
            }
        }
        start + strings.len() * len
    }

    /// The size of a tile, which is that of its blocks in a file.
    pub fn bytes(&self) -> usize {
        TILE_ROWS * self.row_bytes
    }

    /// Makes a tile of its rows' blocks, which lie one after another.
    pub(super) fn pack(&self, blocks: &[u8], tile: &mut [u8]) {
        let strings = self.move_bits(blocks, &self.moves);
        for piece in &self.pieces {
            piece.copy(&strings[piece.start..], self.row_bytes, &mut tile[piece.place..], piece.row_step);
        }
    }

    /// Undoes [`pack`](Self::pack).
    pub(super) fn unpack(&self, tile: &[u8], blocks: &mut [u8]) {
        for piece in &self.pieces {
            piece.copy(&tile[piece.place..], piece.row_step, &mut blocks[piece.start..], self.row_bytes);
        }
        let moved = self.move_bits(blocks, &self.moves_back);
        blocks.copy_from_slice(&moved[..self.bytes()]);
    }

    /// Makes each move in all 16 rows at once: with the rows transposed, two words hold the same byte of each.
    fn move_bits(&self, rows: &[u8], moves: &[Move]) -> TileBytes {
        let len = self.bytes();
        let (mut first, mut second): (TileBytes, TileBytes) = ([0; _], [0; _]);
        // Four perfect shuffles transpose a matrix of 16 rows.
        interleave(rows, &mut first[..len]);
        interleave(&first[..len], &mut second[..len]);
        interleave(&second[..len], &mut first[..len]);
        interleave(&first[..len], &mut second[..len]);

        first[..len].fill(0);
        let (sources, targets) = (second.as_chunks::<TILE_ROWS>().0, first.as_chunks_mut::<TILE_ROWS>().0);
        for &Move { from, to, rotation, mask } in moves {
            let source: [u64; 2] = bytemuck::cast(sources[usize::from(from)]);
            let target: [u64; 2] = bytemuck::cast(targets[usize::from(to)]);
            let moved = [0, 1].map(|half| target[half] | (source[half] & mask).rotate_left(rotation.into()));
            targets[usize::from(to)] = bytemuck::cast(moved);
        }

        for _ in 0..2 {
            deinterleave(&first[..len], &mut second[..len]);
            deinterleave(&second[..len], &mut first[..len]);
        }
        first
    }
}

/// A perfect shuffle: the bytes of the two halves in turn.
fn interleave(from: &[u8], to: &mut [u8]) {
    let (low, high) = from.split_at(from.len() / 2);
    for (pair, (&low, &high)) in to.as_chunks_mut().0.iter_mut().zip(low.iter().zip(high)) {
        *pair = [low, high];
    }
}

fn deinterleave(from: &[u8], to: &mut [u8]) {
    let (low, high) = to.split_at_mut(from.len() / 2);
    // In this form the compiler vectorizes it.
    for (half, shift) in [(low, 0), (high, 8)] {
        for (byte, &pair) in half.iter_mut().zip(from.as_chunks().0) {
            *byte = (u16::from_le_bytes(pair) >> shift) as u8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_moves_each_bit_to_a_place_of_its_own() {
        for layout in Format::ALL.iter().map(|&format| TileLayout::of(format).unwrap()) {
            let mut taken = vec![0u8; layout.bytes()];
            for (line, bit) in
                [0, TILE_ROWS - 1].into_iter().flat_map(|l| (0..8 * layout.row_bytes).map(move |b| (l, b)))
            {
                let [mut blocks, mut tile, mut back] = [(); 3].map(|()| vec![0u8; layout.bytes()]);
                blocks[line * layout.row_bytes + bit / 8] = 1 << (bit % 8);
                layout.pack(&blocks, &mut tile);
                layout.unpack(&tile, &mut back);
                assert!(back == blocks, "{} bit {bit}", layout.format);
                assert_eq!(tile.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1, "{} bit {bit}", layout.format);
                for (taken, new) in taken.iter_mut().zip(tile) {
                    assert_eq!(*taken & new, 0, "{} bit {bit}", layout.format);
                    *taken |= new;
                }
            }
        }
    }
}

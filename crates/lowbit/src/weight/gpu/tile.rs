//! Where a rule's strings lie in a tile.
//!
//! A string is cut into pieces of 16 bytes, then 8, 4, 2 and 1. A tile holds each piece of all 64 strands side by side,
//! so that a wave loads it in one access, and then the pieces of the 16 rows' common strings.

use std::sync::LazyLock;

use super::rule::{Bits, Rule};
use crate::Format;

pub(crate) const TILE_ROWS: usize = 16;
pub(super) const MAX_DEPTH: usize = 256;

/// Moves bits that lie within one byte on both sides.
struct Move {
    from: u16,
    to: u16,
    /// How far `to` advances with each row.
    row_step: u8,
    mask: u8,
    rotation: u8,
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
        let mut layout = Self { format, decoder, depth, codebook, row_bytes, moves: Vec::new() };
        let start = layout.place(0, &own);
        layout.place(start, &[common]);
        layout
    }

    /// Lays out the strings that each row has, from byte `start` of the tile. Gives the byte after them.
    fn place(&mut self, start: usize, strings: &[Vec<Bits>]) -> usize {
        let len = strings[0].iter().map(|field| field.width).sum::<usize>() / 8;
        // For each byte of a string: where its piece begins, and the piece's size.
        let mut pieces = Vec::new();
        while pieces.len() < len {
            let size = 1 << (len - pieces.len()).min(16).ilog2();
            pieces.extend(std::iter::repeat_n((pieces.len(), size), size));
        }
        for (index, string) in strings.iter().enumerate() {
            let mut to = 0;
            for &Bits { start: mut from, mut width } in string {
                while width > 0 {
                    let run = width.min(8 - from % 8).min(8 - to % 8);
                    let (first, size) = pieces[to / 8];
                    self.moves.push(Move {
                        from: (from / 8) as u16,
                        to: (start + TILE_ROWS * strings.len() * first + index * size + to / 8 - first) as u16,
                        row_step: (strings.len() * size) as u8,
                        mask: (((1u16 << run) - 1) << (from % 8)) as u8,
                        rotation: (to.wrapping_sub(from) % 8) as u8,
                    });
                    from += run;
                    to += run;
                    width -= run;
                }
            }
        }
        start + TILE_ROWS * strings.len() * len
    }

    /// The size of a tile, which is that of its blocks in a file.
    pub fn bytes(&self) -> usize {
        TILE_ROWS * self.row_bytes
    }

    /// Adds row `line` to a tile that began as zeros. `blocks` may stop short of the tile's depth.
    pub(super) fn pack_row(&self, blocks: &[u8], line: usize, tile: &mut [u8]) {
        for step in &self.moves {
            let bits = blocks.get(usize::from(step.from)).map_or(0, |byte| byte & step.mask);
            tile[usize::from(step.to) + line * usize::from(step.row_step)] |= bits.rotate_left(step.rotation.into());
        }
    }

    /// Undoes [`pack_row`](Self::pack_row), into blocks that began as zeros.
    pub(super) fn unpack_row(&self, tile: &[u8], line: usize, blocks: &mut [u8]) {
        for step in &self.moves {
            if let Some(byte) = blocks.get_mut(usize::from(step.from)) {
                let bits = tile[usize::from(step.to) + line * usize::from(step.row_step)];
                *byte |= bits.rotate_right(step.rotation.into()) & step.mask;
            }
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
                let (mut blocks, mut tile) = (vec![0u8; layout.row_bytes], vec![0u8; layout.bytes()]);
                blocks[bit / 8] = 1 << (bit % 8);
                layout.pack_row(&blocks, line, &mut tile);
                assert_eq!(tile.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1, "{} bit {bit}", layout.format);
                for (taken, new) in taken.iter_mut().zip(tile) {
                    assert_eq!(*taken & new, 0, "{} bit {bit}", layout.format);
                    *taken |= new;
                }
            }
        }
    }
}

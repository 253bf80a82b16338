//! Packing rules: where each bit of a file's blocks goes in a tile.
//!
//! A row of a tile is shared by four lanes, and a lane's quarter of a row is a *strand*. Of every step of 16 columns,
//! quarter q holds the columns 2q, 2q + 1, 2q + 8 and 2q + 9, as NVIDIA's matrix instructions want them. A tile is a
//! list of sections, each with an item for every strand or for every row, so a wave reads a section in one access.
//! A rule lists the sections in the order in which the format's decoder reads them.

use std::sync::LazyLock;

use crate::Format;

pub(crate) const TILE_ROWS: usize = 16;
pub(super) const MAX_DEPTH: usize = 256;

/// A run of bits in the blocks that cover one row of a tile.
#[derive(Clone, Copy)]
pub(super) struct Bits {
    start: usize,
    width: usize,
}

/// `width` bits, from bit `bit` counted from byte `byte`.
pub(super) fn bits(byte: usize, bit: usize, width: usize) -> Bits {
    Bits { start: 8 * byte + bit, width }
}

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
    /// The bytes of `depth` columns in a file.
    pub(super) row_bytes: usize,
    bytes: usize,
    moves: Vec<Move>,
}

impl TileLayout {
    pub fn of(format: Format) -> Option<&'static Self> {
        static LAYOUTS: LazyLock<Vec<TileLayout>> =
            LazyLock::new(|| Format::ALL.iter().copied().filter_map(super::formats::rule).collect());
        LAYOUTS.iter().find(|layout| layout.format == format)
    }

    /// The size of a tile.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds row `line` to a tile that began as zeros. `blocks` may stop short of the tile's depth.
    pub(super) fn pack_row(&self, blocks: &[u8], line: usize, tile: &mut [u8]) {
        for step in &self.moves {
            let bits = blocks.get(usize::from(step.from)).map_or(0, |byte| byte & step.mask);
            tile[usize::from(step.to) + line * usize::from(step.row_step)] |= bits.rotate_left(step.rotation.into());
        }
    }

    pub(super) fn new(format: Format, decoder: &'static str, depth: usize) -> Self {
        let row_bytes = format.row_bytes(depth).expect("a tile holds whole blocks");
        Self { format, decoder, depth, row_bytes, bytes: 0, moves: Vec::new() }
    }

    /// A section that `Strand::own` reads: the fields of each quarter, from the lowest bit up.
    pub(super) fn per_strand<I: IntoIterator<Item = Bits>>(self, fields: impl Fn(usize) -> I) -> Self {
        self.per_row((0..4).flat_map(fields))
    }

    /// A section that `Strand::common` reads.
    pub(super) fn per_row(mut self, fields: impl IntoIterator<Item = Bits>) -> Self {
        let fields: Vec<Bits> = fields.into_iter().collect();
        let row_step = fields.iter().map(|field| field.width).sum::<usize>() / 8;
        let mut to = 8 * self.bytes;
        for Bits { mut start, mut width } in fields {
            while width > 0 {
                let run = width.min(8 - start % 8).min(8 - to % 8);
                self.moves.push(Move {
                    from: (start / 8) as u16,
                    to: (to / 8) as u16,
                    row_step: row_step as u8,
                    mask: (((1u16 << run) - 1) << (start % 8)) as u8,
                    rotation: (to.wrapping_sub(start) % 8) as u8,
                });
                (start, to, width) = (start + run, to + run, width - run);
            }
        }
        self.bytes += TILE_ROWS * row_step;
        self
    }

    /// The sections that a `Plane` reads: 1, 2, 4 or 8 bits of every code. `code` finds them for an element of a block.
    ///
    /// Each byte of a word holds one column of several steps, so a shift and a mask leave a step's four codes. The
    /// bytes stand for the strand's columns 0, 2, 1 and 3, so that one more mask leaves two neighbours as two halves.
    pub(super) fn plane(self, code: impl Fn(usize) -> Bits) -> Self {
        let (format, width) = (self.format, code(0).width);
        let steps_a_word = 8 / width;
        self.words(width, |quarter, word| {
            let steps = word * steps_a_word..(word + 1) * steps_a_word;
            let columns = [0, 2, 1, 3].into_iter().flat_map(|i| steps.clone().map(move |s| column(s, quarter, i)));
            columns.map(|at| in_block(format, at / format.block_len(), code(at % format.block_len()))).collect()
        })
    }

    /// The sections of a dense format: each strand's values in order.
    pub(super) fn values(self) -> Self {
        let size = self.format.block_bytes();
        self.words(8 * size, |quarter, word| {
            let values = word * 4 / size..(word + 1) * 4 / size;
            values.map(|i| bits(size * column(i / 4, quarter, i % 4), 0, 8 * size)).collect()
        })
    }

    /// A section with the same fields of each block in a strand's share of the row: a quarter of its blocks, in order.
    pub(super) fn per_block<const N: usize>(self, fields: [Bits; N]) -> Self {
        let (format, owned) = (self.format, self.depth / self.format.block_len() / 4);
        self.per_strand(|quarter| {
            (quarter * owned..(quarter + 1) * owned).flat_map(move |block| fields.map(|f| in_block(format, block, f)))
        })
    }

    /// `width` bits for each column, as words in sections of up to 16 bytes a strand.
    fn words(mut self, width: usize, word: impl Fn(usize, usize) -> Vec<Bits>) -> Self {
        let count = self.depth * width / 128;
        for first in (0..count).step_by(4) {
            let word = &word;
            self = self.per_strand(|quarter| (first..count.min(first + 4)).flat_map(move |i| word(quarter, i)));
        }
        self
    }
}

/// The i-th of a quarter's four columns in a step.
fn column(step: usize, quarter: usize, i: usize) -> usize {
    16 * step + 2 * quarter + i % 2 + 8 * (i / 2)
}

fn in_block(format: Format, block: usize, field: Bits) -> Bits {
    bits(block * format.block_bytes(), field.start, field.width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_moves_each_bit_to_a_place_of_its_own_and_adds_none() {
        for layout in Format::ALL.iter().filter_map(|&format| TileLayout::of(format)) {
            assert_eq!(layout.bytes(), TILE_ROWS * layout.row_bytes, "{}", layout.format);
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

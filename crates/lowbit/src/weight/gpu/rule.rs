//! Packing rules: which bits of a file's blocks each lane gets.
//!
//! A row of a tile is shared by four lanes, and a lane's quarter of a row is a *strand*. Of every step of 16 columns,
//! quarter q holds the columns 2q, 2q + 1, 2q + 8 and 2q + 9, as NVIDIA's matrix instructions want them. A rule deals
//! the row's bits into five strings: one that each strand owns, and one that the four have in common.

use crate::Format;

/// A run of bits in the blocks that cover one row of a tile.
#[derive(Clone, Copy)]
pub(super) struct Bits {
    pub start: usize,
    pub width: usize,
}

/// `width` bits, from bit `bit` counted from byte `byte`.
pub(super) fn bits(byte: usize, bit: usize, width: usize) -> Bits {
    Bits { start: 8 * byte + bit, width }
}

/// The f16 at a byte.
pub(super) fn half(byte: usize) -> Bits {
    bits(byte, 0, 16)
}

/// The i-th of a quarter's four columns in a step.
pub(super) fn column(step: usize, quarter: usize, i: usize) -> usize {
    16 * step + 2 * quarter + i % 2 + 8 * (i / 2)
}

/// With a strand's columns in this order in the bytes of a word, a mask leaves two neighbours as its two halves.
pub(super) const INTERLEAVED: [usize; 4] = [0, 2, 1, 3];

/// Each method appends to a string, from its lowest bit up.
pub(super) struct Rule {
    pub format: Format,
    /// The name of the format's decoder in device code.
    pub decoder: &'static str,
    /// The columns of a tile.
    pub depth: usize,
    pub own: [Vec<Bits>; 4],
    pub common: Vec<Bits>,
    /// A table for the decoder.
    pub codebook: Vec<u8>,
}

impl Rule {
    pub fn new(format: Format, decoder: &'static str, depth: usize) -> Self {
        Self { format, decoder, depth, own: Default::default(), common: Vec::new(), codebook: Vec::new() }
    }

    pub fn own<I: IntoIterator<Item = Bits>>(mut self, fields: impl Fn(usize) -> I) -> Self {
        for (quarter, own) in self.own.iter_mut().enumerate() {
            own.extend(fields(quarter));
        }
        self
    }

    pub fn common(mut self, fields: impl IntoIterator<Item = Bits>) -> Self {
        self.common.extend(fields);
        self
    }

    /// The bits that `code` finds for an element of a block, for each of a strand's columns in turn.
    pub fn in_order(self, code: impl Fn(usize) -> Bits) -> Self {
        let order: Vec<_> = (0..self.depth / 4).map(|at| (at / 4, at % 4)).collect();
        self.codes(&order, code)
    }

    /// The same for `Strand::plane`, with 1, 2 or 4 bits of every code: each byte of a word holds one column of
    /// several steps, so that one shift brings a step's four codes into place.
    pub fn plane(self, code: impl Fn(usize) -> Bits) -> Self {
        let steps = 8 / code(0).width;
        let place = |at: usize| (at / (4 * steps) * steps + at % steps, INTERLEAVED[at / steps % 4]);
        let order: Vec<_> = (0..self.depth / 4).map(place).collect();
        self.codes(&order, code)
    }

    /// The same fields of each block in a strand's share of the row, which is a quarter of the blocks.
    pub fn per_block(self, fields: Bits) -> Self {
        let format = self.format;
        let owned = self.depth / self.format.block_len() / 4;
        self.own(|quarter| (quarter * owned..(quarter + 1) * owned).map(move |block| in_block(format, block, fields)))
    }

    /// The fields of each group in a strand's share of the row, which is a quarter of the groups.
    pub fn per_group<I: IntoIterator<Item = Bits>>(self, fields: impl Fn(usize) -> I) -> Self {
        let owned = self.depth / self.format.group_len() / 4;
        self.own(|quarter| (quarter * owned..(quarter + 1) * owned).flat_map(&fields))
    }

    fn codes(self, order: &[(usize, usize)], code: impl Fn(usize) -> Bits) -> Self {
        let format = self.format;
        let len = self.format.block_len();
        let code = &code;
        self.own(|quarter| {
            let columns = order.iter().map(move |&(step, i)| column(step, quarter, i));
            columns.map(move |at| in_block(format, at / len, code(at % len)))
        })
    }
}

fn in_block(format: Format, block: usize, field: Bits) -> Bits {
    bits(block * format.block_bytes(), field.start, field.width)
}

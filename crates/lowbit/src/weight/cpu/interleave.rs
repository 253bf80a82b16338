//! The order of bytes in an interleaved panel.

use std::iter::StepBy;
use std::ops::Range;

use super::PANEL;
use super::shuffle::{self, Shuffle};
use crate::Format;
use crate::cpu::simd::Simd;

/// A block is cut into fields: a stretch of words of four bytes, and around it halves of two, with a single byte if one
/// is left. A panel holds each field of its 32 rows side by side, so the field at byte `at` of a row starts at byte
/// `32 * at` of the panel.
pub(crate) struct Interleaving {
    block_bytes: usize,
    words: Range<usize>,
    /// What first moves bits within a block, and the bytes at which it does.
    shuffle: Option<(&'static Shuffle, StepBy<Range<usize>>)>,
}

impl Interleaving {
    pub fn of(format: Format) -> Option<Self> {
        use Format::*;
        let block_bytes = format.block_bytes();
        let words = match format {
            F16 | Bf16 => 0..0,
            F32 | Fp8 | Nvfp4 | Nvfp4Scaled => 0..block_bytes,
            Q3K | Q6K | Tq1_0 | Tq2_0 => 0..block_bytes - 2,
            Q2K | Iq1M => 0..block_bytes - 4,
            Mxfp4 | Int8 => 1..block_bytes,
            Q4_0 | Q5_0 | Q8_0 | Q1_0 | Q2_0 | Iq4Nl | Iq1S | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => 2..block_bytes,
            Int4 | Int5 => 3..block_bytes,
            Q4_1 | Q5_1 | Q8_1 | Q4K | Q5K | Iq4Xs => 4..block_bytes,
            _ => return None,
        };
        let every = |step, bytes: Range<usize>, shuffle| Some((shuffle, bytes.step_by(step)));
        let shuffle = match format {
            Q5_0 => every(4, 2..6, &shuffle::COLUMN_BITS),
            Q5_1 => every(4, 4..8, &shuffle::COLUMN_BITS),
            Q1_0 => every(4, 2..18, &shuffle::COLUMN_BITS),
            Q2_0 => every(4, 2..18, &shuffle::COLUMN_PAIRS),
            Int5 => every(4, 67..83, &shuffle::COLUMN_BITS),
            Iq1M => every(8, 48..56, &shuffle::IQ1_M_SCALES),
            Iq2Xxs => every(8, 6..66, &shuffle::SEVEN_SIGNS),
            Iq2Xs => every(8, 2..66, &shuffle::IQ2_XS_RUNS),
            Iq2S => every(4, 34..66, &shuffle::EIGHT_SIGNS),
            Iq3Xxs => every(4, 66..98, &shuffle::SEVEN_SIGNS),
            Iq3S => every(4, 74..106, &shuffle::EIGHT_SIGNS),
            _ => None,
        };
        Some(Self { block_bytes, words, shuffle })
    }

    /// The start and the size of each field in `bytes` bytes of a row.
    #[inline(always)]
    fn for_each_field(&self, bytes: usize, mut visit: impl FnMut(usize, usize)) {
        for block in (0..bytes).step_by(self.block_bytes) {
            let mut at = 0;
            while at < self.block_bytes {
                let size = match at {
                    _ if self.words.contains(&at) => 4,
                    _ if at + 1 == self.words.start => 1,
                    _ => 2,
                };
                visit(block + at, size);
                at += size;
            }
        }
    }

    fn for_each_shuffled(&self, blocks: &mut [u8], apply: impl Fn(&Shuffle, &mut [u8])) {
        let Some((shuffle, starts)) = &self.shuffle else { return };
        for block in blocks.chunks_mut(self.block_bytes) {
            starts.clone().for_each(|start| apply(shuffle, &mut block[start..]));
        }
    }

    /// Interleaves up to 32 rows, which it spoils.
    pub fn pack(&self, rows: &mut [u8], panel: &mut [u8]) {
        let row_bytes = panel.len() / PANEL;
        let count = rows.len() / row_bytes;
        self.for_each_shuffled(rows, Shuffle::apply);
        self.for_each_field(row_bytes, |at, size| {
            gather(size, &rows[at..], row_bytes, &mut panel[PANEL * at..][..count * size]);
        });
    }

    /// Gives back the start of one row as it was on disk.
    pub fn restore(&self, panel: &[u8], row: usize, out: &mut [u8]) {
        self.for_each_field(out.len(), |at, size| {
            gather(size, &panel[PANEL * at + row * size..], 0, &mut out[at..at + size]);
        });
        self.for_each_shuffled(out, Shuffle::undo);
    }
}

#[inline(always)]
fn gather(size: usize, from: &[u8], stride: usize, to: &mut [u8]) {
    fn sized<const SIZE: usize>(from: &[u8], stride: usize, to: &mut [u8]) {
        for (i, to) in to.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
            to.copy_from_slice(&from[i * stride..][..SIZE]);
        }
    }
    match size {
        1 => sized::<1>(from, stride, to),
        2 => sized::<2>(from, stride, to),
        _ => sized::<4>(from, stride, to),
    }
}

/// One block of as many rows as a vector has lanes. Fields are named by their byte in the block on disk.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a, S> {
    pub simd: S,
    pub block: &'a [u8],
    /// The first of the rows, within the panel.
    pub row: usize,
}

impl<S: Simd> Fields<'_, S> {
    #[inline(always)]
    pub fn byte(self, at: usize) -> S::Words {
        self.simd.load_u8(&self.block[PANEL * at + self.row..])
    }

    #[inline(always)]
    pub fn half(self, at: usize) -> S::Words {
        self.simd.load_u16(&self.block[PANEL * at + 2 * self.row..])
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> S::Words {
        self.simd.load_words(&self.block[PANEL * at + 4 * self.row..])
    }

    /// The entries of a table that one byte of the word at `at` names.
    #[inline(always)]
    pub fn entry(self, table: &[u32; 256], at: usize, byte: usize) -> S::Words {
        self.simd.gather_by_byte(table, &self.block[PANEL * at + 4 * self.row..], byte)
    }

    /// Number `index` of an array of numbers of `bits` bits, which starts with the word at `at`.
    #[inline(always)]
    pub fn item(self, at: usize, bits: usize, index: usize) -> S::Words {
        self.bits(at, index * bits, bits)
    }

    /// `len` bits that lie in one word, from bit `first` of the words that start at `at`.
    #[inline(always)]
    pub fn bits(self, at: usize, first: usize, len: usize) -> S::Words {
        self.word(at + first / 32 * 4) >> (first % 32) & self.simd.word((1 << len) - 1)
    }

    /// The fields of the four columns of word `w` of a group, one in each byte from bit `to` up.
    ///
    /// They come from a plane at `at` of fields of `BITS` bits. Each run of `RUN` bytes holds `RUN` columns in the bytes'
    /// lowest bits, the next `RUN` in the bits above them, and so on.
    #[inline(always)]
    pub fn plane<const BITS: usize, const RUN: usize>(self, at: usize, [group, w]: [usize; 2], to: usize) -> S::Words {
        const { assert!(RUN.is_power_of_two()) };
        // In units of a word's four columns. With `w` kept apart, the compiler sees what the words of a group share.
        let first = 8 * group;
        let run = RUN / 4;
        let layers = 8 / BITS;
        let layer = first / run + w / run;
        let place = first % run + w % run;
        let word = self.word(at + layer / layers * RUN + 4 * place);
        word >> (layer % layers * BITS) << to & self.simd.word((((1 << BITS) - 1) * 0x0101_0101) << to)
    }

    /// Bit `to` of each byte of word `w` of a group, from a word in the order of [`shuffle::COLUMN_BITS`].
    #[inline(always)]
    pub fn column_bits(self, at: usize, w: usize, to: usize) -> S::Words {
        let bits = if w < to { self.word(at) << (to - w) } else { self.word(at) >> (w - to) };
        bits & self.simd.word(0x0101_0101 << to)
    }

    #[inline(always)]
    pub fn f32(self, at: usize) -> S::Floats {
        self.simd.load_f32(&self.block[PANEL * at + 4 * self.row..])
    }

    #[inline(always)]
    pub fn f16(self, at: usize) -> S::Floats {
        self.simd.load_f16(&self.block[PANEL * at + 2 * self.row..])
    }

    #[inline(always)]
    pub fn bf16(self, at: usize) -> S::Floats {
        self.simd.load_bf16(&self.block[PANEL * at + 2 * self.row..])
    }
}

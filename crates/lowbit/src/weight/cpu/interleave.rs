//! The order of bytes in an interleaved panel.

use super::PANEL;
use crate::Format;
use crate::cpu::simd::Simd;

/// A block is cut into fields: halves of two bytes, then words of four, then a half if one is left. A panel holds
/// each field of its 32 rows side by side, so the field at byte `at` of a row starts at byte `32 * at` of the panel.
#[derive(Clone, Copy)]
pub(crate) struct Interleaving {
    block_bytes: usize,
    /// Where the words begin.
    words: usize,
    /// Whether the first word holds the fifth bit of each of 32 codes. Bit `4 * w + b` then moves to `8 * b + w`,
    /// in the byte where word `w` of the codes needs it.
    fifth_bits: bool,
}

impl Interleaving {
    pub fn of(format: Format) -> Option<Self> {
        let words = match format {
            Format::F32 | Format::Q6K => 0,
            Format::F16 | Format::Bf16 | Format::Q4_0 | Format::Q5_0 | Format::Q8_0 => 2,
            Format::Q4K => 4,
            _ => return None,
        };
        Some(Self { block_bytes: format.block_bytes(), words, fifth_bits: format == Format::Q5_0 })
    }

    /// The start and the size of each field in `bytes` bytes of a row, and whether it holds fifth bits.
    #[inline(always)]
    fn for_each_field(self, bytes: usize, mut visit: impl FnMut(usize, usize, bool)) {
        for block in (0..bytes).step_by(self.block_bytes) {
            let mut at = 0;
            while at < self.block_bytes {
                let size = if at < self.words || at + 2 == self.block_bytes { 2 } else { 4 };
                visit(block + at, size, self.fifth_bits && at == self.words);
                at += size;
            }
        }
    }

    /// Interleaves up to 32 rows.
    pub fn pack(self, rows: &[u8], panel: &mut [u8]) {
        let row_bytes = panel.len() / PANEL;
        let count = rows.len() / row_bytes;
        self.for_each_field(row_bytes, |at, size, fifth_bits| {
            let (from, to) = (&rows[at..], &mut panel[PANEL * at..][..count * size]);
            if size == 2 {
                gather::<2>(from, row_bytes, to)
            } else {
                gather::<4>(from, row_bytes, to)
            }
            if fifth_bits {
                to.as_chunks_mut()
                    .0
                    .iter_mut()
                    .for_each(|word| *word = move_bits(*word, |w, b| (4 * w + b, 8 * b + w)));
            }
        });
    }

    /// Gives back the start of one row as it was on disk.
    pub fn restore(self, panel: &[u8], row: usize, out: &mut [u8]) {
        self.for_each_field(out.len(), |at, size, fifth_bits| {
            let (from, to) = (&panel[PANEL * at + row * size..], &mut out[at..at + size]);
            if size == 2 {
                gather::<2>(from, 0, to)
            } else {
                gather::<4>(from, 0, to)
            }
            if fifth_bits {
                to.as_chunks_mut()
                    .0
                    .iter_mut()
                    .for_each(|word| *word = move_bits(*word, |w, b| (8 * b + w, 4 * w + b)));
            }
        });
    }
}

#[inline(always)]
fn gather<const SIZE: usize>(from: &[u8], stride: usize, to: &mut [u8]) {
    for (i, to) in to.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        to.copy_from_slice(&from[i * stride..][..SIZE]);
    }
}

/// `places` gives the old and the new place of the bit for byte `b` of word `w`.
#[inline(always)]
fn move_bits(word: [u8; 4], places: impl Fn(u32, u32) -> (u32, u32)) -> [u8; 4] {
    let word = u32::from_le_bytes(word);
    (0..32).map(|i| places(i / 4, i % 4)).fold(0, |moved, (from, to)| moved | (word >> from & 1) << to).to_le_bytes()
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
    pub fn word(self, at: usize) -> S::Words {
        self.simd.load_words(&self.block[PANEL * at + 4 * self.row..])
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

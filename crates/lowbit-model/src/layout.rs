//! How a Hugging Face folder's tensors differ from GGUF's. Every `shape` here is GGUF's.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// GPT-2's projections are `[K, N]`.
    Transposed,
    /// In each head of this many rows, RoPE's pairs are half a head apart instead of neighbours.
    SplitPairs(usize),
    /// The first or the second half of each expert's rows in a stack that is twice as tall.
    HalfOfRows(usize),
    /// Each expert is a tensor of its own, with its number where the name has a `*`.
    PerExpert,
}

impl Layout {
    /// The names of the stored tensors that make up the one of this name.
    pub fn stored_names(self, name: &str, shape: &[usize]) -> impl Iterator<Item = String> {
        let count = if self == Self::PerExpert { shape[0] } else { 1 };
        (0..count).map(move |expert| name.replace('*', &expert.to_string()))
    }

    /// The shape of each of them.
    pub fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        match self {
            Self::Same | Self::SplitPairs(_) => shape.into(),
            Self::Transposed => vec![shape[1], shape[0]],
            Self::HalfOfRows(_) => vec![shape[0], 2 * shape[1], shape[2]],
            Self::PerExpert => shape[1..].into(),
        }
    }

    /// The bytes of `part` of the slowest dimension in GGUF's order, for values that take `size` bytes each.
    pub fn undo<'a>(self, stored: &[&'a [u8]], shape: &[usize], size: usize, part: Range<usize>) -> Cow<'a, [u8]> {
        let (bytes, row_len) = (stored[0], stored[0].len() / shape[0]);
        let stretch = &bytes[part.start * row_len..part.end * row_len];
        let rows = |fill: &(dyn Fn(usize, &mut [u8]) + Sync)| {
            let mut out = vec![0; stretch.len()];
            out.par_chunks_mut(row_len).zip(part.clone()).with_min_len(32).for_each(|(out, row)| fill(row, out));
            out.into()
        };
        match self {
            Self::Same if part.len() == shape[0] => bytes.into(),
            Self::Same => stretch.into(),
            Self::Transposed => rows(&|row, out| {
                let column = bytes.chunks(size).skip(row).step_by(shape[0]);
                out.chunks_mut(size).zip(column).for_each(|(out, value)| out.copy_from_slice(value));
            }),
            Self::SplitPairs(head) => {
                rows(&|row, out| out.copy_from_slice(&bytes[split_row(row, head) * row_len..][..row_len]))
            }
            Self::HalfOfRows(half) => Vec::from_iter(stretch.chunks(row_len / 2).skip(half).step_by(2)).concat().into(),
            Self::PerExpert => stored[part].concat().into(),
        }
    }

    /// A tensor's `rows` in a folder's order again. That is all that a quantized module keeps of a layout.
    pub fn redo_rows(self, bytes: &[u8], rows: usize) -> Cow<'_, [u8]> {
        let Self::SplitPairs(head) = self else { return bytes.into() };
        let (len, mut out) = (bytes.len() / rows, vec![0; bytes.len()]);
        bytes
            .chunks(len)
            .enumerate()
            .for_each(|(row, from)| out[split_row(row, head) * len..][..len].copy_from_slice(from));
        out.into()
    }
}

/// Where a folder has GGUF's row of that number.
fn split_row(row: usize, head: usize) -> usize {
    let within = row % head;
    row - within + within / 2 + within % 2 * (head / 2)
}

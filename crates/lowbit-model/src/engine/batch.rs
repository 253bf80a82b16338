//! The inputs of a forward pass over a ragged batch, which go to the device in one copy.

use std::iter;
use std::ops::Range;

use lowbit::{DType, Stream, View, ViewMut};

use crate::Result;
use crate::layers::{Buffer, BySpan, Group, Sequences, split};

/// The state slot of a graph's padding, which the recurrent ops skip.
const NO_SLOT: usize = u32::MAX as usize;

/// A run of one sequence's tokens. In a pass, those of one token come before the others.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub tokens: &'a [u32],
    /// The position of the first.
    pub start: usize,
    /// The sequence's page tables, where the cache has pages.
    pub pages: BySpan<&'a [u32]>,
    pub state_slot: usize,
    /// How many of the last tokens need logits.
    pub logits: usize,
}

/// All that the launches of a pass depend on, and so the key of its graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub tokens: usize,
    /// The pieces of one token.
    pub decodes: usize,
    /// The longer pieces, and the tokens of the longest.
    pub prefills: usize,
    pub longest: usize,
    pub logit_rows: usize,
    /// The length of a row of each page table.
    pub entries: BySpan<usize>,
}

impl Shape {
    pub fn of(pieces: &[Piece], page_len: BySpan<Option<usize>>) -> Self {
        let decodes = pieces.iter().take_while(|piece| piece.tokens.len() == 1).count();
        Self {
            tokens: pieces.iter().map(|piece| piece.tokens.len()).sum(),
            decodes,
            prefills: pieces.len() - decodes,
            longest: pieces[decodes..].iter().map(|piece| piece.tokens.len()).max().unwrap_or(0),
            logit_rows: pieces.iter().map(|piece| piece.logits).sum(),
            entries: entries(pieces.iter().map(|piece| piece.positions().end).max().unwrap_or(0), page_len),
        }
    }

    /// The lengths of a batch's parts, in the order in which [`Batch::set`] writes them.
    fn parts(&self) -> [usize; 10] {
        let Self { tokens, prefills, logit_rows, entries: [full, window], .. } = *self;
        let sequences = self.decodes + prefills;
        let (table, window_table) = (sequences * full, sequences * window);
        [tokens, tokens, sequences, sequences, prefills + 1, logit_rows, tokens, table, tokens, window_table]
    }

    pub fn words(&self) -> usize {
        self.parts().iter().sum()
    }
}

/// The entries of each page table, for sequences of up to `len` tokens.
pub(super) fn entries(len: usize, page_len: BySpan<Option<usize>>) -> BySpan<usize> {
    page_len.map(|page_len| page_len.map_or(0, |page_len| len.div_ceil(page_len)))
}

impl Piece<'_> {
    fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

pub(super) struct Batch {
    device: Buffer,
    host: Vec<u32>,
    shape: Shape,
}

/// A batch as the device reads it. Every view is of u32.
pub(super) struct Inputs<'a> {
    pub tokens: View<'a>,
    pub sequences: Sequences<'a>,
    /// The numbers of the tokens that need logits.
    pub logit_rows: View<'a>,
}

impl Batch {
    pub fn new(stream: &Stream, words: usize) -> Result<Self> {
        let device = Buffer::new(stream, DType::U32, words, [1])?;
        Ok(Self { device, host: Vec::with_capacity(words), shape: Shape::default() })
    }

    /// If all pieces are of one token, `shape` may have more than there are. The padding attends to nothing, and writes
    /// its keys and values to page 0, which no sequence has.
    pub fn set(
        &mut self,
        stream: &Stream,
        pieces: &[Piece],
        shape: Shape,
        page_len: BySpan<Option<usize>>,
    ) -> Result<()> {
        let mut parts = shape.parts().into_iter();
        let host = &mut self.host;
        host.clear();
        let mut write = |values: &mut dyn Iterator<Item = usize>| {
            let len = parts.next().expect("there are so many parts");
            host.extend(values.chain(iter::repeat(0)).take(len).map(|value| value as u32));
        };
        write(&mut pieces.iter().flat_map(|piece| piece.tokens).map(|&token| token as usize));
        write(&mut pieces.iter().flat_map(Piece::positions));
        write(&mut pieces.iter().map(|piece| piece.positions().end));
        write(&mut pieces.iter().map(|piece| piece.state_slot).chain(iter::repeat(NO_SLOT)));
        write(&mut [0].into_iter().chain(ends(&pieces[pieces.len() - shape.prefills..])));
        write(&mut pieces.iter().zip(ends(pieces)).flat_map(|(piece, end)| end - piece.logits..end));
        for (span, page_len) in page_len.into_iter().enumerate() {
            let kv_slots = |piece: &Piece<'_>, position: usize| match page_len {
                Some(len) => piece.pages[span][position / len] as usize * len + position % len,
                None => position,
            };
            let kv_slots = pieces.iter().flat_map(|piece| piece.positions().map(move |at| kv_slots(piece, at)));
            write(&mut kv_slots.chain(0..));
            let rows = pieces.iter().map(|piece| piece.pages[span].iter().map(|&page| page as usize));
            write(&mut rows.flat_map(|row| row.chain(iter::repeat(0)).take(shape.entries[span])));
        }
        self.shape = shape;
        Ok(self.device.view_mut([self.host.len()])?.copy_from_slice(stream, &self.host)?)
    }

    /// For tokens that only the device knows.
    pub fn tokens_mut(&mut self) -> Result<ViewMut<'_>> {
        self.device.view_mut([self.shape.tokens])
    }

    pub fn inputs(&self) -> Result<Inputs<'_>> {
        let Shape { tokens: all, decodes, prefills, longest, entries, .. } = self.shape;
        let words = self.device.view([self.shape.words()])?;
        let [
            tokens,
            positions,
            key_lens,
            state_slots,
            starts,
            logit_rows,
            kv_slots,
            table,
            window_kv_slots,
            window_table,
        ] = split(words, 0, self.shape.parts())?;
        let rows = decodes + prefills;
        let tables = [table.reshape([rows, entries[0]])?, window_table.reshape([rows, entries[1]])?];
        let group = |tokens, sequences: Range<usize>, starts| -> Result<_> {
            let pages = [tables[0].narrow(0, sequences.clone())?, tables[1].narrow(0, sequences.clone())?];
            let group = Group {
                tokens,
                key_lens: key_lens.narrow(0, sequences.clone())?,
                pages: pages.map(|table| (table.shape()[1] > 0).then_some(table)),
                state_slots: state_slots.narrow(0, sequences.clone())?,
                starts,
            };
            Ok((!sequences.is_empty()).then_some(group))
        };
        let groups = [
            group(0..decodes, 0..decodes, None)?,
            group(decodes..all, decodes..decodes + prefills, (prefills > 1).then_some((starts, longest)))?,
        ];
        Ok(Inputs {
            tokens,
            sequences: Sequences { positions, kv_slots: [kv_slots, window_kv_slots], groups },
            logit_rows,
        })
    }
}

/// Where each piece ends among the tokens of all.
fn ends<'a>(pieces: &'a [Piece]) -> impl Iterator<Item = usize> + 'a {
    pieces.iter().scan(0, |total, piece| {
        *total += piece.tokens.len();
        Some(*total)
    })
}

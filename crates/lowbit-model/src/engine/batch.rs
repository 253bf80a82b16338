//! The inputs of a forward pass over a ragged batch, which go to the device in one copy.

use lowbit::{DType, Stream, View, ViewMut};

use crate::Result;
use crate::layers::{Buffer, Group, Sequences};
use crate::model::Inputs;

/// A run of one sequence's tokens. In a pass, those of one token come before the others.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub tokens: &'a [u32],
    /// The position of the first.
    pub start: usize,
    /// The sequence's pages, if the cache has pages.
    pub pages: &'a [u32],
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
    /// The length of a row of the page table.
    pub entries: usize,
}

impl Shape {
    pub fn of(pieces: &[Piece], page_len: Option<usize>) -> Self {
        let decodes = pieces.iter().take_while(|piece| piece.tokens.len() == 1).count();
        let keys = pieces.iter().map(|piece| piece.start + piece.tokens.len()).max().unwrap_or(0);
        Self {
            tokens: pieces.iter().map(|piece| piece.tokens.len()).sum(),
            decodes,
            prefills: pieces.len() - decodes,
            longest: pieces[decodes..].iter().map(|piece| piece.tokens.len()).max().unwrap_or(0),
            logit_rows: pieces.iter().map(|piece| piece.logits).sum(),
            entries: page_len.map_or(0, |page_len| keys.div_ceil(page_len)),
        }
    }

    /// The lengths of a batch's parts, in the order in which [`Batch::set`] writes them.
    fn parts(&self) -> [usize; 7] {
        let sequences = self.decodes + self.prefills;
        [self.tokens, self.tokens, self.tokens, sequences, self.prefills + 1, self.logit_rows, sequences * self.entries]
    }

    pub fn words(&self) -> usize {
        self.parts().iter().sum()
    }
}

pub(super) struct Batch {
    device: Buffer,
    host: Vec<u32>,
    shape: Shape,
}

impl Batch {
    pub fn new(stream: &Stream, words: usize) -> Result<Self> {
        let device = Buffer::new(stream, DType::U32, words, [1])?;
        Ok(Self { device, host: Vec::with_capacity(words), shape: Shape::default() })
    }

    /// If all pieces are of one token, `shape` may have more than there are. The padding attends to nothing, and writes
    /// its keys and values to page 0, which no sequence has.
    pub fn set(&mut self, stream: &Stream, pieces: &[Piece], shape: Shape, page_len: Option<usize>) -> Result<()> {
        let positions = |piece: &Piece| piece.start..piece.start + piece.tokens.len();
        let slot = |piece: &Piece, position: usize| match page_len {
            Some(len) => piece.pages[position / len] as usize * len + position % len,
            None => position,
        };
        let mut parts = shape.parts().into_iter();
        let host = &mut self.host;
        host.clear();
        let mut write = |values: &mut dyn Iterator<Item = usize>| {
            let end = host.len() + parts.next().expect("there are so many parts");
            host.extend(values.map(|value| value as u32));
            host.resize(end, 0);
        };
        write(&mut pieces.iter().flat_map(|piece| piece.tokens).map(|&token| token as usize));
        write(&mut pieces.iter().flat_map(positions));
        let slots = pieces.iter().flat_map(|piece| positions(piece).map(move |position| slot(piece, position)));
        write(&mut slots.chain(0..).take(shape.tokens));
        write(&mut pieces.iter().map(|piece| positions(piece).end));
        write(&mut [0].into_iter().chain(ends(&pieces[pieces.len() - shape.prefills..])));
        write(&mut pieces.iter().zip(ends(pieces)).flat_map(|(piece, end)| end - piece.logits..end));
        let table_row =
            |&Piece { pages, .. }| (0..shape.entries).map(move |at| pages.get(at).map_or(0, |&p| p as usize));
        write(&mut pieces.iter().flat_map(table_row));

        self.shape = shape;
        Ok(self.device.view_mut([self.host.len()])?.copy_from_slice(stream, &self.host)?)
    }

    /// For tokens that only the device knows.
    pub fn tokens_mut(&mut self) -> Result<ViewMut<'_>> {
        self.device.view_mut([self.shape.tokens])
    }

    /// The inputs of the layers, and the numbers of the tokens that need logits.
    pub fn inputs(&self) -> Result<(Inputs<'_>, View<'_>)> {
        let Shape { tokens: all, decodes, prefills, longest, entries, .. } = self.shape;
        let words = self.device.view([self.shape.words()])?;
        let mut end = 0;
        let [tokens, positions, slots, key_lens, starts, logit_rows, table] = self.shape.parts().map(|len| {
            end += len;
            words.narrow(0, end - len..end)
        });
        let (key_lens, table) = (key_lens?, table?.reshape([decodes + prefills, entries])?);
        let group = |tokens, sequences: std::ops::Range<usize>, starts| -> Result<_> {
            let pages = (entries > 0).then_some(table.narrow(0, sequences.clone())?);
            let key_lens = key_lens.narrow(0, sequences.clone())?;
            Ok((!sequences.is_empty()).then_some(Group { tokens, key_lens, pages, starts }))
        };
        let groups = [
            group(0..decodes, 0..decodes, None)?,
            group(decodes..all, decodes..decodes + prefills, (prefills > 1).then_some((starts?, longest)))?,
        ];
        let sequences = Sequences { positions: positions?, slots: slots?, groups };
        Ok((Inputs { tokens: tokens?, sequences }, logit_rows?))
    }
}

/// Where each piece ends among the tokens of all.
fn ends<'a>(pieces: &'a [Piece]) -> impl Iterator<Item = usize> + 'a {
    pieces.iter().scan(0, |total, piece| {
        *total += piece.tokens.len();
        Some(*total)
    })
}

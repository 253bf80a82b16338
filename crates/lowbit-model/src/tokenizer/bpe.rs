//! BPE by a list of merges, on the `tokenizers` crate's normalizers and splitters.

use tokenizers::normalizer::Range;
use tokenizers::{
    NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::pieces::Pieces;
use super::vocabulary::Merges;
use crate::{Error, Result};

/// How a vocabulary spells its tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alphabet {
    /// Each byte has a printable stand-in, as in GPT-2.
    Bytes,
    /// Characters stand for themselves, `▁` for a space and `<0x0A>` for a lone byte, as in SentencePiece.
    Characters,
}

/// What happens to text before it is merged.
pub(super) struct Pipeline {
    pub normalizer: Option<NormalizerWrapper>,
    pub splitter: Option<PreTokenizerWrapper>,
    pub whole_words: bool,
    pub alphabet: Alphabet,
}

impl Pipeline {
    pub fn steps(&self) -> &[PreTokenizerWrapper] {
        match &self.splitter {
            Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
            other => other.as_slice(),
        }
    }

    /// Whether a text gets a space in front, as SentencePiece gives it by default.
    pub fn prefixes_a_space(&self) -> Result<bool> {
        let words = self.words("a", true).map_err(failed)?;
        Ok(words
            .get_splits(OffsetReferential::Original, OffsetType::None)
            .first()
            .is_some_and(|w| w.0.starts_with('▁')))
    }

    fn words(&self, text: &str, at_start: bool) -> tokenizers::Result<PreTokenizedString> {
        // Some splitters treat only the very start of a text specially, and know it by an offset of zero.
        let shifted = || NormalizedString::from(format!(" {text}")).slice(Range::Original(1..));
        let mut text = if at_start { text.into() } else { shifted().unwrap_or_default() };
        if let Some(normalizer) = &self.normalizer {
            normalizer.normalize(&mut text)?;
        }
        let mut words = PreTokenizedString::from(text);
        if let Some(splitter) = &self.splitter {
            splitter.pre_tokenize(&mut words)?;
        }
        Ok(words)
    }
}

pub(super) struct Bpe {
    pipeline: Pipeline,
    pieces: Pieces,
    /// In order: the piece that a merge makes, the length of its left part, and its place in the list.
    merges: Vec<[u32; 3]>,
}

impl Bpe {
    pub fn new(pieces: Pieces, merges: &Merges, pipeline: Pipeline) -> Self {
        let mut merges = Vec::from_iter((0..).zip(merges.iter()).filter_map(|(rank, [left, right, joined])| {
            pieces.id(left).and(pieces.id(right))?;
            Some([pieces.id(joined)?, left.len().try_into().ok()?, rank])
        }));
        merges.sort_unstable();
        Self { pipeline, pieces, merges }
    }

    pub fn encode(&self, text: &str, at_start: bool, tokens: &mut Vec<u32>) -> Result<()> {
        // A byte that a byte-level vocabulary lacks is dropped before anything is joined.
        let kept = |c: &char| {
            self.pipeline.alphabet == Alphabet::Characters || self.pieces.id(c.encode_utf8(&mut [0; 4])).is_some()
        };
        let words = self.pipeline.words(text, at_start).map_err(failed)?;
        for (word, ..) in words.get_splits(OffsetReferential::Original, OffsetType::None) {
            if let Some(whole) = self.pieces.id(word).filter(|_| self.pipeline.whole_words) {
                tokens.push(whole);
            } else {
                let word = String::from_iter(word.chars().filter(kept));
                self.pieces.encode(&word, |piece, left| self.rank(piece, left), tokens);
            }
        }
        Ok(())
    }

    fn rank(&self, piece: u32, left: usize) -> Option<u32> {
        let wanted = [piece, left.try_into().ok()?];
        let &[piece, left, rank] = self.merges.get(self.merges.partition_point(|merge| merge[..2] < wanted[..]))?;
        ([piece, left] == wanted).then_some(rank)
    }
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    Error::Invalid(format!("tokenizer: {error}"))
}

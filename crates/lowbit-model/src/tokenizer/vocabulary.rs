//! What defines a tokenizer, whichever kind of file it came from.

use lowbit_formats::gguf::Strings;

use super::bpe::{Alphabet, Pipeline};
use crate::{Error, Result};

/// The numbers are those of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    /// Added to the vocabulary as it is spelled, outside the merges.
    Word = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Normal, Self::Unknown, Self::Control, Self::Word, Self::Unused, Self::Byte];

    /// Whether plain text may give such a token.
    pub fn is_text(self) -> bool {
        matches!(self, Self::Normal | Self::Word | Self::Byte)
    }
}

/// The sides on which a token that is found by its spelling swallows white space.
#[derive(Clone, Copy, Default)]
pub(super) struct Trim {
    pub before: bool,
    pub after: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub kind: Kind,
    pub trim: Trim,
}

impl<'a> Token<'a> {
    pub fn new(text: &'a str, kind: Kind) -> Self {
        Self { text, kind, trim: Trim::default() }
    }

    /// The byte that a token such as `<0x0A>` stands for.
    pub fn byte(&self) -> Option<u8> {
        let digits = self.text.strip_prefix("<0x")?.strip_suffix('>')?;
        u8::from_str_radix(digits, 16).ok().filter(|_| self.kind == Kind::Byte && digits.len() == 2)
    }
}

/// The tokens in the order of their ids.
#[derive(Default)]
pub(super) struct Tokens {
    pub texts: Strings,
    pub kinds: Vec<Kind>,
    trims: Vec<Trim>,
}

impl Tokens {
    pub fn push(&mut self, token: Token) {
        self.texts.push(token.text);
        self.kinds.push(token.kind);
        self.trims.push(token.trim);
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Token<'_>> + Clone {
        (0..self.len()).map(|id| Token { text: &self.texts[id], kind: self.kinds[id], trim: self.trims[id] })
    }
}

/// Pairs to join, the earliest first.
#[derive(Default)]
pub(super) struct Merges {
    joined: Strings,
    left_lens: Vec<usize>,
}

impl Merges {
    pub fn push(&mut self, left: &str, right: &str) {
        self.joined.push(&[left, right].concat());
        self.left_lens.push(left.len());
    }

    /// Adds a pair that is written with a space between its parts.
    pub fn push_spaced(&mut self, merge: &str) -> Result<()> {
        let (left, right) =
            merge.split_once(' ').ok_or_else(|| Error::Invalid(format!("the merge {merge:?} is no pair")))?;
        self.push(left, right);
        Ok(())
    }

    /// The left part of each, its right part, and what they make.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = [&str; 3]> {
        self.joined.iter().zip(&self.left_lens).map(|(joined, &len)| [&joined[..len], &joined[len..], joined])
    }
}

pub(super) enum Algorithm {
    Merges {
        merges: Merges,
        pipeline: Box<Pipeline>,
    },
    /// A score for each token.
    Scores {
        scores: Vec<f32>,
        space_prefix: bool,
    },
}

pub(super) struct Markers {
    pub bos: Option<u32>,
    pub add_bos: bool,
    /// The tokens that end a text or a turn, EOS first.
    pub ends: Vec<u32>,
    pub unknown: Option<u32>,
}

/// Many files name only one of a model's end tokens, so the others are known by their spelling.
const END_SPELLINGS: [&str; 6] =
    ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"];

impl Markers {
    pub fn new(bos: Option<u32>, add_bos: bool, stated_ends: impl Iterator<Item = u32>, tokens: &Tokens) -> Self {
        let is_end = |token: Token| token.kind == Kind::Control && END_SPELLINGS.contains(&token.text);
        let mut ends = Vec::new();
        for end in stated_ends.chain((0..).zip(tokens.iter()).filter_map(|(id, token)| is_end(token).then_some(id))) {
            if !ends.contains(&end) {
                ends.push(end);
            }
        }
        Self { bos, add_bos, ends, unknown: None }
    }
}

pub(crate) struct Vocabulary {
    pub(super) tokens: Tokens,
    pub(super) algorithm: Algorithm,
    pub(super) markers: Markers,
    pub(super) template: Option<String>,
}

impl Vocabulary {
    pub(super) fn alphabet(&self) -> Alphabet {
        match &self.algorithm {
            Algorithm::Merges { pipeline, .. } => pipeline.alphabet,
            Algorithm::Scores { .. } => Alphabet::Characters,
        }
    }
}

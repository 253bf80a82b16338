//! Tokens that are found by their spelling, before any merging.

use aho_corasick::{AhoCorasick, MatchKind};

use super::vocabulary::{Kind, Trim, Vocabulary};
use crate::{Error, Result};

pub(super) enum Piece<'a> {
    Token(u32),
    /// Never empty.
    Text(&'a str),
}

pub(super) struct Literals {
    finder: AhoCorasick,
    tokens: Vec<(u32, Trim)>,
}

impl Literals {
    pub fn new(vocabulary: &Vocabulary, kinds: &[Kind]) -> Result<Self> {
        let chosen = (0..).zip(vocabulary.tokens.iter()).filter(|(_, t)| kinds.contains(&t.kind) && !t.text.is_empty());
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(chosen.clone().map(|(_, token)| token.text))
            .map_err(|e| Error::Invalid(format!("special tokens: {e}")))?;
        Ok(Self { finder, tokens: chosen.map(|(id, token)| (id, token.trim)).collect() })
    }

    pub fn split<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let (mut from, mut previous) = (0, Trim::default());
        let stretch = |mut text: &'a str, previous: Trim, next: Trim| {
            text = if previous.after { text.trim_start() } else { text };
            text = if next.before { text.trim_end() } else { text };
            (!text.is_empty()).then_some(Piece::Text(text))
        };
        for found in self.finder.find_iter(text) {
            let (id, trim) = self.tokens[found.pattern().as_usize()];
            pieces.extend(stretch(&text[from..found.start()], previous, trim));
            pieces.push(Piece::Token(id));
            (from, previous) = (found.end(), trim);
        }
        pieces.extend(stretch(&text[from..], previous, Trim::default()));
        pieces
    }

    /// `text` with each of these tokens' spellings replaced by what `with` makes of it.
    pub fn replace(&self, text: &str, mut with: impl FnMut(&str) -> String) -> String {
        let mut replaced = String::new();
        self.finder.replace_all_with(text, &mut replaced, |_, spelling, out| {
            out.push_str(&with(spelling));
            true
        });
        replaced
    }
}

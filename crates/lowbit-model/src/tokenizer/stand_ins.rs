//! Keeps a message text while it passes through a template.
//!
//! Where a message spells a control token, the first character is swapped for a private-use one. The tokenizer swaps
//! it back after it has picked out the control tokens, which are then the template's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::{Error, Result};

const FIRST_PRIVATE: char = '\u{f0000}';

pub(super) struct StandIns {
    controls: BTreeSet<String>,
    lengths: BTreeSet<usize>,
    by_original: BTreeMap<char, char>,
    originals: BTreeMap<char, char>,
}

impl StandIns {
    /// The characters of `text` that cannot serve as stand-ins.
    pub fn taken_by(text: &str) -> impl Iterator<Item = char> {
        text.chars().filter(|&c| c >= FIRST_PRIVATE)
    }

    pub fn new(controls: BTreeSet<String>, taken: &BTreeSet<char>) -> Result<Self> {
        let initials: BTreeSet<_> = controls.iter().filter_map(|control| control.chars().next()).collect();
        let free = (FIRST_PRIVATE..=char::MAX).filter(|c| !taken.contains(c));
        let by_original: BTreeMap<_, _> = initials.iter().copied().zip(free).collect();
        if by_original.len() < initials.len() {
            return Err(Error::Template("the messages hold every private-use character".into()));
        }
        let originals = by_original.iter().map(|(&original, &stand_in)| (stand_in, original)).collect();
        Ok(Self { lengths: controls.iter().map(String::len).collect(), controls, by_original, originals })
    }

    /// `text` with no control token's spelling in it, nor at its end the start of one that another text could finish.
    pub fn disguise(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let swap = |(at, c): (usize, char)| {
            let Some(&stand_in) = self.by_original.get(&c) else { return c };
            // Every word would lose its last letter if that alone counted as a start.
            let may_dangle = !c.is_alphanumeric() && at < trimmed.len();
            let is_risky = self.starts_with_control(&text[at..]) || (may_dangle && self.begins_control(&trimmed[at..]));
            if is_risky { stand_in } else { c }
        };
        text.char_indices().map(swap).collect()
    }

    /// The character that `c` stands in for, if it does.
    pub fn original(&self, c: char) -> Option<char> {
        self.originals.get(&c).copied()
    }

    pub fn restore(&self, text: &str) -> String {
        text.chars().map(|c| self.original(c).unwrap_or(c)).collect()
    }

    /// How many control tokens `text` spells.
    pub fn count_controls(&self, text: &str) -> usize {
        let initials = text.char_indices().filter(|(_, c)| self.by_original.contains_key(c));
        initials.filter(|&(at, _)| self.starts_with_control(&text[at..])).count()
    }

    fn starts_with_control(&self, text: &str) -> bool {
        self.lengths.iter().filter_map(|&length| text.get(..length)).any(|start| self.controls.contains(start))
    }

    fn begins_control(&self, text: &str) -> bool {
        let mut from_here = self.controls.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        from_here.next().is_some_and(|control| control.starts_with(text))
    }
}

//! The tokens that text can give, and the joining of characters into them that BPE and SentencePiece share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use hashbrown::HashTable;
use lowbit_formats::gguf::Strings;

use super::vocabulary::Tokens;

pub(super) struct Pieces {
    texts: Strings,
    /// Control tokens stay out, so that no join can make one from text.
    ids: HashTable<u32>,
    hasher: RandomState,
    /// What stands for each byte of a character that is no piece.
    bytes: Vec<Option<u32>>,
}

impl Pieces {
    pub fn new(tokens: Tokens, unknown: Option<u32>) -> Self {
        let (mut ids, hasher, mut bytes) =
            (HashTable::with_capacity(tokens.len()), RandomState::new(), vec![unknown; 256]);
        let hash = |&id: &u32| hasher.hash_one(&tokens.texts[id as usize]);
        for (id, token) in (0..).zip(tokens.iter()) {
            if let Some(byte) = token.byte() {
                bytes[usize::from(byte)] = Some(id);
            } else if token.kind.is_text() {
                ids.entry(hash(&id), |&other| &tokens.texts[other as usize] == token.text, hash).insert(id);
            }
        }
        Self { texts: tokens.texts, ids, hasher, bytes }
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| &self.texts[id as usize] == text).copied()
    }

    /// Starts from single characters and joins neighbours while any can join, the lowest rank and then the leftmost
    /// first. `rank` is given the piece that two would make and the left one's length, and gives none to forbid it.
    pub fn encode(&self, text: &str, rank: impl Fn(u32, usize) -> Option<u32>, tokens: &mut Vec<u32>) {
        for symbol in join(text, |both, left| rank(self.id(both)?, left)) {
            match self.id(&text[symbol.clone()]) {
                Some(id) => tokens.push(id),
                None => tokens.extend(text[symbol].bytes().filter_map(|byte| self.bytes[usize::from(byte)])),
            }
        }
    }
}

fn join(text: &str, rank: impl Fn(&str, usize) -> Option<u32>) -> impl Iterator<Item = Range<usize>> {
    // Both are indexed by byte offset: the end of the symbol that starts there, and the start of the one that ends.
    let (mut end_of, mut start_of) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
    for (start, c) in text.char_indices() {
        end_of[start] = Some(start + c.len_utf8());
        start_of[start + c.len_utf8()] = Some(start);
    }
    let candidate = |start: Option<usize>, middle: usize, end: Option<usize>| {
        let (start, end) = (start?, end?);
        Some(Reverse((rank(&text[start..end], middle - start)?, start, middle, end)))
    };
    let mut joins: BinaryHeap<_> = (0..text.len()).filter_map(|at| candidate(start_of[at], at, end_of[at])).collect();
    while let Some(Reverse((_, start, middle, end))) = joins.pop() {
        if end_of[start] == Some(middle) && end_of[middle] == Some(end) {
            (end_of[start], end_of[middle], start_of[end]) = (Some(end), None, Some(start));
            joins.extend(candidate(start_of[start], start, Some(end)));
            joins.extend(candidate(Some(start), end, end_of[end]));
        }
    }
    end_of.into_iter().enumerate().filter_map(|(start, end)| Some(start..end?))
}

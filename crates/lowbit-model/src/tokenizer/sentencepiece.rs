//! SentencePiece's merging, for a GGUF vocabulary that has scores and no list of merges.
//!
//! The `tokenizers` crate cannot do this part. It ranks every merge apart from the others, whereas pieces often share a
//! score, and llama.cpp then joins the leftmost pair first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use tokenizers::{Model, Token};

pub(super) struct Scores {
    /// For each token, how many have a better score.
    ranks: Vec<u32>,
    unknown: Option<u32>,
}

impl Scores {
    pub fn new(scores: &[f32], unknown: Option<u32>) -> Self {
        let mut descending = scores.to_vec();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        let ranks = scores.iter().map(|score| descending.partition_point(|other| other > score) as u32).collect();
        Self { ranks, unknown }
    }

    pub fn unknown(&self) -> Option<u32> {
        self.unknown
    }

    /// The list of merges that comes closest: every way to make a piece of two, the best piece first. Where pieces share
    /// a score, the one with the lower id wins, and not the leftmost.
    pub fn merges(&self, vocabulary: &impl Model) -> Vec<(String, String)> {
        let mut ids = Vec::from_iter(0..self.ranks.len() as u32);
        ids.sort_by_key(|&id| self.ranks[id as usize]);
        let mut merges = Vec::new();
        for piece in ids.into_iter().filter_map(|id| vocabulary.id_to_token(id)) {
            for (left, right) in piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at)) {
                if vocabulary.token_to_id(left).is_some() && vocabulary.token_to_id(right).is_some() {
                    merges.push((left.into(), right.into()));
                }
            }
        }
        merges
    }

    /// The pieces of `word`. A character that is no piece becomes a token for each of its bytes.
    pub fn tokenize(&self, vocabulary: &impl Model, word: &str) -> Vec<Token> {
        let rank = |piece: &str| self.ranks.get(vocabulary.token_to_id(piece)? as usize).copied();
        let byte_token = |byte: u8| vocabulary.token_to_id(&format!("<0x{byte:02X}>")).or(self.unknown);
        let mut tokens = Vec::new();
        for Range { start, end } in merge(word, rank) {
            let token = |id| Token::new(id, String::new(), (start, end));
            match vocabulary.token_to_id(&word[start..end]) {
                Some(id) => tokens.push(token(id)),
                None => tokens.extend(word[start..end].bytes().filter_map(byte_token).map(token)),
            }
        }
        tokens
    }
}

/// Starts from single characters and joins neighbours while any make a piece: the lowest rank first, then the leftmost.
fn merge(text: &str, rank: impl Fn(&str) -> Option<u32>) -> impl Iterator<Item = Range<usize>> {
    // Both are indexed by byte offset: the end of the symbol that starts there, and the start of the one that ends.
    let mut end_of = vec![None; text.len() + 1];
    let mut start_of = vec![None; text.len() + 1];
    for (start, c) in text.char_indices() {
        end_of[start] = Some(start + c.len_utf8());
        start_of[start + c.len_utf8()] = Some(start);
    }
    let candidate = |start: Option<usize>, middle: usize, end: Option<usize>| {
        let (start, end) = (start?, end?);
        Some(Reverse((rank(&text[start..end])?, start, middle, end)))
    };
    let mut pairs: BinaryHeap<_> = (0..text.len()).filter_map(|at| candidate(start_of[at], at, end_of[at])).collect();
    while let Some(Reverse((_, start, middle, end))) = pairs.pop() {
        if end_of[start] == Some(middle) && end_of[middle] == Some(end) {
            end_of[start] = Some(end);
            end_of[middle] = None;
            start_of[end] = Some(start);
            pairs.extend(candidate(start_of[start], start, Some(end)));
            pairs.extend(candidate(Some(start), end, end_of[end]));
        }
    }
    end_of.into_iter().enumerate().filter_map(|(start, end)| Some(start..end?))
}

//! SentencePiece's BPE as GGUF stores it: there is no list of merges, and the join with the best score goes first.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use super::vocabulary::Token;

pub(super) struct SentencePiece {
    pieces: HashMap<String, (u32, Score)>,
    bytes: Vec<Option<u32>>,
    space_prefix: bool,
}

impl SentencePiece {
    pub fn new(tokens: Vec<Token>, scores: Vec<f32>, space_prefix: bool, unknown: Option<u32>) -> Self {
        let mut bytes = vec![unknown; 256];
        let mut pieces = HashMap::with_capacity(tokens.len());
        for ((token, score), id) in tokens.into_iter().zip(scores).zip(0..) {
            if let Some(byte) = token.byte() {
                bytes[usize::from(byte)] = Some(id);
            } else if token.kind.is_text() {
                // Adding zero makes -0 and 0 one score.
                pieces.insert(token.text, (id, Score(score + 0.0)));
            }
        }
        Self { pieces, bytes, space_prefix }
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = format!("{}{text}", if self.space_prefix { " " } else { "" }).replace(' ', "▁");
        for symbol in self.merge(&text) {
            match self.pieces.get(&text[symbol.clone()]) {
                Some(&(id, _)) => tokens.push(id),
                None => tokens.extend(text[symbol].bytes().filter_map(|byte| self.bytes[usize::from(byte)])),
            }
        }
    }

    /// Starts from single characters and joins neighbours, the best and then the leftmost first, while any can join.
    fn merge(&self, text: &str) -> Vec<Range<usize>> {
        // Both are indexed by byte offset: the end of the symbol that starts there, and the start of the one that ends.
        let (mut end_of, mut start_of) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
        for (start, c) in text.char_indices() {
            end_of[start] = Some(start + c.len_utf8());
            start_of[start + c.len_utf8()] = Some(start);
        }
        let join = |start: Option<usize>, middle: usize, end: Option<usize>| {
            let &(_, score) = self.pieces.get(&text[start?..end?])?;
            Some((score, Reverse(start?), middle, end?))
        };
        let mut joins: BinaryHeap<_> = (0..text.len()).filter_map(|at| join(start_of[at], at, end_of[at])).collect();
        while let Some((_, Reverse(start), middle, end)) = joins.pop() {
            if end_of[start] == Some(middle) && end_of[middle] == Some(end) {
                (end_of[start], end_of[middle], start_of[end]) = (Some(end), None, Some(start));
                joins.extend(join(start_of[start], start, Some(end)));
                joins.extend(join(Some(start), end, end_of[end]));
            }
        }
        end_of.into_iter().enumerate().filter_map(|(start, end)| Some(start..end?)).collect()
    }
}

#[derive(Clone, Copy)]
struct Score(f32);

impl Ord for Score {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Score {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Score {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Score {}

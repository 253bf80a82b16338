//! SentencePiece's BPE as GGUF stores it: there is no list of merges, and the join with the best score goes first.

use super::pieces::Pieces;

pub(super) struct SentencePiece {
    pieces: Pieces,
    /// For each token, how many have a better score.
    ranks: Vec<u32>,
    space_prefix: bool,
}

impl SentencePiece {
    pub fn new(pieces: Pieces, scores: &[f32], space_prefix: bool) -> Self {
        let mut descending = scores.to_vec();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        let ranks = scores.iter().map(|score| descending.partition_point(|other| other > score) as u32).collect();
        Self { pieces, ranks, space_prefix }
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = format!("{}{text}", if self.space_prefix { " " } else { "" }).replace(' ', "▁");
        self.pieces.encode(&text, |id, _| Some(self.ranks[id as usize]), tokens);
    }
}

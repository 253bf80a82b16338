use super::Scores;
use crate::Result;
use crate::cpu::rows::{load, store, sum_pairs};
use crate::ops::fold::rows;

/// Where each row starts, and how many of its scores are not in its future.
fn visible(scores: &Scores) -> impl Iterator<Item = ([usize; 3], usize)> + use<> {
    let (len, queries) = (scores.y.shape()[2], scores.queries);
    rows(scores.y.shape()).enumerate().map(move |(row, at)| (at, len.saturating_sub(queries - 1 - row % queries)))
}

/// `scale` makes scores in base 2.
pub(super) fn softmax(mut scores: Scores, scale: f32) -> Result<()> {
    let mut row = vec![0.0; scores.y.shape()[2]];
    for (at, seen) in visible(&scores) {
        let (weights, hidden) = row.split_at_mut(seen);
        load(&scores.x.unwrap_or(scores.y.view()), &at, weights);
        let peak = weights.iter().copied().fold(f32::MIN, f32::max);
        weights.iter_mut().for_each(|x| *x = ((*x - peak) * scale).exp2());
        let total = sum_pairs(weights, weights, |x, _| x);
        if total != 0.0 {
            weights.iter_mut().for_each(|weight| *weight /= total);
        }
        hidden.fill(0.0);
        store(&mut scores.y, &at, &row);
    }
    Ok(())
}

pub(super) fn causal_mask(mut scores: Scores) -> Result<()> {
    let hidden = vec![f32::NEG_INFINITY; scores.y.shape()[2]];
    for ([i, j, _], seen) in visible(&scores).filter(|&(_, seen)| seen < hidden.len()) {
        store(&mut scores.y, &[i, j, seen], &hidden[seen..]);
    }
    Ok(())
}

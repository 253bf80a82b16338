use std::cmp::Reverse;

use crate::cpu::rows::{load, store, vector};
use crate::ops::rank::rank;
use crate::{Result, View, ViewMut};

pub(super) fn route(logits: View, sharing: usize, mut ids: ViewMut, mut weights: ViewMut) -> Result<()> {
    let (k, strides) = (ids.shape()[1], [ids.strides()[0], ids.strides()[1]]);
    let (mut row, mut shares) = (vec![0.0; logits.shape()[1]], Vec::new());
    let mut order = Vec::from_iter(0..row.len());
    for token in 0..logits.shape()[0] {
        load(&logits, &[token, 0], &mut row);
        order.sort_unstable_by_key(|&expert| (Reverse(rank(row[expert])), expert));
        shares.clear();
        shares.extend(order[..sharing].iter().map(|&expert| (row[expert] - row[order[0]]).exp()));
        let total = shares.iter().rev().sum::<f32>();
        shares.iter_mut().for_each(|share| *share /= total);
        store(&mut weights, &[token, 0], &shares[..k]);
        for (place, &expert) in order[..k].iter().enumerate() {
            ids.host::<u32>()[token * strides[0] + place * strides[1]] = expert as u32;
        }
    }
    Ok(())
}

pub(super) fn combine(outputs: View, weights: View, mut y: ViewMut) -> Result<()> {
    let (mut row, mut sums) = (vec![0.0; y.shape()[1]], vec![0.0; y.shape()[1]]);
    for token in 0..y.shape()[0] {
        sums.fill(0.0);
        for (place, weight) in vector(weights.select(0, token)?).into_iter().enumerate() {
            load(&outputs, &[token, place, 0], &mut row);
            sums.iter_mut().zip(&row).for_each(|(sum, value)| *sum += weight * value);
        }
        store(&mut y, &[token, 0], &sums);
    }
    Ok(())
}

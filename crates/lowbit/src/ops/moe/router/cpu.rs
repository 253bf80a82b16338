use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::Router;
use crate::cpu::Cpu;
use crate::cpu::math::{exp, gated};
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, load, peak, store, sum_row};
use crate::cpu::simd::with_simd;
use crate::kernel::rank::rank;
use crate::weight::MAX_EXPERTS;
use crate::{Result, View, ViewMut};

pub(super) fn route(cpu: &Cpu, router: &Router, logits: View, mut ids: ViewMut, mut weights: ViewMut) -> Result<()> {
    let experts = logits.shape()[1];
    let k = ids.shape()[1];
    let strides = [ids.strides()[0], ids.strides()[1]];
    let ids = ids.host::<u32>();
    let mut room = cpu.scratch(4 * experts + k)?;
    let (rows, chosen) = room.split_at_mut(4 * experts);
    let mut rows = rows.chunks_exact_mut(experts);
    let [keys, scores, bias, scales] = [(); 4].map(|()| rows.next().expect("there is room for four"));
    if let Some(view) = &router.selection_bias {
        load(view, &[0], bias);
    }
    match &router.expert_scales {
        Some(view) => load(view, &[0], scales),
        None => scales.fill(1.0),
    }
    for token in 0..logits.shape()[0] {
        load(&logits, &[token, 0], keys);
        // An expert's score is its element of `scores` over this.
        let whole = if router.sigmoid {
            scores.iter_mut().zip(&*keys).for_each(|(score, &logit)| *score = gated(1.0, logit));
            1.0
        } else {
            let largest = peak(keys, f32::NEG_INFINITY);
            scores.iter_mut().zip(&*keys).for_each(|(score, &logit)| *score = exp(logit - largest));
            sum_row(scores, |score| score)
        };
        if router.selection_bias.is_some() {
            (0..experts).for_each(|expert| keys[expert] = scores[expert] / whole + bias[expert]);
        }
        let mut order: ArrayVec<_, MAX_EXPERTS> = keys.iter().map(|&key| Reverse(rank(key))).zip(0u32..).collect();
        order.sort_unstable();

        // From the smallest up, which loses the fewest digits.
        let total = order[..k].iter().rev().map(|&(_, expert)| scores[expert as usize]).sum::<f32>();
        let divisor = if router.renormalize { total + router.epsilon * whole } else { whole };
        for (place, &(_, expert)) in order[..k].iter().enumerate() {
            ids[token * strides[0] + place * strides[1]] = expert;
            chosen[place] = scores[expert as usize] / divisor * router.scale * scales[expert as usize];
        }
        store(&mut weights, &[token, 0], chosen);
    }
    Ok(())
}

pub(super) fn combine(cpu: &Cpu, outputs: View, weights: View, mut y: ViewMut) -> Result<()> {
    let isa = cpu.isa;
    let [tokens, k, n] = [0, 1, 2].map(|dim| outputs.shape()[dim]);
    let outputs = Rows::new(outputs);
    let weights = Rows::new(weights);
    let y = RowsMut::new(&mut y);
    cpu.run_ranges(tokens, MIN_TASK_VALUES / (n * k.max(1)), 2 * n + k, |tokens, room| {
        let (rows, shares) = room.split_at_mut(2 * n);
        let (row, sums) = rows.split_at_mut(n);
        with_simd!(isa, _ => for token in tokens {
            sums.fill(0.0);
            weights.load([token, 0], shares);
            for (place, share) in shares.iter().enumerate() {
                sums.iter_mut().zip(outputs.get([token, place, 0], row)).for_each(|(sum, value)| *sum += share * value);
            }
            // SAFETY: the token's row belongs to this task alone.
            unsafe { y.store([token, 0], sums) };
        });
    })
}

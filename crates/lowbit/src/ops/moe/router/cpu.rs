use std::cmp::Reverse;

use arrayvec::ArrayVec;

use crate::cpu::Cpu;
use crate::cpu::math::exp;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, load, store};
use crate::cpu::simd::with_simd;
use crate::kernel::rank::rank;
use crate::weight::MAX_EXPERTS;
use crate::{Result, View, ViewMut};

pub(super) fn route(cpu: &Cpu, logits: View, sharing: usize, mut ids: ViewMut, mut weights: ViewMut) -> Result<()> {
    let experts = logits.shape()[1];
    let k = ids.shape()[1];
    let strides = [ids.strides()[0], ids.strides()[1]];
    let mut room = cpu.scratch(experts + sharing)?;
    let ids = ids.host::<u32>();
    let (row, shares) = room.split_at_mut(experts);
    for token in 0..logits.shape()[0] {
        load(&logits, &[token, 0], row);
        let mut order: ArrayVec<_, MAX_EXPERTS> = row.iter().map(|&logit| Reverse(rank(logit))).zip(0u32..).collect();
        order.sort_unstable();
        let logit = |&(_, expert): &(_, u32)| row[expert as usize];
        let largest = logit(&order[0]);
        for (share, entry) in shares.iter_mut().zip(&order) {
            *share = exp(logit(entry) - largest);
        }
        // From the smallest up, which loses the fewest digits.
        let total = shares.iter().rev().sum::<f32>();
        shares[..k].iter_mut().for_each(|share| *share /= total);
        store(&mut weights, &[token, 0], &shares[..k]);
        for (place, &(_, expert)) in order[..k].iter().enumerate() {
            ids[token * strides[0] + place * strides[1]] = expert;
        }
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

use std::f32::consts::LN_2;

use super::Scores;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::exp;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, peak, sum_row};
use crate::cpu::simd::with_simd;
use crate::kernel::fold::row;

/// Gives `work` where each row starts, how many of its scores are not in its future, and room for all of them.
fn each_row(
    cpu: &Cpu,
    shape: [usize; 3],
    queries: usize,
    work: impl Fn([usize; 3], usize, &mut [f32]) + Sync,
) -> Result<()> {
    let [i, j, len] = shape;
    cpu.run_ranges(i * j, MIN_TASK_VALUES / len, len, |rows, room| {
        rows.for_each(|index| work(row(&shape, index), len.saturating_sub(queries - 1 - index % queries), room));
    })
}

/// `scale` makes scores in base 2.
pub(super) fn softmax(cpu: &Cpu, Scores { x, mut y, queries }: Scores, scale: f32) -> Result<()> {
    let isa = cpu.isa;
    let shape = [0, 1, 2].map(|dim| y.shape()[dim]);
    let x = x.map(Rows::new);
    let y = RowsMut::new(&mut y);
    each_row(cpu, shape, queries, |at, seen, row| {
        let (weights, hidden) = row.split_at_mut(seen);
        // SAFETY: the row belongs to this task alone.
        unsafe { y.load_input(&x, at, weights) };
        with_simd!(isa, _ => {
        let peak = peak(weights, f32::MIN);
        let scale = scale * LN_2;
                    for x in weights.iter_mut() {
                        *x = exp((*x - peak) * scale);
                    }
                    let total = sum_row(weights, |x| x);
                    if total != 0.0 {
                        weights.iter_mut().for_each(|weight| *weight /= total);
                    }
                });
        hidden.fill(0.0);
        // SAFETY: as above.
        unsafe { y.store(at, row) };
    })
}

pub(super) fn causal_mask(cpu: &Cpu, Scores { mut y, queries, .. }: Scores) -> Result<()> {
    let shape = [0, 1, 2].map(|dim| y.shape()[dim]);
    let y = RowsMut::new(&mut y);
    each_row(cpu, shape, queries, |[i, j, _], seen, row| {
        row[seen..].fill(f32::NEG_INFINITY);
        // SAFETY: the row belongs to this task alone.
        unsafe { y.store([i, j, seen], &row[seen..]) };
    })
}

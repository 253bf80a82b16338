//! A task takes one head through its tokens in order.

use super::Problem;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::exp;
use crate::cpu::rows::{Rows, RowsMut, sum_pairs};
use crate::cpu::simd::with_simd;

/// The fewest multiplications that are worth a task.
const MIN_TASK_MACS: usize = 1 << 15;

pub(super) fn run(cpu: &Cpu, Problem { q, k, v, mut state, mut out, causal }: Problem) -> Result<()> {
    let [batch, heads, queries, d] = std::array::from_fn(|dim| q.shape()[dim]);
    let keys = k.shape()[2];
    let e = v.shape()[3];
    let [q, k, v] = [q, k, v].map(Rows::new);
    let state = state.as_mut().map(RowsMut::new);
    let out = RowsMut::new(&mut out);
    let isa = cpu.isa;
    let least = MIN_TASK_MACS / ((queries + keys) * d * e);
    cpu.run_ranges(batch * heads, least, (e + 2) * d + e, |own, room| {
        // A row for each channel of the values, and one for a further channel that is all ones.
        let (sums, room) = room.split_at_mut((e + 1) * d);
        let (features, values) = room.split_at_mut(d);
        with_simd!(isa, _ => for [i, j] in own.map(|head| [head / heads, head % heads]) {
            match &state {
                // SAFETY: a head's state and output belong to this task alone.
                Some(state) => unsafe {
                    sums.chunks_mut(d).zip(0..).for_each(|(sums, row)| state.load_input(&None, [i, j, row, 0], sums));
                },
                None => sums.fill(0.0),
            }
            let mut absorbed = 0;
            for query in 0..=queries {
                while absorbed < if causal { keys.min(query + 1) } else { keys } {
                    load_features(&k, [i, j, absorbed, 0], features);
                    v.load([i, j, absorbed, 0], values);
                    absorb(sums, features, values);
                    absorbed += 1;
                }
                if query < queries {
                    load_features(&q, [i, j, query, 0], features);
                    answer(sums, features, values);
                    // SAFETY: as above.
                    unsafe { out.store([i, j, query, 0], values) };
                }
            }
            if let Some(state) = &state {
                // SAFETY: as above.
                sums.chunks(d).zip(0..).for_each(|(sums, row)| unsafe { state.store([i, j, row, 0], sums) });
            }
        });
    })
}

#[inline(always)]
fn load_features(from: &Rows<4>, at: [usize; 4], features: &mut [f32]) {
    from.load(at, features);
    for x in features {
        *x = if *x > 0.0 { *x + 1.0 } else { exp(*x) };
    }
}

#[inline(always)]
fn absorb(sums: &mut [f32], features: &[f32], values: &[f32]) {
    for (sums, value) in sums.chunks_exact_mut(features.len()).zip(values.iter().chain(&[1.0])) {
        sums.iter_mut().zip(features).for_each(|(sum, feature)| *sum += value * feature);
    }
}

#[inline(always)]
fn answer(sums: &[f32], features: &[f32], out: &mut [f32]) {
    let total = sum_pairs(&sums[out.len() * features.len()..], features, |a, b| a * b);
    for (out, sums) in out.iter_mut().zip(sums.chunks_exact(features.len())) {
        *out = if total == 0.0 { 0.0 } else { sum_pairs(sums, features, |a, b| a * b) / total };
    }
}

//! A task takes one head through its tokens in order.

use super::Problem;
use crate::cpu::Cpu;
use crate::cpu::rows::{load, store, sum_pairs};
use crate::{Result, View};

/// Multiplications that are worth waking another thread for.
const THREAD_WORK: usize = 1 << 17;

struct Head {
    index: [usize; 2],
    /// A row for each channel of the values, and one for a further channel that is all ones.
    state: Vec<f32>,
    out: Vec<f32>,
}

pub(super) fn run(cpu: &Cpu, Problem { q, k, v, mut state, mut out, causal }: Problem) -> Result<()> {
    let ([batch, heads, queries, d], keys, e) = (std::array::from_fn(|dim| q.shape()[dim]), k.shape()[2], v.shape()[3]);
    let head = |i| Head { index: [i / heads, i % heads], state: vec![0.0; (e + 1) * d], out: Vec::new() };
    let (mut tasks, before) = (Vec::from_iter((0..batch * heads).map(head)), state.as_ref().map(|state| state.view()));
    cpu.run_chunks(&mut tasks, THREAD_WORK.div_ceil((queries + keys) * d * e), |_, tasks| {
        for head in tasks {
            let [i, j] = head.index;
            if let Some(before) = &before {
                head.state.chunks_mut(d).enumerate().for_each(|(row, sums)| load(before, &[i, j, row, 0], sums));
            }
            let (mut features, mut values) = (vec![0.0; d], vec![1.0; e + 1]);
            for token in 0..keys {
                head.load_features(&k, token, &mut features);
                load(&v, &[i, j, token, 0], &mut values[..e]);
                head.absorb(&features, &values);
                if causal {
                    head.answer(&q, token, &mut features);
                }
            }
            if !causal {
                (0..queries).for_each(|token| head.answer(&q, token, &mut features));
            }
        }
    });
    for Head { index: [i, j], state: sums, out: values } in tasks {
        values.chunks(e).enumerate().for_each(|(token, values)| store(&mut out, &[i, j, token, 0], values));
        if let Some(state) = &mut state {
            sums.chunks(d).enumerate().for_each(|(row, sums)| store(state, &[i, j, row, 0], sums));
        }
    }
    Ok(())
}

impl Head {
    fn load_features(&self, from: &View, token: usize, features: &mut [f32]) {
        load(from, &[self.index[0], self.index[1], token, 0], features);
        features.iter_mut().for_each(|x| *x = if *x > 0.0 { *x + 1.0 } else { x.exp() });
    }

    fn absorb(&mut self, features: &[f32], values: &[f32]) {
        for (sums, value) in self.state.chunks_mut(features.len()).zip(values) {
            sums.iter_mut().zip(features).for_each(|(sum, feature)| *sum += value * feature);
        }
    }

    fn answer(&mut self, q: &View, token: usize, features: &mut [f32]) {
        self.load_features(q, token, features);
        let mut products = self.state.chunks(features.len()).map(|sums| sum_pairs(sums, features, |a, b| a * b));
        let total = products.next_back().expect("the state has a last row");
        self.out.extend(products.map(|product| if total == 0.0 { 0.0 } else { product / total }));
    }
}

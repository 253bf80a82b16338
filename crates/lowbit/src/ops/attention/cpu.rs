//! A task takes a few rows through all their keys, a block at a time, so that a key is widened once for all of them.

use std::ops::Range;

use rayon::prelude::*;

use super::Problem;
use crate::cpu::Cpu;
use crate::cpu::rows::{load, store, sum_pairs};
use crate::error::Fault;
use crate::{Result, ViewMut};

const TASK_ROWS: usize = 32;
const BLOCK_KEYS: usize = 32;
/// Multiplications that are worth waking another thread for.
const THREAD_WORK: usize = 1 << 17;

struct Task {
    sequence: usize,
    kv_head: usize,
    rows: Range<usize>,
    key_len: usize,
}

pub(super) fn run(cpu: &Cpu, problem: &Problem, mut out: ViewMut) -> Result<()> {
    let (rows, mut tasks) = (problem.rows(), Vec::new());
    for sequence in 0..problem.batch {
        let key_len = problem.key_len.of(sequence);
        if key_len > problem.capacity {
            cpu.report(Fault::KeyLength);
            continue;
        }
        for kv_head in 0..problem.kv_heads {
            let tiles = (0..rows).step_by(TASK_ROWS).map(|first| first..rows.min(first + TASK_ROWS));
            tasks.extend(tiles.map(|rows| Task { sequence, kv_head, rows, key_len }));
        }
    }
    let work = tasks.iter().map(|task| task.rows.len() * task.key_len * problem.d).max().unwrap_or(0);
    let together = THREAD_WORK.div_ceil(work.max(1));
    let results: Vec<_> = tasks.par_iter().with_min_len(together).map(|task| task.attend(problem)).collect();
    for (task, values) in tasks.iter().zip(results) {
        for (row, values) in task.rows.clone().zip(values.chunks(problem.d)) {
            store(&mut out, &task.index(problem, row), values);
        }
    }
    Ok(())
}

impl Task {
    /// Where a row starts in the queries and in the output.
    fn index(&self, problem: &Problem, row: usize) -> [usize; 4] {
        [self.sequence, self.kv_head * problem.group + row % problem.group, row / problem.group, 0]
    }

    /// How many keys a row sees.
    fn visible(&self, problem: &Problem, row: usize) -> usize {
        let later = if problem.causal { problem.queries - 1 - row / problem.group } else { 0 };
        self.key_len.saturating_sub(later)
    }

    fn attend(&self, problem: &Problem) -> Vec<f32> {
        let (d, count) = (problem.d, self.rows.len());
        let (mut queries, mut sums) = (vec![0.0; count * d], vec![0.0; count * d]);
        for (row, query) in self.rows.clone().zip(queries.chunks_mut(d)) {
            load(&problem.q, &self.index(problem, row), query);
        }
        let (mut keys, mut values) = (vec![0.0; BLOCK_KEYS * d], vec![0.0; BLOCK_KEYS * d]);
        let (mut softmaxes, mut scores) = (vec![Softmax { peak: f32::MIN, total: 0.0 }; count], [0.0; BLOCK_KEYS]);
        let end = self.visible(problem, self.rows.end - 1);
        for first in (0..end).step_by(BLOCK_KEYS) {
            for (index, (key, value)) in (first..end).zip(keys.chunks_mut(d).zip(values.chunks_mut(d))) {
                let at = [self.sequence, self.kv_head, index, 0];
                load(&problem.k, &at, key);
                load(&problem.v, &at, value);
            }
            for (i, (query, sums)) in queries.chunks(d).zip(sums.chunks_mut(d)).enumerate() {
                let seen = self.visible(problem, self.rows.start + i).saturating_sub(first).min(BLOCK_KEYS);
                for (score, key) in scores[..seen].iter_mut().zip(keys.chunks(d)) {
                    *score = problem.scale * sum_pairs(query, key, |q, k| q * k);
                }
                softmaxes[i].absorb(&scores[..seen], &values, sums);
            }
        }
        for (sums, softmax) in sums.chunks_mut(d).zip(softmaxes).filter(|(_, softmax)| softmax.total != 0.0) {
            sums.iter_mut().for_each(|sum| *sum /= softmax.total);
        }
        sums
    }
}

/// A row's largest score so far, and the total of its weights, which like its sums are relative to that score.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

impl Softmax {
    fn absorb(&mut self, scores: &[f32], values: &[f32], sums: &mut [f32]) {
        let peak = scores.iter().copied().fold(self.peak, f32::max);
        if peak > self.peak {
            let shrink = (self.peak - peak).exp();
            sums.iter_mut().for_each(|sum| *sum *= shrink);
            *self = Self { peak, total: self.total * shrink };
        }
        let mut total = 0.0;
        for (score, value) in scores.iter().zip(values.chunks(sums.len())) {
            let weight = (score - peak).exp();
            total += weight;
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        self.total += total;
    }
}

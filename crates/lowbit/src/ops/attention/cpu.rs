//! A task takes a few rows through all their keys, a block at a time, so that a key is widened once for all of them.

use std::ops::Range;

use super::problem::{HIDING_BIAS, Outputs, Problem};
use crate::cpu::Cpu;
use crate::cpu::rows::{load, store, sum_pairs};
use crate::cpu::simd::{Isa, with_simd};
use crate::error::Fault;
use crate::{DType, Result, View};

const TASK_ROWS: usize = 32;
const BLOCK_KEYS: usize = 32;
/// Multiplications that are worth waking another thread for.
const THREAD_WORK: usize = 1 << 17;
/// The score of a key that a row does not see.
const HIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy)]
struct Sequence<'a> {
    problem: &'a Problem<'a>,
    index: usize,
    /// Where its queries start in a ragged batch.
    start: usize,
    queries: usize,
    key_len: usize,
}

struct Task<'a> {
    sequence: Sequence<'a>,
    kv_head: usize,
    rows: Range<usize>,
    /// For each row, once it is done.
    results: Vec<Softmax>,
}

pub(super) fn run(cpu: &Cpu, problem: &Problem, Outputs { mut out, mut log_sum_exp }: Outputs) -> Result<()> {
    let mut tasks = Vec::new();
    for index in 0..problem.batch {
        let Ok(sequence) = Sequence::new(problem, index).inspect_err(|&fault| cpu.report(fault)) else { continue };
        let rows = sequence.queries * problem.group;
        if rows > 0 && problem.table.is_some() && sequence.keys(&(0..rows)).any(|key| sequence.locate(key).is_none()) {
            cpu.report(Fault::Page);
        }
        for kv_head in 0..problem.kv_heads {
            let tiles = (0..rows).step_by(TASK_ROWS).map(|first| first..rows.min(first + TASK_ROWS));
            tasks.extend(tiles.map(|rows| Task { sequence, kv_head, rows, results: Vec::new() }));
        }
    }
    let work = tasks.iter().map(|task| task.rows.len() * task.sequence.keys(&task.rows).len() * problem.d).max();
    let together = THREAD_WORK.div_ceil(work.unwrap_or(0).max(1));
    let isa = cpu.isa;
    cpu.run_chunks(&mut tasks, together, |_, tasks| tasks.iter_mut().for_each(|task| task.attend(isa)));
    for task in &tasks {
        for (row, result) in task.rows.clone().zip(&task.results) {
            store(&mut out, &task.index(row, 0), &result.sums);
            if let Some(log_sum_exp) = &mut log_sum_exp {
                store(log_sum_exp, &task.index(row, 0), &[result.peak + result.total.ln()]);
            }
        }
    }
    Ok(())
}

impl<'a> Sequence<'a> {
    fn new(problem: &'a Problem<'a>, index: usize) -> Result<Self, Fault> {
        let start_of = |starts: View, index: usize| starts.host::<u32>()[index * starts.strides()[0]] as usize;
        let [start, end] =
            problem.starts.map_or([0, problem.queries], |of| [index, index + 1].map(|i| start_of(of, i)));
        let queries =
            end.checked_sub(start).filter(|&queries| queries <= problem.queries && end <= problem.q.shape()[2]);
        let queries = queries.ok_or(Fault::QueryStart)?;
        let key_len = problem.key_len.of(index) + if problem.adds_queries { queries } else { 0 };
        (key_len <= problem.capacity)
            .then_some(Self { problem, index, start, queries, key_len })
            .ok_or(Fault::KeyLength)
    }

    /// The keys that the window and causality leave to any of some rows.
    fn keys(&self, rows: &Range<usize>) -> Range<usize> {
        let later = |row: usize| self.queries - 1 - row / self.problem.group;
        let begin = self.key_len.saturating_sub(1 + later(rows.start) + self.problem.before);
        begin..self.key_len.saturating_sub(later(rows.end - 1).saturating_sub(self.problem.after))
    }

    /// A key's page and its place there, unless the page is out of range.
    fn locate(&self, key: usize) -> Option<[usize; 2]> {
        let Problem { table, page_bits, k, .. } = self.problem;
        let Some(table) = table else { return Some([self.index, key]) };
        let entry = self.index * table.strides()[0] + (key >> page_bits) * table.strides()[1];
        let page = table.host::<u32>()[entry] as usize;
        (page < k.shape()[0]).then_some([page, key & ((1 << page_bits) - 1)])
    }
}

impl Task<'_> {
    /// An element of a row, in the queries, the mask or an output.
    fn index(&self, row: usize, column: usize) -> [usize; 4] {
        let Sequence { problem: &Problem { group, starts, .. }, index, start, .. } = self.sequence;
        [if starts.is_some() { 0 } else { index }, self.kv_head * group + row % group, start + row / group, column]
    }

    fn attend(&mut self, isa: Isa) {
        let (sequence, problem, d) = (self.sequence, self.sequence.problem, self.sequence.problem.d);
        let mut queries = vec![0.0; self.rows.len() * d];
        for (row, query) in self.rows.clone().zip(queries.chunks_mut(d)) {
            load(&problem.q, &self.index(row, 0), query);
        }
        let (mut keys, mut values) = (vec![0.0; BLOCK_KEYS * d], vec![0.0; BLOCK_KEYS * d]);
        let mut results = vec![Softmax { peak: f32::MIN, total: 0.0, sums: vec![0.0; d] }; self.rows.len()];
        let (all, mut scores) = (sequence.keys(&self.rows), [0.0; BLOCK_KEYS]);
        for first in all.clone().step_by(BLOCK_KEYS) {
            for (cache, block) in [(&problem.k, &mut keys), (&problem.v, &mut values)] {
                for (key, row) in (first..all.end).zip(block.chunks_mut(d)) {
                    match sequence.locate(key) {
                        Some([page, line]) => load(cache, &[page, self.kv_head, line, 0], row),
                        None => row.fill(0.0),
                    }
                }
            }
            for ((row, query), result) in self.rows.clone().zip(queries.chunks(d)).zip(&mut results) {
                let own = sequence.keys(&(row..row + 1));
                let seen = own.start.max(first)..own.end.min(first + BLOCK_KEYS);
                if seen.is_empty() {
                    continue;
                }
                let (scores, skipped) = (&mut scores[..seen.len()], (seen.start - first) * d);
                with_simd!(isa, _ => {
                    for (score, key) in scores.iter_mut().zip(keys[skipped..].chunks_exact(d)) {
                        *score = problem.scale * sum_pairs(query, key, |q, k| q * k);
                    }
                    self.adjust(row, seen.start, scores);
                    result.absorb(scores, &values[skipped..]);
                });
            }
        }
        self.rows.clone().zip(&mut results).for_each(|(row, result)| self.finish(row, result));
        self.results = results;
    }

    /// Applies the soft cap and the mask to a row's scores, which start at the key `first`.
    fn adjust(&self, row: usize, first: usize, scores: &mut [f32]) {
        if let Some(cap) = self.sequence.problem.cap {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        let Some(mask) = &self.sequence.problem.mask else { return };
        let entries = &mut [0.0; BLOCK_KEYS][..scores.len()];
        load(mask, &self.index(row, first), entries);
        for (score, &mut entry) in scores.iter_mut().zip(entries) {
            *score = match mask.dtype() {
                DType::U8 if entry == 0.0 => HIDDEN,
                DType::U8 => *score,
                _ if entry < HIDING_BIAS => HIDDEN,
                _ => *score + entry,
            };
        }
    }

    fn finish(&self, row: usize, result: &mut Softmax) {
        if let Some(sinks) = &self.sequence.problem.sinks {
            let mut sink = [0.0];
            load(sinks, &[self.index(row, 0)[1]], &mut sink);
            result.absorb(&sink, &vec![0.0; result.sums.len()]);
        }
        if result.total != 0.0 {
            result.sums.iter_mut().for_each(|sum| *sum /= result.total);
        }
    }
}

/// A row's largest score so far, and its weights' total and weighted values, which are relative to that score.
#[derive(Clone)]
struct Softmax {
    peak: f32,
    total: f32,
    sums: Vec<f32>,
}

impl Softmax {
    #[inline(always)]
    fn absorb(&mut self, scores: &[f32], values: &[f32]) {
        let peak = scores.iter().copied().fold(self.peak, f32::max);
        if peak > self.peak {
            let shrink = (self.peak - peak).exp();
            self.sums.iter_mut().for_each(|sum| *sum *= shrink);
            (self.peak, self.total) = (peak, self.total * shrink);
        }
        let mut total = 0.0;
        for (score, value) in scores.iter().zip(values.chunks(self.sums.len())).filter(|&(&score, _)| score != HIDDEN) {
            let weight = (score - peak).exp();
            total += weight;
            self.sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        self.total += total;
    }
}

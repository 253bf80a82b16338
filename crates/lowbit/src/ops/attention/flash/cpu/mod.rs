//! A few rows go through all their keys together, a block at a time, so that a key is fetched once for all of them.
//!
//! Blocks start at multiples of their length, so a row's result does not depend on the rows that go with it.

mod block;
mod sequence;

use std::ops::Range;

use arrayvec::ArrayVec;

use self::block::{Block, Terms, UNSEEN};
use self::sequence::Sequence;
use super::problem::{HIDING_BIAS, Outputs, Problem};
use crate::cpu::math::{exp, tanh};
use crate::cpu::rows::{Rows, RowsMut, load, peak, sum_pairs};
use crate::cpu::simd::{MAX_LANES, Simd, with_simd};
use crate::cpu::{Cpu, part};
use crate::error::Fault;
use crate::{DType, Result};

const TILE_ROWS: usize = 32;
/// The keys in a block. Heads of over 64 have half as many, which keeps a block in the L1 cache.
const MAX_KEYS: usize = 64;
/// The fewest multiplications that are worth a task.
const MIN_TASK_MACS: usize = 1 << 14;
/// Rows differ in their keys, so each thread has several tasks to even them out.
const TASKS_PER_THREAD: usize = 16;
/// Scores are written eight at a time, so a row of them has room for that many more.
const SCORES_ROOM: usize = MAX_KEYS + 8;
/// The score of a key that a row does not see.
const HIDDEN: f32 = f32::NEG_INFINITY;

/// The operands, as threads share them.
struct Shared<'a> {
    q: Rows<'a, 4>,
    k: Rows<'a, 4>,
    v: Rows<'a, 4>,
    out: RowsMut<'a, 4>,
    log_sum_exp: Option<RowsMut<'a, 4>>,
}

/// Rows that share a sequence and a KV head.
struct Tile<'a> {
    shared: &'a Shared<'a>,
    sequence: Sequence<'a>,
    kv_head: usize,
    rows: Range<usize>,
}

/// The online softmax of a row: its largest score so far, and its weights' total. That and its accumulators are
/// relative to that score.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

pub(super) fn run(cpu: &Cpu, problem: &Problem, Outputs { mut out, mut log_sum_exp }: Outputs) -> Result<()> {
    let mut work = 0usize;
    let mut end = 0;
    let mut overlap = false;
    for index in 0..problem.batch {
        let Ok(sequence) = Sequence::new(problem, index).inspect_err(|&fault| cpu.report(fault)) else { continue };
        if sequence.rows() == 0 {
            continue;
        }
        let keys = sequence.keys(&(0..sequence.rows()));
        if problem.table.is_some() && keys.clone().any(|key| sequence.locate(key).is_none()) {
            cpu.report(Fault::Page);
        }
        work = work.saturating_add((sequence.rows() * keys.len()).saturating_mul(problem.kv_heads * problem.d));
        // Starts that are out of order can give two sequences one query, which two threads must not write at once.
        overlap |= problem.starts.is_some() && sequence.span().start < end;
        end = end.max(sequence.span().end);
    }
    let [q, k, v] = [problem.q, problem.k, problem.v].map(Rows::new);
    let shared = &Shared { q, k, v, out: RowsMut::new(&mut out), log_sum_exp: log_sum_exp.as_mut().map(RowsMut::new) };

    // Rows are numbered through each head of each sequence, with room for the longest. Those of a step are all alike.
    let isa = cpu.isa;
    let each = problem.queries * problem.group;
    let all = 0..problem.batch * problem.kv_heads * each;
    let is_one_step = problem.batch * problem.queries == 1;
    let wanted = cpu.threads() * if is_one_step { 1 } else { TASKS_PER_THREAD };
    let tasks = if overlap { 1 } else { wanted.min(work / MIN_TASK_MACS).max(1).min(all.len()) };
    let room = (2 * TILE_ROWS + MAX_KEYS) * problem.d.next_multiple_of(MAX_LANES) + TILE_ROWS * SCORES_ROOM;
    cpu.run_with_room(tasks, room, |task, room| {
        let own = part(&all, tasks, task);
        for head in own.start / each..own.end.div_ceil(each) {
            let Ok(sequence) = Sequence::new(problem, head / problem.kv_heads) else { continue };
            let end = sequence.rows().min(own.end - head * each);
            for first in (own.start.saturating_sub(head * each)..end).step_by(TILE_ROWS) {
                let kv_head = head % problem.kv_heads;
                let rows = first..end.min(first + TILE_ROWS);
                with_simd!(isa, simd => Tile { shared, sequence, kv_head, rows }.attend(simd, room));
            }
        }
    })
}

impl Tile<'_> {
    fn index(&self, row: usize, column: usize) -> [usize; 4] {
        self.sequence.index(self.kv_head, row, column)
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, room: &mut [f32]) {
        let Shared { q, k, v, .. } = self.shared;
        let count = self.rows.len();
        let d = self.sequence.problem.d;
        let width = d.next_multiple_of(S::LANES);
        let block_keys = if d <= 64 { MAX_KEYS } else { MAX_KEYS / 2 };
        let (rows, room) = room.split_at_mut(2 * count * width);
        let (widened, weights) = room.split_at_mut(block_keys * width);
        let weights = weights.as_chunks_mut::<SCORES_ROOM>().0;
        rows.fill(0.0);
        let (queries, acc) = rows.split_at_mut(count * width);
        for (row, query) in self.rows.clone().zip(queries.chunks_mut(width)) {
            q.load(self.index(row, 0), &mut query[..d]);
        }
        let own: ArrayVec<_, TILE_ROWS> = self.rows.clone().map(|row| self.sequence.keys(&(row..row + 1))).collect();
        let mut softmaxes = [Softmax { peak: f32::MIN, total: 0.0 }; TILE_ROWS];
        let mut rescales = [1.0; TILE_ROWS];

        let all = self.sequence.keys(&self.rows);
        for start in (all.start / block_keys * block_keys..all.end).step_by(block_keys) {
            let within = |keys: &Range<usize>| keys.start.max(start)..keys.end.min(start + block_keys);
            let seen = || own.iter().map(within).enumerate().filter(|(_, seen)| !seen.is_empty());
            let present = within(&all);
            let [keys, values] = [k, v].map(|cache| self.in_place(cache, &present, width));

            let block = keys.unwrap_or_else(|| self.widen(k, &present, widened, width));
            for (i, seen) in seen() {
                let query = &queries[i * width..][..width];
                block.score(simd, query, seen.clone(), &mut weights[i], values.filter(|_| i == 0));
                let scores = &mut weights[i][..block_keys];
                self.adjust(self.rows.start + i, seen, scores);
                rescales[i] = softmaxes[i].absorb(scores);
            }
            let block = values.unwrap_or_else(|| self.widen(v, &present, widened, width));
            let next = keys.map(|keys| Block { first: keys.first.wrapping_sub(block_keys), ..keys });
            for (i, seen) in seen() {
                let terms = Terms { first: seen.start, weights: &weights[i][..seen.len()], rescale: rescales[i] };
                block.weigh(simd, terms, &mut acc[i * width..][..width], next.filter(|_| i == 0));
            }
        }
        for ((row, softmax), acc) in self.rows.clone().zip(softmaxes).zip(acc.chunks_mut(width)) {
            self.finish(row, softmax, &mut acc[..d]);
        }
    }

    /// The cache's own memory, if it is f32 in whole vectors and the keys share a page.
    fn in_place<'a>(&self, cache: &Rows<'a, 4>, keys: &Range<usize>, width: usize) -> Option<Block<'a>> {
        let &Problem { d, page_bits, .. } = self.sequence.problem;
        if width != d || keys.is_empty() || keys.start >> page_bits != (keys.end - 1) >> page_bits {
            return None;
        }
        let [page, line] = self.sequence.locate(keys.start)?;
        Some(Block {
            values: cache.in_place([page, self.kv_head, line, 0])?,
            stride: cache.strides[2],
            first: keys.start,
        })
    }

    fn widen<'a>(&self, cache: &Rows<4>, keys: &Range<usize>, room: &'a mut [f32], width: usize) -> Block<'a> {
        let d = self.sequence.problem.d;
        for (key, values) in keys.clone().zip(room.chunks_mut(width)) {
            if let Some([page, line]) = self.sequence.locate(key) {
                cache.load([page, self.kv_head, line, 0], &mut values[..d]);
                values[d..].fill(0.0);
            } else {
                values.fill(0.0);
            }
        }
        Block { values: room, stride: width, first: keys.start }
    }

    /// Applies the scale, the soft cap and the mask to a row's dot products with `keys`, and hides the rest of `scores`.
    #[inline(always)]
    fn adjust(&self, row: usize, keys: Range<usize>, scores: &mut [f32]) {
        let Problem { scale, cap, mask, .. } = self.sequence.problem;
        scores
            .iter_mut()
            .enumerate()
            .for_each(|(i, score)| *score = if i < keys.len() { *score * scale } else { HIDDEN });
        let scores = &mut scores[..keys.len()];
        if let &Some(cap) = cap {
            for score in scores.iter_mut() {
                *score = cap * tanh(*score / cap);
            }
        }
        let Some(mask) = mask else { return };
        let entries = &mut [0.0; MAX_KEYS][..keys.len()];
        let is_boolean = mask.dtype() == DType::U8;
        load(mask, &self.index(row, keys.start), entries);
        for (score, &mut entry) in scores.iter_mut().zip(entries) {
            let is_hidden = if is_boolean { entry == 0.0 } else { entry < HIDING_BIAS };
            if is_hidden {
                *score = HIDDEN;
            } else if !is_boolean {
                *score += entry;
            }
        }
    }

    #[inline(always)]
    fn finish(&self, row: usize, mut softmax: Softmax, acc: &mut [f32]) {
        let at = self.index(row, 0);
        let mut rescale = 1.0;
        if let Some(sinks) = &self.sequence.problem.sinks {
            let mut sink = [0.0];
            load(sinks, &[at[1]], &mut sink);
            rescale = softmax.absorb(&mut sink);
        }
        if softmax.total != 0.0 {
            acc.iter_mut().for_each(|sum| *sum = *sum * rescale / softmax.total);
        }
        // SAFETY: the row is in one tile, and no other task's sequence has its query.
        unsafe {
            self.shared.out.store(at, acc);
            if let Some(log_sum_exp) = &self.shared.log_sum_exp {
                log_sum_exp.store(at, &[softmax.peak + softmax.total.ln()]);
            }
        }
    }
}

impl Softmax {
    /// Turns scores into weights, and gives what the earlier weights must be multiplied by.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32]) -> f32 {
        let peak = peak(scores, self.peak);
        for score in scores.iter_mut() {
            *score = if *score == HIDDEN { UNSEEN } else { exp(*score - peak) };
        }
        let rescale = if peak > self.peak { exp(self.peak - peak) } else { 1.0 };
        *self = Self { peak, total: self.total * rescale + sum_pairs(scores, scores, |weight, _| weight) };
        rescale
    }
}

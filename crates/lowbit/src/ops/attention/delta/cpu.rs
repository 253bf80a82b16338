//! A task takes one head of one sequence through its tokens in order.
//!
//! The rows of a state are independent, so a few rows at a time go through a run of tokens while both are in the
//! first-level cache. A token's arithmetic is the same wherever it stands in a call.

use std::ops::Range;

use super::Problem;
use crate::cpu::Cpu;
use crate::cpu::math::gated;
use crate::cpu::rows::{Rows, RowsMut, sum_pairs};
use crate::cpu::simd::{MAX_LANES, Simd, with_simd};
use crate::{Result, View, ViewMut};

/// As many as [`Simd::totals`] adds up at once.
const ROWS: usize = 8;
const RUN: usize = 16;
/// The fewest values of states, times their tokens, that are worth a task.
const MIN_TASK_UPDATES: usize = 1 << 14;

/// A call as any thread can reach it.
struct Operands<'a> {
    problem: &'a Problem<'a>,
    q: Rows<'a, 3>,
    k: Rows<'a, 3>,
    v: Rows<'a, 3>,
    g: Rows<'a, 2>,
    beta: Rows<'a, 2>,
    gates: Option<[Rows<'a, 1>; 2]>,
    state: RowsMut<'a, 4>,
    out: RowsMut<'a, 3>,
}

pub(super) fn run(cpu: &Cpu, problem: &Problem, mut state: ViewMut, mut out: ViewMut) -> Result<()> {
    let &Problem { heads, dk, dv, .. } = problem;
    let sequences = problem.batch.on_cpu(cpu);
    let operands = Operands {
        problem,
        q: Rows::new(problem.q),
        k: Rows::new(problem.k),
        v: Rows::new(problem.v),
        g: Rows::new(problem.g),
        beta: Rows::new(problem.beta),
        gates: problem.op.gates.map(|vectors: [View; 2]| vectors.map(Rows::new)),
        state: RowsMut::new(&mut state),
        out: RowsMut::new(&mut out),
    };
    let isa = cpu.isa;
    let least = MIN_TASK_UPDATES / (problem.batch.longest * dk * dv);
    let room_len = (ROWS + 2 * RUN) * dk.next_multiple_of(MAX_LANES) + RUN * dv;
    // Heads come first, so that each task has as much of the long sequences as of the short.
    cpu.run_ranges(heads * sequences.len(), least, room_len, |items, room| {
        // The padding of rows, keys and queries is zeros.
        room.fill(0.0);
        with_simd!(isa, simd => for item in items {
            let head = item / sequences.len();
            let sequence = &sequences[item % sequences.len()];
            for first in sequence.tokens.clone().step_by(RUN) {
                let tokens = first..sequence.tokens.end.min(first + RUN);
                // SAFETY: no two sequences share a token or a slot, and this head of this one is this task's alone.
                unsafe { operands.advance(simd, tokens, sequence.slot, head, room) };
            }
        });
    })
}

impl Operands<'_> {
    /// Takes a head through at most [`RUN`] tokens.
    ///
    /// # Safety
    /// No other thread may touch that head of the slot, or of the tokens' output.
    #[inline(always)]
    unsafe fn advance<S: Simd>(
        &self,
        simd: S,
        tokens: Range<usize>,
        slot: Option<usize>,
        head: usize,
        room: &mut [f32],
    ) {
        let &Problem { dk, dv, scale, .. } = self.problem;
        let width = dk.next_multiple_of(S::LANES);
        let (rows, room) = room.split_at_mut(ROWS * width);
        let (queries, room) = room.split_at_mut(RUN * width);
        let (keys, values) = room.split_at_mut(RUN * width);
        if let Some(slot) = slot {
            let key_head = self.problem.key_head(head);
            let mut gates = [(0.0, 0.0); RUN];
            for (i, token) in tokens.clone().enumerate() {
                self.load_scaled(&self.q, [token, key_head, 0], scale, &mut queries[i * width..][..dk]);
                self.load_scaled(&self.k, [token, key_head, 0], 1.0, &mut keys[i * width..][..dk]);
                self.v.load([token, head, 0], &mut values[i * dv..][..dv]);
                gates[i] = self.decay_and_beta(token, head);
            }
            for first in (0..dv).step_by(ROWS) {
                for (row, index) in rows.chunks_mut(width).zip(first..) {
                    // SAFETY: the caller's promise.
                    unsafe { self.state.load_input(&None, [slot, head, index, 0], &mut row[..dk]) };
                    // A NaN in an earlier row reaches its padding too.
                    row[dk..].fill(0.0);
                }
                for i in 0..tokens.len() {
                    let (query, key) = (&queries[i * width..][..width], &keys[i * width..][..width]);
                    step(simd, rows, query, key, gates[i], &mut values[i * dv + first..][..ROWS]);
                }
                for (row, index) in rows.chunks(width).zip(first..) {
                    // SAFETY: as above.
                    unsafe { self.state.store([slot, head, index, 0], &row[..dk]) };
                }
            }
        } else {
            values.fill(0.0);
        }
        for (token, results) in tokens.zip(values.chunks(dv)) {
            // SAFETY: as above.
            unsafe { self.out.store([token, head, 0], results) };
        }
    }

    #[inline(always)]
    fn load_scaled(&self, from: &Rows<3>, at: [usize; 3], mut scale: f32, values: &mut [f32]) {
        from.load(at, values);
        if let Some(epsilon) = self.problem.op.epsilon {
            scale /= (sum_pairs(values, values, |a, b| a * b) + epsilon).sqrt();
        }
        values.iter_mut().for_each(|value| *value *= scale);
    }

    fn decay_and_beta(&self, token: usize, head: usize) -> (f32, f32) {
        let [g, beta] = [self.g, self.beta].map(|operand| operand.get([token, head], &mut [0.0])[0]);
        let Some(gates) = self.gates else { return (g.exp(), beta) };
        let [a, dt_bias] = gates.map(|vector| vector.get([head], &mut [0.0])[0]);
        let x = g + dt_bias;
        let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
        ((a * softplus).exp(), gated(1.0, beta))
    }
}

/// Updates [`ROWS`] rows of a state with one token, and replaces their `values` with their results.
#[inline(always)]
fn step<S: Simd>(simd: S, rows: &mut [f32], query: &[f32], key: &[f32], (decay, beta): (f32, f32), values: &mut [f32]) {
    let width = key.len();
    let mut sums = [simd.float(0.0); ROWS];
    for (sum, row) in sums.iter_mut().zip(rows.chunks_exact(width)) {
        for (state, key) in row.chunks_exact(S::LANES).zip(key.chunks_exact(S::LANES)) {
            *sum = simd.mul_add(simd.load(state), simd.load(key), *sum);
        }
    }
    let recalled = simd.totals(sums);
    for (index, row) in rows.chunks_exact_mut(width).enumerate() {
        let update = simd.float(beta * (values[index] - decay * recalled[index]));
        let operands = key.chunks_exact(S::LANES).zip(query.chunks_exact(S::LANES));
        let mut sum = simd.float(0.0);
        for (state, (key, query)) in row.chunks_exact_mut(S::LANES).zip(operands) {
            let updated = simd.mul_add(update, simd.load(key), simd.load(state) * simd.float(decay));
            simd.store(updated, state);
            sum = simd.mul_add(updated, simd.load(query), sum);
        }
        sums[index] = sum;
    }
    values.copy_from_slice(&simd.totals(sums));
}

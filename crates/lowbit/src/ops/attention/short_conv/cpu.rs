//! A task takes a stretch of the channels through every sequence's tokens in order.

use super::Problem;
use crate::cpu::Cpu;
use crate::cpu::math::gated;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut};
use crate::cpu::simd::with_simd;
use crate::{Result, ViewMut};

/// So many channels' weights and inputs stay in the first-level cache.
const STRETCH: usize = 256;

pub(super) fn run(cpu: &Cpu, problem: &Problem, mut state: ViewMut, mut out: ViewMut) -> Result<()> {
    let &Problem { op, channels, width, .. } = problem;
    let sequences = problem.batch.on_cpu(cpu);
    let x = Rows::new(problem.x);
    let weight = Rows::new(op.weight.transpose(0, 1)?);
    let bias = op.bias.map(Rows::new);
    let [input_gate, output_gate] = [op.input_gate, op.output_gate].map(|gate| gate.map(Rows::new));
    let state = RowsMut::new(&mut state);
    let out = RowsMut::new(&mut out);
    let isa = cpu.isa;
    let least = MIN_TASK_VALUES / (problem.batch.tokens * STRETCH);
    cpu.run_ranges(channels.div_ceil(STRETCH), least, (2 * width + 2) * STRETCH, |stretches, room| {
        with_simd!(isa, _ => for first in stretches.map(|stretch| stretch * STRETCH) {
            let len = STRETCH.min(channels - first);
            let (weights, room) = room.split_at_mut(width * len);
            let (inputs, room) = room.split_at_mut(width * len);
            let (sums, room) = room.split_at_mut(len);
            let room = &mut room[..len];
            // A sequence's inputs, from the oldest in its state on, go round these rows.
            let row = |number: usize| number % width * len..(number % width + 1) * len;
            (0..width).for_each(|tap| weight.load([tap, first], &mut weights[row(tap)]));

            for sequence in &sequences {
                let Some(slot) = sequence.slot else {
                    sums.fill(0.0);
                    // SAFETY: these channels of the output and of the state belong to this task alone.
                    sequence.tokens.clone().for_each(|token| unsafe { out.store([token, first], sums) });
                    continue;
                };
                for kept in 0..width - 1 {
                    // SAFETY: as above.
                    unsafe { state.load_input(&None, [slot, kept, first], &mut inputs[row(kept)]) };
                }
                for (oldest, token) in sequence.tokens.clone().enumerate() {
                    let newest = &mut inputs[row(oldest + width - 1)];
                    x.load([token, first], newest);
                    multiply(newest, &input_gate, [token, first], room);
                    match &bias {
                        Some(bias) => bias.load([first], sums),
                        None => sums.fill(0.0),
                    }
                    for tap in 0..width {
                        let terms = weights[row(tap)].iter().zip(&inputs[row(oldest + tap)]);
                        sums.iter_mut().zip(terms).for_each(|(sum, (weight, input))| *sum += weight * input);
                    }
                    if op.silu {
                        sums.iter_mut().for_each(|sum| *sum = gated(*sum, *sum));
                    }
                    multiply(sums, &output_gate, [token, first], room);
                    // SAFETY: as above.
                    unsafe { out.store([token, first], sums) };
                }
                for kept in 0..width - 1 {
                    // SAFETY: as above.
                    unsafe { state.store([slot, kept, first], &inputs[row(sequence.tokens.len() + kept)]) };
                }
            }
        });
    })
}

#[inline(always)]
fn multiply(values: &mut [f32], gate: &Option<Rows<2>>, at: [usize; 2], room: &mut [f32]) {
    if let Some(gate) = gate {
        values.iter_mut().zip(gate.get(at, room)).for_each(|(value, gate)| *value *= gate);
    }
}

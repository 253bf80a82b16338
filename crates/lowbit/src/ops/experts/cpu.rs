//! On the CPU each expert in turn multiplies its tokens, a batch at a time.

use super::Operands;
use crate::Result;
use crate::cpu::{Cpu, Writer};
use crate::error::Fault;
use crate::ops::linear::cpu::{BATCH, Product, Source, Sums};
use crate::weight::GATE_RUN;
use crate::weight::cpu::{PANEL, Packed};

pub(super) fn run(
    cpu: &Cpu,
    weight: &Packed,
    Operands { experts, x, ids, mut y, fan_out }: Operands,
    int8: bool,
) -> Result<()> {
    let (from, to, top) = (ids.strides(), [y.strides()[0], y.strides()[1]], ids.shape()[1]);
    let (x, y, values) = (Source::new(&x), Writer::new(&mut y), ids.host::<u32>());
    let routes = (0..ids.shape()[0])
        .flat_map(|token| (0..top).map(move |j| (token * top + j, values[token * from[0] + j * from[1]] as usize)));
    if routes.clone().any(|(_, expert)| expert >= experts.count()) {
        cpu.report(Fault::Expert);
    }

    let multiply = |expert: usize, batch: &[usize]| {
        let write = |first: usize, row: usize, sums: &mut [Sums]| {
            let (row, len) = if experts.gated { (row / 2, PANEL / 2) } else { (row, PANEL) };
            let len = len.min(experts.rows() - row);
            for (route, Sums(sums)) in batch[first..].iter().zip(sums) {
                if experts.gated {
                    gate(sums);
                }
                // SAFETY: a route has one expert, whose product hands over its sums for each row once.
                unsafe { y.write(route * to[0] + row * to[1], to[1], &sums[..len]) };
            }
        };
        let rows = expert * experts.stride..(expert + 1) * experts.stride;
        Product { weight, rows, x, tokens: batch.len(), row_of: &|i| batch[i] / fan_out, write: &write }.run(cpu, int8)
    };
    let mut batch = [0; BATCH];
    for expert in 0..experts.count() {
        let mut own = routes.clone().filter(|&(_, id)| id == expert).peekable();
        while own.peek().is_some() {
            let len = batch.iter_mut().zip(&mut own).map(|(slot, (route, _))| *slot = route).count();
            multiply(expert, &batch[..len])?;
        }
    }
    Ok(())
}

/// Leaves `silu(gate) * up` in the first half of a panel's sums.
fn gate(sums: &mut [f32; PANEL]) {
    for i in 0..PANEL / 2 {
        let at = i / GATE_RUN * 2 * GATE_RUN + i % GATE_RUN;
        sums[i] = sums[at] / (1.0 + (-sums[at]).exp()) * sums[at + GATE_RUN];
    }
}

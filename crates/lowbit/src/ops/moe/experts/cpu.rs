//! On the CPU a batch of routes is sorted by expert, and is then one matmul with tiles for each.

use arrayvec::ArrayVec;

use super::Operands;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, Reader, Writer};
use crate::error::Fault;
use crate::ops::linear::cpu::{Accumulators, Matmul, Source, TILE, Tile};
use crate::weight::cpu::{PANEL, Packed};
use crate::weight::{GATE_RUN, MAX_EXPERTS};
use crate::{Result, View};

/// Routes that are sorted at a time.
const BATCH: usize = 4096;

pub(super) fn run(
    cpu: &Cpu,
    weight: &Packed,
    Operands { experts, bias, gate, x, ids, mut y, fan_out, skips_absent }: Operands,
    int8: bool,
) -> Result<()> {
    let id_strides = ids.strides();
    let [route_stride, row_stride] = [y.strides()[0], y.strides()[1]];
    let top = ids.shape()[1];
    let isa = cpu.isa;
    let routes = y.shape()[0];
    let x = Source::new(&x);
    let y = Writer::new(&mut y);
    let ids = ids.host::<u32>();
    let panels = experts.stride / PANEL;
    for first in (0..routes).step_by(BATCH) {
        let batch = first..routes.min(first + BATCH);
        // Each route's expert and its place in the batch, as one key.
        let mut keys = ArrayVec::<u32, BATCH>::new();
        for route in batch.clone() {
            match ids[route / top * id_strides[0] + route % top * id_strides[1]] as usize {
                expert if expert < experts.count() => keys.push((expert * BATCH + route - first) as u32),
                _ if skips_absent => {}
                _ => cpu.report(Fault::Expert),
            }
        }
        keys.sort_unstable();
        let expert = |key: u32| key as usize / BATCH;
        let route = |token: usize| first + keys[token] as usize % BATCH;

        let mut tiles = ArrayVec::<_, { MAX_EXPERTS + BATCH / TILE }>::new();
        let mut start = 0;
        for own in keys.chunk_by(|&a, &b| expert(a) == expert(b)) {
            tiles.extend(Tile::cut(expert(own[0]) * panels, start..start + own.len()));
            start += own.len();
        }
        let write = |first_token: usize, row: usize, acc: &mut [Accumulators]| {
            let (row, len) = if experts.gated { (row / 2, PANEL / 2) } else { (row, PANEL) };
            let len = len.min(experts.rows() - row);
            if let Some(bias) = &bias {
                let values = bias_of_panel(bias, expert(keys[first_token]), row, len);
                acc.iter_mut().for_each(|acc| acc.add(&values));
            }
            with_simd!(isa, _ => for (token, acc) in (first_token..).zip(acc) {
                if experts.gated {
                    acc.gate(gate);
                }
                // SAFETY: a route has one expert, whose matmul hands over its accumulators for each row once.
                unsafe { y.write(route(token) * route_stride + row * row_stride, row_stride, &acc.0[..len]) };
            });
        };
        let x_rows = first / fan_out..batch.end.div_ceil(fan_out);
        let row_of = |token| route(token) / fan_out;
        Matmul { weight, x, x_rows, tiles: &tiles, panels, row_of: &row_of, write: &write }.run(cpu, int8)?;
    }
    Ok(())
}

/// An expert's bias for `len` outputs from `first` on, in the order of a panel's rows.
fn bias_of_panel(bias: &View, expert: usize, first: usize, len: usize) -> [f32; PANEL] {
    let reader = Reader::new(bias);
    let strides = bias.strides();
    let step = strides[strides.len() - 1];
    let start = expert * strides[0] + first * step;
    let mut values = [0.0; PANEL];
    if let &[_, to_up, _] = strides {
        for (pair, output) in values.chunks_mut(2 * GATE_RUN).zip((0..len).step_by(GATE_RUN)) {
            let count = GATE_RUN.min(len - output);
            reader.read(start + output * step, step, &mut pair[..count]);
            reader.read(start + output * step + to_up, step, &mut pair[GATE_RUN..][..count]);
        }
    } else {
        reader.read(start, step, &mut values[..len]);
    }
    values
}

//! On the CPU a batch of routes is sorted by expert, and is then one product with tiles for each.

use arrayvec::ArrayVec;

use super::Operands;
use crate::Result;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, Writer};
use crate::error::Fault;
use crate::ops::linear::cpu::{Product, Source, Sums, TILE, Tile};
use crate::weight::MAX_EXPERTS;
use crate::weight::cpu::{PANEL, Packed};

/// Routes that are sorted at a time.
const BATCH: usize = 4096;

pub(super) fn run(
    cpu: &Cpu,
    weight: &Packed,
    Operands { experts, x, ids, mut y, fan_out }: Operands,
    int8: bool,
) -> Result<()> {
    let (from, to, top) = (ids.strides(), [y.strides()[0], y.strides()[1]], ids.shape()[1]);
    let (isa, routes, x, y, ids) = (cpu.isa, y.shape()[0], Source::new(&x), Writer::new(&mut y), ids.host::<u32>());
    let panels = experts.stride / PANEL;
    for first in (0..routes).step_by(BATCH) {
        let batch = first..routes.min(first + BATCH);
        // Each route's expert and its place in the batch, as one key.
        let mut keys = ArrayVec::<u32, BATCH>::new();
        for route in batch.clone() {
            match ids[route / top * from[0] + route % top * from[1]] as usize {
                expert if expert < experts.count() => keys.push((expert * BATCH + route - first) as u32),
                _ => cpu.report(Fault::Expert),
            }
        }
        keys.sort_unstable();
        let (expert, route) = (|key: u32| key as usize / BATCH, |token: usize| first + keys[token] as usize % BATCH);

        let (mut tiles, mut start) = (ArrayVec::<_, { MAX_EXPERTS + BATCH / TILE }>::new(), 0);
        for own in keys.chunk_by(|&a, &b| expert(a) == expert(b)) {
            tiles.extend(Tile::cut(expert(own[0]) * panels, start..start + own.len()));
            start += own.len();
        }
        let write = |first_token: usize, row: usize, sums: &mut [Sums]| {
            let (row, len) = if experts.gated { (row / 2, PANEL / 2) } else { (row, PANEL) };
            let len = len.min(experts.rows() - row);
            with_simd!(isa, _ => for (token, sums) in (first_token..).zip(sums) {
                if experts.gated {
                    sums.gate();
                }
                // SAFETY: a route has one expert, whose product hands over its sums for each row once.
                unsafe { y.write(route(token) * to[0] + row * to[1], to[1], &sums.0[..len]) };
            });
        };
        let (x_rows, row_of) = (first / fan_out..batch.end.div_ceil(fan_out), |token| route(token) / fan_out);
        Product { weight, x, x_rows, tiles: &tiles, panels, row_of: &row_of, write: &write }.run(cpu, int8)?;
    }
    Ok(())
}

//! On the CPU the prologue gives f32, which holds every rounded value, and the matmuls take it from there.

use half::bf16;
use lowbit_formats::paro::{GROUP, Givens};

use super::Prologue;
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::with_simd;
use crate::ops::quantize::grid::Grid;
use crate::{Activations, Input, Result, RotationData, View, ViewMut};

/// The fewest activations that are worth a task.
const MIN_TASK_VALUES: usize = 1 << 12;
/// Tokens that are rotated together.
const TOKENS: usize = 8;

impl Prologue<'_> {
    /// Calls `matmul` with the prologue's result, and whether it is to round that to int8.
    pub(crate) fn on_cpu(&self, cpu: &Cpu, x: Input, matmul: impl FnOnce(Input, bool) -> Result<()>) -> Result<()> {
        let int8 = self.activations == Activations::Int8;
        let shape = x.view.shape();
        if !self.is_needed || shape.contains(&0) {
            return matmul(x, int8);
        }
        let mut values = cpu.intermediate(x.view.layout.count())?;
        self.write_rows(cpu, x.view, ViewMut::from_slice(&mut values, shape)?)?;
        matmul(View::from_slice(&values, shape)?.into(), int8)
    }

    /// `x` is a matrix that is not empty, and `out` is contiguous and of its shape.
    pub(crate) fn write_rows(&self, cpu: &Cpu, x: View, mut out: ViewMut) -> Result<()> {
        let [m, k] = [x.shape()[0], x.shape()[1]];
        let isa = cpu.isa;
        let x = Rows::new(x);
        let out = RowsMut::new(&mut out);
        let grid = Grid::of(self.activations).filter(|_| self.activations != Activations::Int8);
        let rotation = self.rotation.map(|rotation| rotation.host());
        cpu.run_ranges(m.div_ceil(TOKENS), MIN_TASK_VALUES / (TOKENS * k), TOKENS.min(m) * k, |batches, room| {
            with_simd!(isa, _ => for first in batches.map(|batch| batch * TOKENS) {
                let rows = &mut room[..TOKENS.min(m - first) * k];
                rows.chunks_mut(k).zip(first..).for_each(|(row, token)| x.load([token, 0], row));
                if let Some(rotation) = rotation {
                    rotate(rotation, rows);
                }
                for (row, token) in rows.chunks_mut(k).zip(first..) {
                    if let Some(grid) = &grid {
                        round(grid, row);
                    }
                    // SAFETY: a token belongs to one task.
                    unsafe { out.store([token, 0], row) };
                }
            });
        })
    }
}

/// Lanes are tokens, since any two channels of a group may be a pair.
#[inline(always)]
fn rotate(rotation: &RotationData, rows: &mut [f32]) {
    let k = rotation.channel_scales().len();
    let mut channels = [[0.0; TOKENS]; GROUP];
    for (group, scales) in rotation.channel_scales().as_chunks::<GROUP>().0.iter().enumerate() {
        for (token, row) in (0..TOKENS).zip(rows.chunks(k)) {
            let values = row[group * GROUP..][..GROUP].iter().zip(scales);
            channels.iter_mut().zip(values).for_each(|(lanes, (value, scale))| lanes[token] = value * scale);
        }
        for round in rotation.rounds(group) {
            for &Givens { channels: pair, cos, sin, .. } in round {
                let [i, j] = pair.map(|channel| usize::from(channel) % GROUP);
                let a = channels[i];
                let b = channels[j];
                channels[i] = std::array::from_fn(|token| a[token] * cos + b[token] * sin);
                channels[j] = std::array::from_fn(|token| b[token] * cos - a[token] * sin);
            }
        }
        for (token, row) in (0..TOKENS).zip(rows.chunks_mut(k)) {
            row[group * GROUP..][..GROUP].iter_mut().zip(&channels).for_each(|(value, lanes)| *value = lanes[token]);
        }
    }
}

#[inline(always)]
fn round(grid: &Grid, row: &mut [f32]) {
    for span in row.chunks_mut(if grid.span == 0 { usize::MAX } else { grid.span as usize }) {
        let scaling = grid.scaling(span);
        if grid.span == 0 {
            span.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        }
        span.iter_mut().for_each(|value| *value = grid.nearest(*value, scaling).0 * scaling.scale);
    }
}

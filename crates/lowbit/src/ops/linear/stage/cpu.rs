//! On the CPU the stage gives f32, which holds every rounded value, and the products take it from there.

use half::bf16;

use super::Stage;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, HostBytes, Reader, Writer};
use crate::ops::grid::Grid;
use crate::{Activations, Input, Result, View, ViewMut};

/// The fewest activations that are worth a task.
const LEAST_VALUES: usize = 1 << 12;

impl Stage<'_> {
    /// Calls `product` with the staged matrix, and whether it is to round that to int8.
    pub(crate) fn on_cpu(&self, cpu: &Cpu, x: Input, product: impl FnOnce(Input, bool) -> Result<()>) -> Result<()> {
        let (int8, shape) = (self.activations == Activations::Int8, x.view.shape());
        if !self.is_needed || shape.contains(&0) {
            return product(x, int8);
        }
        let mut bytes = HostBytes::zeros(x.view.layout.count().saturating_mul(size_of::<f32>()))?;
        let values = bytemuck::cast_slice_mut::<u8, f32>(&mut bytes);
        self.write_rows(cpu, x.view, ViewMut::from_slice(values, shape)?)?;
        product(View::from_slice(values, shape)?.into(), int8)
    }

    /// `x` is a matrix that is not empty, and `out` is contiguous and of its shape.
    pub(crate) fn write_rows(&self, cpu: &Cpu, x: View, mut out: ViewMut) -> Result<()> {
        let ([m, k], [row_stride, stride]) = ([x.shape()[0], x.shape()[1]], [x.strides()[0], x.strides()[1]]);
        let (x, out, isa, share) = (Reader::new(&x), Writer::new(&mut out), cpu.isa, cpu.share(m, LEAST_VALUES / k));
        let grid = Grid::of(self.activations).filter(|_| self.activations != Activations::Int8);
        let rotation = self.rotation.map(|rotation| rotation.host());
        cpu.run(m.div_ceil(share), |task| {
            let mut row = vec![0.0; k];
            for token in (task * share..m).take(share) {
                x.read(token * row_stride, stride, &mut row);
                rotation.inspect(|rotation| rotation.apply(&mut row));
                if let Some(grid) = &grid {
                    with_simd!(isa, _ => round(grid, &mut row));
                }
                // SAFETY: a token belongs to one task.
                unsafe { out.write(token * k, 1, &row) };
            }
        });
        Ok(())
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

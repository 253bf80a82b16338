use lowbit_formats::mxfp4::shuffled_scale_index;

use super::{Order, PADDING_SCALE};
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, locate};
use crate::cpu::simd::with_simd;
use crate::ops::quantize::grid::Grid;
use crate::{Result, View, ViewMut};

const BLOCK: usize = Grid::MXFP4_BLOCK;

pub(super) fn run(cpu: &Cpu, x: View, grid: Grid, mut codes: ViewMut, mut scales: ViewMut, order: Order) -> Result<()> {
    let [m, k] = [x.shape()[0], x.shape()[1]];
    let x = Rows::new(x);
    let mut room = cpu.scratch::<f32>(k + k / 4)?;
    let (row, bytes) = room.split_at_mut(k);
    let (pairs, exponents) = bytemuck::cast_slice_mut::<f32, u8>(bytes)[..k / 2 + k / BLOCK].split_at_mut(k / 2);
    let [padded_rows, padded_blocks] = [scales.shape()[0], scales.shape()[1]];
    if order == Order::Shuffled {
        scales.host_bytes()[..padded_rows * padded_blocks].fill(PADDING_SCALE);
    }
    for i in 0..m {
        let blocks = x.get([i, 0], row).as_chunks().0;
        let outs = pairs.as_chunks_mut().0;
        with_simd!(cpu.isa, _ => for ((block, out), exponent) in blocks.iter().zip(outs).zip(&mut *exponents) {
            (*out, *exponent) = encode(&grid, block);
        });
        put(&mut codes, i, pairs);
        if order == Order::Plain {
            put(&mut scales, i, exponents);
        } else {
            let scales = scales.host_bytes();
            for (block, &exponent) in exponents.iter().enumerate() {
                scales[shuffled_scale_index(i, block, padded_blocks)] = exponent;
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn encode(grid: &Grid, block: &[f32; BLOCK]) -> ([u8; BLOCK / 2], u8) {
    let scaling = grid.scaling(block);
    let mut nibbles = [0; BLOCK];
    for (nibble, &value) in nibbles.iter_mut().zip(block) {
        let (level, magnitude) = grid.nearest(value, scaling);
        *nibble = magnitude as u8 | u8::from(level.is_sign_negative()) << 3;
    }
    (std::array::from_fn(|e| nibbles[2 * e] | nibbles[2 * e + 1] << 4), scaling.byte)
}

fn put(out: &mut ViewMut, row: usize, bytes: &[u8]) {
    match locate(out.strides(), &[row, 0]) {
        (start, 0 | 1) => out.host_bytes()[start..][..bytes.len()].copy_from_slice(bytes),
        (start, step) => {
            out.host_bytes()[start..].iter_mut().step_by(step).zip(bytes).for_each(|(to, &byte)| *to = byte)
        }
    }
}

use crate::cpu::rows::{load, locate};
use crate::ops::grid::Grid;
use crate::{Result, View, ViewMut};

pub(super) fn run(x: View, grid: Grid, mut codes: ViewMut, mut scales: ViewMut) -> Result<()> {
    let put = |out: &mut ViewMut, at: [usize; 2], bytes: &[u8]| {
        let (start, step) = locate(out.strides(), &at);
        out.host_bytes()[start..].iter_mut().step_by(step.max(1)).zip(bytes).for_each(|(to, &byte)| *to = byte);
    };
    let mut row = vec![0.0; x.shape()[1]];
    for i in 0..x.shape()[0] {
        load(&x, &[i, 0], &mut row);
        for (index, block) in row.as_chunks::<{ Grid::MXFP4_BLOCK }>().0.iter().enumerate() {
            let scaling = grid.scaling(block);
            let nibbles = block.map(|value| {
                let (level, magnitude) = grid.nearest(value, scaling);
                magnitude as u8 | u8::from(level.is_sign_negative()) << 3
            });
            let pairs: [u8; Grid::MXFP4_BLOCK / 2] = std::array::from_fn(|e| nibbles[2 * e] | nibbles[2 * e + 1] << 4);
            put(&mut codes, [i, index * pairs.len()], &pairs);
            put(&mut scales, [i, index], &[scaling.byte]);
        }
    }
    Ok(())
}

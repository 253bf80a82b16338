use crate::cpu::rows::{load, store};
use crate::{Result, View, ViewMut};

pub(super) fn run(x: View, block: usize, mut out: ViewMut) -> Result<()> {
    let (mut row, mut largest) = (vec![0.0; x.shape()[1]], Vec::new());
    // As integers, magnitudes keep their order and a NaN is above them all.
    let absmax = |block: &[f32]| f32::from_bits(block.iter().fold(0, |bits, value| value.abs().to_bits().max(bits)));
    for i in 0..x.shape()[0] {
        load(&x, &[i, 0], &mut row);
        largest.clear();
        largest.extend(row.chunks(block).map(absmax));
        store(&mut out, &[i, 0], &largest);
    }
    Ok(())
}

use super::Operands;
use crate::Result;
use crate::cpu::Cpu;
use crate::tensor::{Float, with_float};
use crate::weight::cpu::Packed;

/// Decodes each row and multiplies in f32, which meets the bound of every kind of activations.
pub(super) fn run(_cpu: &Cpu, weight: &Packed, Operands { x, mut y, bias, .. }: Operands) -> Result<()> {
    let read = |view: crate::View| -> Vec<f32> {
        let start = view.layout.offset();
        with_float!(view.dtype(), T => view.layout.runs().flatten().map(|at| Float::to_f32(view.host::<T>()[at - start])).collect())
    };
    let (k, [m, n], strides) = (x.shape()[1], [y.shape()[0], y.shape()[1]], [y.strides()[0], y.strides()[1]]);
    let (x, bias, mut row) = (read(x), bias.map(read), vec![0.0; k]);
    for j in 0..n {
        weight.decode_row(j, &mut row);
        for i in 0..m {
            let sum: f32 = row.iter().zip(&x[i * k..]).map(|(w, x)| w * x).sum();
            let sum = sum + bias.as_ref().map_or(0.0, |bias| bias[j]);
            with_float!(y.dtype(), T => y.host::<T>()[i * strides[0] + j * strides[1]] = Float::from_f32(sum));
        }
    }
    Ok(())
}

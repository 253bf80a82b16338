use crate::cpu::Cpu;
use crate::error::Fault;
use crate::tensor::{Float, with_float};
use crate::weight::cpu::Packed;
use crate::{Result, View, ViewMut};

pub(super) fn run(cpu: &Cpu, weight: &Packed, rows: usize, ids: Option<View>, mut out: ViewMut) -> Result<()> {
    let (count, row_stride, stride) = (out.shape()[0], out.strides()[0], out.strides()[1]);
    let mut values = vec![0.0; out.shape()[1]];
    for i in 0..count {
        let row = ids.map_or(i, |ids| ids.host::<u32>()[i * ids.strides()[0]] as usize);
        if row >= rows {
            cpu.report(Fault::Row);
            continue;
        }
        weight.decode_row(row, &mut values);
        with_float!(out.dtype(), T => {
            let targets = out.host::<T>()[i * row_stride..].iter_mut().step_by(stride);
            targets.zip(&values).for_each(|(target, &value)| *target = Float::from_f32(value));
        });
    }
    Ok(())
}

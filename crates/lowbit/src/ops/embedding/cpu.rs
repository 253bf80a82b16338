use crate::cpu::{Cpu, Writer};
use crate::error::Fault;
use crate::weight::cpu::{MAX_BLOCK, Packed};
use crate::{Result, View, ViewMut};

/// Values that are worth a task.
const MIN_TASK_VALUES: usize = 1 << 13;

pub(super) fn run(cpu: &Cpu, weight: &Packed, ids: Option<View>, mut out: ViewMut) -> Result<()> {
    let count = out.shape()[0];
    let row_stride = out.strides()[0];
    let stride = out.strides()[1];
    let ids = ids.map(|ids| (ids.host::<u32>(), ids.strides()[0]));
    let out = Writer::new(&mut out);
    let row = |i: usize| Some(ids.map_or(i, |(ids, stride)| ids[i * stride] as usize)).filter(|&row| row < weight.rows);
    if (0..count).any(|i| row(i).is_none()) {
        cpu.report(Fault::Row);
    }
    let share = cpu.share(count, MIN_TASK_VALUES / weight.columns);
    cpu.run(count.div_ceil(share), |task| {
        let mut values = [0.0; MAX_BLOCK];
        for (i, row) in (task * share..count).take(share).filter_map(|i| Some((i, row(i)?))) {
            for start in (0..weight.columns).step_by(MAX_BLOCK) {
                let values = &mut values[..MAX_BLOCK.min(weight.columns - start)];
                weight.decode_row(row, start, values);
                // SAFETY: row `i` of the output belongs to this task alone.
                unsafe { out.write(i * row_stride + start * stride, stride, values) };
            }
        }
    });
    Ok(())
}

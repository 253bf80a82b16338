use super::{Norm, Operands};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::gated;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, sum_row};
use crate::cpu::simd::with_simd;
use crate::kernel::fold::row;

/// A norm that any thread can apply.
pub(crate) struct RowNorm<'a> {
    centred: bool,
    epsilon: f32,
    weight: Option<Rows<'a, 1>>,
    bias: Option<Rows<'a, 1>>,
}

impl<'a> RowNorm<'a> {
    pub(in crate::ops) fn new(&Norm { centred, epsilon, weight, bias, .. }: &Norm<'a>) -> Self {
        Self { centred, epsilon, weight: weight.map(Rows::new), bias: bias.map(Rows::new) }
    }

    /// `room` is as long as the row.
    #[inline(always)]
    pub fn apply(&self, row: &mut [f32], room: &mut [f32]) {
        let len = row.len() as f32;
        if self.centred {
            let mean = sum_row(row, |x| x) / len;
            row.iter_mut().for_each(|x| *x -= mean);
        }
        let scale = 1.0 / (sum_row(row, |x| x * x) / len + self.epsilon).sqrt();
        match &self.weight {
            Some(weight) => row.iter_mut().zip(weight.get([0], room)).for_each(|(x, weight)| *x = *x * scale * weight),
            None => row.iter_mut().for_each(|x| *x *= scale),
        }
        if let Some(bias) = &self.bias {
            row.iter_mut().zip(bias.get([0], room)).for_each(|(x, bias)| *x += bias);
        }
    }
}

pub(super) fn run(cpu: &Cpu, norm: &Norm, Operands { x, mut residual, gate, mut y }: Operands) -> Result<()> {
    let isa = cpu.isa;
    let sigmoid_gate = norm.sigmoid_gate;
    let norm = RowNorm::new(norm);
    let shape @ [i, j, d] = [0, 1, 2].map(|dim| y.shape()[dim]);
    let x = x.map(Rows::<3>::new);
    let gate = gate.map(Rows::new);
    let residual = residual.as_mut().map(RowsMut::new);
    let y = RowsMut::new(&mut y);
    cpu.run_ranges(i * j, MIN_TASK_VALUES / d, 2 * d, |rows, room| {
        let (values, room) = room.split_at_mut(d);
        with_simd!(isa, _ => for at in rows.map(|index| row(&shape, index)) {
            // SAFETY: this row of each output belongs to this task alone.
            unsafe {
                y.load_input(&x, at, values);
                if let Some(residual) = &residual {
                    residual.load_input(&None, at, room);
                    values.iter_mut().zip(&*room).for_each(|(value, sum)| *value += sum);
                    residual.store(at, values);
                    residual.load_input(&None, at, values);
                }
                norm.apply(values, room);
                if let Some(gate) = &gate {
                    for (value, &gate) in values.iter_mut().zip(gate.get(at, room)) {
                        *value *= gated(if sigmoid_gate { 1.0 } else { gate }, gate);
                    }
                }
                y.store(at, values);
            }
        });
    })
}

use lowbit_formats::paro::GROUP;

use super::{Kind, Producer, Production};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::gated;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, sum_row};
use crate::cpu::simd::with_simd;

pub(super) fn run(cpu: &Cpu, Production { producer, out }: &mut Production) -> Result<()> {
    let addend = producer.addend();
    let &mut Producer { kind, x, z, ref mut sum, norm, .. } = producer;
    let isa = cpu.isa;
    let [m, k] = [x.shape()[0], x.shape()[1]];
    let epsilon = norm.0.epsilon;
    let x = Rows::new(x);
    let z = z.map(Rows::new);
    let weight = norm.0.weight.map(Rows::new);
    let sum = sum.as_mut().map(RowsMut::new);
    let out = RowsMut::new(out);
    cpu.run_ranges(m, MIN_TASK_VALUES / k, 3 * k, |tokens, room| {
        let (row, room) = room.split_at_mut(k);
        let (other, weights) = room.split_at_mut(k);
        let weights = &mut weights[..if kind == Kind::GatedHeadNorm { GROUP } else { k }];
        match weight {
            Some(weight) => weight.load([0], weights),
            None => weights.fill(1.0),
        }
        with_simd!(isa, _ => for at in tokens.map(|token| [token, 0]) {
            x.load(at, row);
            if let Some(z) = z {
                z.load(at, other);
            }
            if let Some(sum) = &sum {
                row.iter_mut().zip(&*other).for_each(|(x, residual)| *x += residual);
                // SAFETY: this row of each output belongs to this task alone.
                unsafe { sum.store(at, row) };
            }
            if matches!(kind, Kind::RowNorm | Kind::GatedHeadNorm) {
                for run in row.chunks_mut(weights.len()) {
                    let scale = 1.0 / (sum_row(run, |x| x * x) / run.len() as f32 + epsilon).sqrt();
                    run.iter_mut().zip(&*weights).for_each(|(x, weight)| *x = *x * scale * (addend + weight));
                }
            }
            if kind != Kind::RowNorm {
                other.iter_mut().for_each(|z| *z = gated(if kind == Kind::SigmoidGate { 1.0 } else { *z }, *z));
                if kind != Kind::GatedHeadNorm {
                    // SAFETY: as above. A trip through the output rounds the gates.
                    unsafe {
                        out.store(at, other);
                        out.load_input(&None, at, other);
                    }
                }
                row.iter_mut().zip(&*other).for_each(|(x, gate)| *x *= gate);
            }
            // SAFETY: as above.
            unsafe { out.store(at, row) };
        });
    })
}

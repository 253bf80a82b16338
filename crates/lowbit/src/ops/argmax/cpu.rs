use crate::cpu::Cpu;
use crate::cpu::rows::Rows;
use crate::cpu::simd::with_simd;
use crate::ops::rank::rank;
use crate::{Result, View, ViewMut};

/// Values at a time. Only the piece with the largest is searched for its place.
const PIECE: usize = 512;

pub(super) fn run(cpu: &Cpu, x: View, mut out: ViewMut) -> Result<()> {
    let (rows, len, stride) = (x.shape()[0], x.shape()[1], out.strides()[0]);
    let (x, out, mut room) = (Rows::new(x), out.host::<u32>(), [0.0; PIECE]);
    with_simd!(cpu.isa, _ => for i in 0..rows {
        let (mut best, mut first) = (i32::MIN, 0);
        for start in (0..len).step_by(PIECE) {
            let values = x.get([i, start], &mut room[..PIECE.min(len - start)]);
            let peak = values.iter().fold(i32::MIN, |peak, &value| peak.max(rank(value)));
            if peak > best {
                (best, first) = (peak, start);
            }
        }
        let values = x.get([i, first], &mut room[..PIECE.min(len - first)]);
        out[i * stride] = (first + values.iter().take_while(|&&value| rank(value) != best).count()) as u32;
    });
    Ok(())
}

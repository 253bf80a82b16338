use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::{Function, Gelu, Operands};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::{erfc, gated};
use crate::cpu::rows::{LEAST_VALUES, Rows, RowsMut, locate};
use crate::cpu::simd::with_simd;
use crate::ops::fold::{row, rows};

/// Elements at a time: few enough to stay in the first cache.
const PIECE: usize = 1024;

pub(super) fn run(cpu: &Cpu, function: Function, operands: Operands) -> Result<()> {
    if matches!(function, Function::CopyBits) {
        copy_bits(operands);
        return Ok(());
    }
    let Operands { a, b, mut out } = operands;
    let (isa, shape @ [i, j, k, len]) = (cpu.isa, [0, 1, 2, 3].map(|dim| out.shape()[dim]));
    let (a, b, out, pieces) = (a.map(Rows::new), b.map(Rows::new), RowsMut::new(&mut out), len.div_ceil(PIECE));
    cpu.run_ranges(i * j * k * pieces, LEAST_VALUES / len.min(PIECE), PIECE * 2, |own, room| {
        let (first, second) = room.split_at_mut(PIECE);
        with_simd!(isa, _ => for piece in own {
            let ([i, j, k, _], start) = (row(&shape, piece / pieces), piece % pieces * PIECE);
            let (at, values) = ([i, j, k, start], &mut first[..PIECE.min(len - start)]);
            // SAFETY: this piece of the output belongs to this task alone.
            unsafe { out.load_input(&a, at, values) };
            apply(function, values, b.as_ref().map_or(&[1.0; PIECE], |b| b.get(at, &mut second[..values.len()])));
            // SAFETY: as above.
            unsafe { out.store(at, values) };
        });
    })
}

#[inline(always)]
fn apply(function: Function, first: &mut [f32], second: &[f32]) {
    macro_rules! each {
        (|$a:ident, $b:ident| $value:expr) => {
            for (out, &$b) in first.iter_mut().zip(second) {
                let $a = *out;
                *out = $value;
            }
        };
    }
    match function {
        Function::Copy | Function::CopyBits => {}
        Function::Add => each!(|a, b| a + b),
        Function::SwiGlu => each!(|gate, up| gated(gate, gate) * up),
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        Function::Gelu(Gelu::Tanh) => {
            each!(|x, up| gated(x, SQRT_2 * FRAC_2_SQRT_PI * x * (1.0 + 0.044715 * x * x)) * up)
        }
        Function::Gelu(Gelu::Erf) => each!(|x, up| 0.5 * x * erfc(-x * FRAC_1_SQRT_2) * up),
        Function::FatRelu(op) => each!(|x, up| if x <= op.threshold { 0.0 * up } else { x * up }),
    }
}

fn copy_bits(Operands { a, mut out, .. }: Operands) {
    let (x, size, len) = (a.expect("a copy has a source"), out.dtype().size(), out.shape()[3]);
    for at in rows::<4>(x.shape()) {
        let ((from, from_step), (to, to_step)) = (locate(x.strides(), &at), locate(out.strides(), &at));
        let (pieces, bytes) = if [from_step, to_step] == [1, 1] { (1, len * size) } else { (len, size) };
        for i in 0..pieces {
            let source = &x.host_bytes()[(from + i * from_step) * size..][..bytes];
            out.host_bytes()[(to + i * to_step) * size..][..bytes].copy_from_slice(source);
        }
    }
}

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::{Function, Gelu, Operands};
use crate::Result;
use crate::cpu::rows::{load, locate, store};
use crate::ops::fold::rows;

/// Elements at a time: few enough to stay in the first cache.
const PIECE: usize = 1024;

pub(super) fn run(function: Function, operands: Operands) -> Result<()> {
    let gated = |x: f32, gate: f32| x / (1.0 + (-gate).exp());
    match function {
        Function::Copy => map(operands, |x, _| x),
        Function::CopyBits => copy_bits(operands),
        Function::Add => map(operands, |a, b| a + b),
        Function::SwiGlu => map(operands, |gate, up| gated(gate, gate) * up),
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        Function::Gelu(Gelu::Tanh) => {
            map(operands, |x, up| gated(x, SQRT_2 * FRAC_2_SQRT_PI * x * (1.0 + 0.044715 * x * x)) * up);
        }
        Function::Gelu(Gelu::Erf) => map(operands, |x, up| 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2) * up),
        Function::FatRelu(op) => map(operands, |x, up| if x <= op.threshold { 0.0 * up } else { x * up }),
    }
    Ok(())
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

fn map(Operands { a, b, mut out }: Operands, function: impl Fn(f32, f32) -> f32) {
    let (mut first, mut second, len) = ([0.0; PIECE], [1.0; PIECE], out.shape()[3]);
    for [i, j, k, _] in rows(out.shape()) {
        for start in (0..len).step_by(PIECE) {
            let (at, values) = ([i, j, k, start], &mut first[..PIECE.min(len - start)]);
            load(&a.unwrap_or(out.view()), &at, values);
            if let Some(b) = &b {
                load(b, &at, &mut second[..values.len()]);
            }
            values.iter_mut().zip(&second).for_each(|(a, &b)| *a = function(*a, b));
            store(&mut out, &at, values);
        }
    }
}

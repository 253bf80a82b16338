//! The functions of a network's hot path, in vectors of f32.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::{Function, Map};
use crate::cpu::math::{erfc, exp, gated, tanh};
use crate::cpu::simd::{Isa, with_simd};

/// Replaces each of `x` with its result times `up`, if the function is one of them.
pub(super) fn activate(isa: Isa, map: Map, x: &mut [f32], up: &[f32]) -> bool {
    with_simd!(isa, _ => apply(map, x, up))
}

#[inline(always)]
fn apply(Map { function, scalars, .. }: Map, values: &mut [f32], up: &[f32]) -> bool {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for (out, &up) in values.iter_mut().zip(up) {
                let $x = *out;
                *out = $value * up;
            }
        };
    }
    let threshold = scalars[0].real() as f32;
    match function {
        // Squaring reaches the ends of f32's range, which `exp` stops short of.
        Function::Exp => each!(|x| exp(0.5 * x).powi(2)),
        Function::Tanh => each!(|x| tanh(x)),
        Function::Sigmoid => each!(|x| gated(1.0, x)),
        Function::Silu => each!(|x| gated(x, x)),
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        Function::GeluTanh => each!(|x| gated(x, SQRT_2 * FRAC_2_SQRT_PI * x * (1.0 + 0.044715 * x * x))),
        Function::GeluErf => each!(|x| 0.5 * x * erfc(-x * FRAC_1_SQRT_2)),
        Function::FatRelu => each!(|x| if x <= threshold { 0.0 } else { x }),
        _ => return false,
    }
    true
}

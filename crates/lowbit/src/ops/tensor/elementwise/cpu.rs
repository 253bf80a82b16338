//! The functions of a network's hot path, in vectors of f32.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{Function, Map};
use crate::Gate;
use crate::cpu::math::{erfc, exp, tanh};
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
    let [p, q] = scalars.map(|scalar| scalar.real() as f32);
    match function {
        // Squaring reaches the ends of f32's range, which `exp` stops short of.
        Function::Exp => each!(|x| exp(0.5 * x).powi(2)),
        Function::Tanh => each!(|x| tanh(x)),
        Function::GeluErf => each!(|x| 0.5 * x * erfc(-x * FRAC_1_SQRT_2)),
        Function::Sigmoid => Gate::Sigmoid.apply(values, up),
        Function::Silu => Gate::SwiGlu.apply(values, up),
        Function::GeluTanh => Gate::GeGlu.apply(values, up),
        Function::ClampedSwiGlu => Gate::ClampedSwiGlu { alpha: p, limit: q }.apply(values, up),
        Function::FatRelu => Gate::FatRelu { threshold: p }.apply(values, up),
        _ => return false,
    }
    true
}

//! A map on the CPU. Its operands are converted a piece at a time, so each function has a loop for each compute type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Call, Function, Map, Scalar, Source, cpu};
use crate::cpu::Cpu;
use crate::error::Fault;
use crate::kernel::elements::host::{Compute, Elements, PIECE, in_compute_type, in_pieces};
use crate::{DType, Result};

pub(super) fn run(cpu: &Cpu, call: Call) -> Result<()> {
    in_compute_type!(call.compute, run_in(cpu, call));
    Ok(())
}

fn run_in<C: Compute>(cpu: &Cpu, Call { map, inputs, mut out, walk, .. }: Call) {
    let out = Elements::output(&mut out);
    let walks = [0, 1, 2, 3].map(|operand| walk.of([operand]));
    let inputs = inputs.map(|source| match source? {
        Source::Named(_, view) => Some(Elements::input(view)),
        Source::Output => Some(out),
    });
    let isa = cpu.isa;
    let divided_by_zero = AtomicBool::new(false);
    in_pieces(cpu, walk.count(), &|first, len| {
        let read = |input: usize| {
            let mut values = [C::from_i64(1); PIECE];
            if let Some(from) = inputs[input] {
                from.read_along(&walks[input + 1], first, &mut values[..len]);
            }
            values
        };
        let (mut a, b) = (read(0), read(1));
        let a = &mut a[..len];
        let b = &b[..len];
        match C::DTYPE {
            _ if map.function == Function::Select => {
                let choose =
                    |((a, &b), condition): ((&mut C, &C), C)| *a = if condition == C::default() { b } else { *a };
                a.iter_mut().zip(b).zip(read(2)).for_each(choose);
            }
            DType::I64 => {
                if map.function == Function::Div && b.contains(&C::default()) {
                    divided_by_zero.store(true, Ordering::Relaxed);
                }
                whole(map, cast_slice_mut(a), cast_slice(b));
            }
            DType::F32 if cpu::activate(isa, map, cast_slice_mut(a), cast_slice(b)) => {}
            _ => real(map, a, b),
        }
        // SAFETY: it is an output, and each piece belongs to one task.
        unsafe { out.write_along(&walks[0], first, a) };
    });
    if divided_by_zero.into_inner() {
        cpu.report(Fault::Divisor);
    }
}

#[inline(always)]
fn each<C: Copy>(a: &mut [C], b: &[C], function: impl Fn(C, C) -> C) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
}

/// The functions that need only an order.
fn ordered<C: Compute>(function: Function, a: &mut [C], b: &[C]) {
    let [zero, one, minus_one] = [0, 1, -1].map(C::from_i64);
    let truth = |holds| if holds { one } else { zero };
    let relu = |x| if x < zero { zero } else { x };
    match function {
        Function::Copy => {}
        Function::Sign => each(a, b, |x, _| if x < zero { minus_one } else { truth(x > zero) }),
        Function::Relu => each(a, b, |x, _| relu(x)),
        Function::Add => each(a, b, C::plus),
        Function::AddRelu => each(a, b, |a, b| relu(a.plus(b))),
        Function::Min => each(a, b, |a, b| if b < a || b.is_nan() { b } else { a }),
        Function::Max => each(a, b, |a, b| if b > a || b.is_nan() { b } else { a }),
        Function::ReluGradient => each(a, b, |gradient, x| if x <= zero { zero } else { gradient }),
        Function::Eq => each(a, b, |a, b| truth(a == b)),
        Function::Ne => each(a, b, |a, b| truth(a != b)),
        Function::Lt => each(a, b, |a, b| truth(a < b)),
        Function::Le => each(a, b, |a, b| truth(a <= b)),
        other => unreachable!("{other:?} does not compute in {}", C::DTYPE),
    }
}

fn whole(Map { function, scalars, .. }: Map, a: &mut [i64], b: &[i64]) {
    let [p, q] = scalars.map(Scalar::whole);
    match function {
        Function::Floor | Function::Ceil | Function::Round => {}
        Function::Fill => a.fill(p),
        Function::Neg => each(a, b, |x, _| x.wrapping_neg()),
        Function::Abs => each(a, b, |x, _| x.wrapping_abs()),
        Function::Sqr => each(a, b, |x, _| x.wrapping_mul(x)),
        Function::Affine => each(a, b, |x, _| x.wrapping_mul(p).wrapping_add(q)),
        Function::Sub => each(a, b, i64::wrapping_sub),
        Function::Mul => each(a, b, i64::wrapping_mul),
        Function::Div => each(a, b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        Function::Axpy => each(a, b, |a, b| a.wrapping_add(b.wrapping_mul(p))),
        Function::Pow => each(a, b, |base, exponent| match exponent {
            ..0 if base.unsigned_abs() != 1 => 0,
            _ => (0..64 - exponent.leading_zeros()).rev().fold(1, |power: i64, bit| {
                power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
            }),
        }),
        _ => ordered(function, a, b),
    }
}

/// It is written for f64. Where f32 gives the same result, the compiler narrows it.
fn real<C: Compute>(Map { function, scalars, .. }: Map, a: &mut [C], b: &[C]) {
    macro_rules! each {
        ($function:expr) => {
            each(a, b, |a, b| C::from_f64(($function)(a.to_f64(), b.to_f64())))
        };
    }
    macro_rules! each_alone {
        ($function:expr) => {
            each(a, b, |x, _| C::from_f64(($function)(x.to_f64())))
        };
    }
    let [p, q] = scalars.map(|scalar| C::from_f64(scalar.real()).to_f64());
    let gated = |x: f64, gate: f64| x / (1.0 + (-gate).exp());
    match function {
        Function::Fill => a.fill(C::from_f64(p)),
        Function::Neg => each_alone!(|x: f64| -x),
        Function::Abs => each_alone!(f64::abs),
        Function::Sqr => each_alone!(|x| x * x),
        Function::Floor => each_alone!(f64::floor),
        Function::Ceil => each_alone!(f64::ceil),
        Function::Round => each_alone!(f64::round_ties_even),
        Function::Affine => each_alone!(|x| x * p + q),
        Function::Recip => each_alone!(f64::recip),
        Function::Sqrt => each_alone!(f64::sqrt),
        Function::Exp => each_alone!(f64::exp),
        Function::Log => each_alone!(f64::ln),
        Function::Sin => each_alone!(f64::sin),
        Function::Cos => each_alone!(f64::cos),
        Function::Tanh => each_alone!(f64::tanh),
        Function::Erf => each_alone!(libm::erf),
        Function::Elu => each_alone!(|x: f64| if x > 0.0 { x } else { p * x.exp_m1() }),
        Function::Sigmoid => each_alone!(|x| gated(1.0, x)),
        Function::Powf => each_alone!(|x: f64| x.powf(p)),
        Function::Silu => each_alone!(|x| gated(x, x)),
        Function::GeluTanh => each_alone!(|x| gated(x, SQRT_2 * FRAC_2_SQRT_PI * x * (1.0 + 0.044715 * x * x))),
        Function::GeluErf => each_alone!(|x: f64| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)),
        Function::Sub => each!(|a, b| a - b),
        Function::Mul => each!(|a, b| a * b),
        Function::Div => each!(|a, b| a / b),
        Function::Axpy => each!(|a, b| a + p * b),
        Function::Pow => each!(f64::powf),
        _ => ordered(function, a, b),
    }
}

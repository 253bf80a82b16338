use super::{SPECIAL, activations, with_both_signs};
use crate::testing::{Case, INTEGERS, Lie, REALS, Trial};
use crate::{DType, Gelu, Result, Tensor, Unary};

type Reference = fn(f64) -> f64;

/// The first `EXACT` are exact in integers too.
const FUNCTIONS: [(&str, Unary, Reference); 26] = [
    ("neg", Unary::Neg, |x| -x),
    ("abs", Unary::Abs, f64::abs),
    ("sign", Unary::Sign, |x| f64::from(x > 0.0) - f64::from(x < 0.0)),
    ("floor", Unary::Floor, f64::floor),
    ("ceil", Unary::Ceil, f64::ceil),
    ("round", Unary::Round, f64::round_ties_even),
    ("relu", Unary::Relu, |x| if x < 0.0 { 0.0 } else { x }),
    ("sqr", Unary::Sqr, |x| x * x),
    ("affine", Unary::Affine { scale: -4.0, shift: 7.0 }, |x| 7.0 - 4.0 * x),
    ("recip", Unary::Recip, |x| 1.0 / x),
    ("sqrt", Unary::Sqrt, f64::sqrt),
    ("exp", Unary::Exp, libm::exp),
    ("log", Unary::Log, libm::log),
    ("sin", Unary::Sin, libm::sin),
    ("cos", Unary::Cos, libm::cos),
    ("tanh", Unary::Tanh, libm::tanh),
    ("erf", Unary::Erf, libm::erf),
    ("elu", Unary::Elu(1.5), |x| if x > 0.0 { x } else { 1.5 * libm::expm1(x) }),
    ("gelu-tanh", Unary::Gelu(Gelu::Tanh), |x| activations::gelu(Gelu::Tanh, x)),
    ("gelu-erf", Unary::Gelu(Gelu::Erf), |x| activations::gelu(Gelu::Erf, x)),
    ("silu", Unary::Silu, |x| x / (1.0 + libm::exp(-x))),
    ("sigmoid", Unary::Sigmoid, |x| 1.0 / (1.0 + libm::exp(-x))),
    ("powf", Unary::Powf(-1.75), |x| libm::pow(x, -1.75)),
    ("powf", Unary::Powf(3.0), |x| x * x * x),
    ("powf", Unary::Powf(2.0), |x| x * x),
    ("powf", Unary::Powf(0.5), f64::sqrt),
];
const EXACT: usize = 9;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("unary/refusals", refusals), Case::new("unary/long", long)];
    for same in FUNCTIONS.chunk_by(|a, b| a.0 == b.0) {
        cases.push(Case::new(format!("unary/{}", same[0].0), move |trial| {
            same.iter().try_for_each(|&(_, function, reference)| {
                views(trial, function, reference)?;
                whole_range(trial, function, reference)
            })
        }));
    }
    cases
}

/// The magnitude below which an error counts as absolute.
fn floor(function: Unary, dtype: DType) -> f64 {
    match (function, dtype) {
        (Unary::Gelu(_) | Unary::Silu | Unary::Sigmoid, _) => 0.5,
        (_, DType::F16) => 1e-4,
        (_, DType::F64) => 1e-300,
        _ => 1e-37,
    }
}

fn check(
    trial: &mut Trial,
    function: Unary,
    reference: Reference,
    shape: &[usize],
    of: [(DType, Lie); 2],
) -> Result<()> {
    trial.context(format!("{function:?} of {shape:?}, {of:?}"));
    let stream = trial.stream;
    let [(from, lie), (to, out_lie)] = of;
    let mut x = trial.noise(from, shape, lie, if from.is_integer() { 100.0 } else { 2.0 })?;
    let want = Vec::from_iter(x.values.iter().map(|&x| reference(x)));
    let mut out = trial.blank(to, shape, out_lie)?;
    function.run(stream, x.view(), out.view_mut())?;
    trial.holds_nearly(&out, &want, floor(function, to))?;
    if from == to {
        function.run_in_place(stream, x.view_mut())?;
        trial.holds_nearly(&x, &want, floor(function, to))?;
    }
    Ok(())
}

fn views(trial: &mut Trial, function: Unary, reference: Reference) -> Result<()> {
    let exact = FUNCTIONS[..EXACT].iter().any(|(_, other, _)| *other == function);
    // An f64 does not hold the square of every u32.
    let integers = INTEGERS.into_iter().filter(|&dtype| exact && (dtype, function) != (DType::U32, Unary::Sqr));
    let same = REALS.into_iter().chain(integers).map(|dtype| [dtype; 2]);
    for types in same.chain([[DType::Fp8, DType::F32], [DType::I16, DType::F32], [DType::Bf16, DType::F64]]) {
        for _ in 0..3 {
            let shape = trial.small_shape();
            let operands = types.map(|dtype| (dtype, trial.random.pick(&Lie::ALL)));
            check(trial, function, reference, &shape, operands)?;
        }
    }
    Ok(())
}

/// Special values, and others of every magnitude that the type has.
fn whole_range(trial: &mut Trial, function: Unary, reference: Reference) -> Result<()> {
    for (dtype, top) in [(DType::F32, 127), (DType::F64, 1023)] {
        for exponents in [-top - 20..top, -8..20, -2..4, 4..10] {
            let mut values = SPECIAL.to_vec();
            values.extend((0..200).map(|_| {
                let exponent = exponents.start + trial.random.below(exponents.len()) as i32;
                libm::ldexp(1.0 + trial.random.below(1 << 52) as f64 / (1u64 << 52) as f64, exponent)
            }));
            // Two doubles that lie very near a multiple of a quarter turn.
            values.extend([libm::ldexp(6381956970095103.0, 797), 45.553093477052]);
            let shape = [2 * values.len()];
            let x = trial.array(dtype, &shape, Lie::Plain, &with_both_signs(&values))?;
            let mut out = trial.blank(dtype, &shape, Lie::Plain)?;
            trial.context(format!("{function:?} in {dtype}, with exponents in {exponents:?}"));
            function.run(trial.stream, x.view(), out.view_mut())?;
            trial.holds_nearly(
                &out,
                &Vec::from_iter(x.values.iter().map(|&x| reference(x))),
                floor(function, dtype),
            )?;
        }
    }
    Ok(())
}

/// Long enough for kernels that know their types: in vectors, with a ragged end, and element by element.
fn long(trial: &mut Trial) -> Result<()> {
    use {DType::*, Lie::*};
    let calls: [(usize, &[usize], _); 6] = [
        (11, &[40_003], [(Bf16, Plain); 2]),
        (13, &[5, 3, 77], [(F32, Padded); 2]),
        (15, &[9, 130], [(F16, Scattered), (F32, Plain)]),
        (12, &[2, 3, 4, 5, 7], [(F64, Scattered); 2]),
        (16, &[1025], [(F64, Plain); 2]),
        (0, &[3, 4099], [(U8, Padded); 2]),
    ];
    calls.into_iter().try_for_each(|(i, shape, of)| check(trial, FUNCTIONS[i].1, FUNCTIONS[i].2, shape, of))
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut whole) = (zeros(DType::F32, &[2, 5])?, zeros(DType::I32, &[2, 5])?);
    trial.refused(Unary::Neg.run(stream, &x, &mut zeros(DType::F32, &[3, 2, 5])?), "out is [3, 2, 5]");
    trial.refused(Unary::Neg.run(stream, &x, &mut whole), "out is i32, but the result is a float");
    trial.refused(Unary::Exp.run_in_place(stream, &mut whole), "the result is a float");
    trial.refused(Unary::Affine { scale: 0.5, shift: 0.0 }.run_in_place(stream, &mut whole), "the result is a float");
    trial.refused(Unary::Neg.run_in_place(stream, &mut zeros(DType::Q8_0, &[2])?), "q8_0, which is a block");
    trial.refuses_the_host(&[2, 5], |x| Unary::Neg.run(stream, x, &mut zeros(DType::F32, &[2, 5])?))
}

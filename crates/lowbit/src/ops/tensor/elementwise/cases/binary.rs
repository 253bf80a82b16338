use super::{SPECIAL, with_both_signs};
use crate::testing::{Array, Case, INTEGERS, Lie, NUMBERS, REALS, Trial, indices, sweep};
use crate::{Bias, Binary, DType, Result, Tensor, where_cond};

type Reference = fn(f64, f64) -> f64;

const ARITHMETIC: [(&str, Binary, Reference); 9] = [
    ("add", Binary::Add, |a, b| a + b),
    ("sub", Binary::Sub, |a, b| a - b),
    ("mul", Binary::Mul, |a, b| a * b),
    ("div", Binary::Div, |a, b| a / b),
    ("pow", Binary::Pow, libm::pow),
    ("min", Binary::Min, |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.min(b) }),
    ("max", Binary::Max, |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) }),
    ("axpy", Binary::Axpy(-2.0), |a, b| a - 2.0 * b),
    ("relu-gradient", Binary::ReluGradient, |a, b| if b <= 0.0 { 0.0 } else { a }),
];
const COMPARISONS: [(Binary, Reference); 6] = [
    (Binary::Eq, |a, b| f64::from(a == b)),
    (Binary::Ne, |a, b| f64::from(a != b)),
    (Binary::Lt, |a, b| f64::from(a < b)),
    (Binary::Le, |a, b| f64::from(a <= b)),
    (Binary::Gt, |a, b| f64::from(a > b)),
    (Binary::Ge, |a, b| f64::from(a >= b)),
];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("binary/comparisons", comparisons),
        Case::new("binary/where", selects),
        Case::new("binary/bias", bias),
        Case::new("binary/long", long),
        sweep("binary", 10, anything),
        Case::new("binary/refusals", refusals),
        Case::new("binary/edge/integers", integers),
    ];
    for (name, function, reference) in ARITHMETIC {
        let family = if function == Binary::ReluGradient { "optim" } else { "binary" };
        cases.push(Case::new(format!("{family}/{name}"), move |trial| arithmetic(trial, function, reference)));
    }
    cases
}

/// An array that broadcasts to `shape`.
fn operand(trial: &mut Trial, dtype: DType, shape: &[usize]) -> Result<Array> {
    let rank = shape.len() - trial.random.below(shape.len() + 1) / 2;
    let own = Vec::from_iter(shape[shape.len() - rank..].iter().map(|&size| trial.random.pick(&[size, size, 1])));
    let lie = trial.random.pick(&Lie::ALL);
    trial.noise(dtype, &own, lie, if dtype.is_integer() { 9.0 } else { 2.0 })
}

fn check(trial: &mut Trial, function: Binary, reference: Reference, [a, b]: [&Array; 2], mut out: Array) -> Result<()> {
    trial.context(format!("{function:?} of {:?} and {:?} to {:?}", a.view(), b.view(), out.view()));
    function.run(trial.stream, a.view(), b.view(), out.view_mut())?;
    let want = Vec::from_iter(indices(out.view().shape()).map(|index| reference(a.at(&index), b.at(&index))));
    trial.holds_nearly(&out, &want, if out.view().dtype() == DType::F16 { 1e-4 } else { 1e-37 })
}

/// Every pair of special values.
fn special(trial: &mut Trial, function: Binary, reference: Reference, [from, to]: [DType; 2]) -> Result<()> {
    let values = with_both_signs(&SPECIAL);
    for half in values.chunks(SPECIAL.len()) {
        let a = trial.array(from, &[half.len(), 1], Lie::Plain, half)?;
        let b = trial.array(from, &[values.len()], Lie::Plain, &values)?;
        let out = trial.blank(to, &[half.len(), values.len()], Lie::Plain)?;
        check(trial, function, reference, [&a, &b], out)?;
    }
    Ok(())
}

fn arithmetic(trial: &mut Trial, function: Binary, reference: Reference) -> Result<()> {
    let integers = [DType::U8, DType::I16, DType::I32, DType::I64].into_iter();
    let integers = integers.filter(|_| !matches!(function, Binary::Div | Binary::Pow));
    let same = REALS.into_iter().chain(integers).map(|dtype| [dtype; 3]);
    let mixed = [[DType::F16, DType::I32, DType::F32], [DType::Fp8, DType::F64, DType::F64]];
    for [a, b, to] in same.chain(mixed).flat_map(|types| [types; 4]) {
        let shape = trial.small_shape();
        let lie = trial.random.pick(&Lie::ALL);
        let a = operand(trial, a, &shape)?;
        let b = operand(trial, b, &shape)?;
        let out = trial.blank(to, &shape, lie)?;
        check(trial, function, reference, [&a, &b], out)?;
        let mut a = trial.noise(to, &shape, lie, 3.0)?;
        function.run_in_place(trial.stream, b.view(), a.view_mut())?;
        let want = Vec::from_iter(indices(&shape).map(|index| reference(a.at(&index), b.at(&index))));
        trial.holds_nearly(&a, &want, 1e-4)?;
    }
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| special(trial, function, reference, [dtype; 2]))
}

fn anything(trial: &mut Trial) -> Result<()> {
    let rank = 1 + trial.random.below(4);
    let (_, function, reference) = trial.random.pick(&ARITHMETIC[..3]);
    let shape = trial.any_shape(rank, 2);
    let dtype = trial.random.pick(&REALS);
    let lie = trial.random.pick(&Lie::ALL);
    let (a, b) = (operand(trial, dtype, &shape)?, operand(trial, dtype, &shape)?);
    let out = trial.blank(dtype, &shape, lie)?;
    check(trial, function, reference, [&a, &b], out)
}

fn comparisons(trial: &mut Trial) -> Result<()> {
    for (function, reference) in COMPARISONS {
        special(trial, function, reference, [DType::F32, DType::U8])?;
        for dtype in INTEGERS.into_iter().chain([DType::Bf16]) {
            let shape = trial.small_shape();
            let (a, b) = (operand(trial, dtype, &shape)?, operand(trial, dtype, &shape)?);
            let out = trial.blank(DType::U8, &shape, Lie::Scattered)?;
            check(trial, function, reference, [&a, &b], out)?;
        }
    }
    Ok(())
}

fn selects(trial: &mut Trial) -> Result<()> {
    for dtype in NUMBERS {
        let shape = if dtype == DType::F16 { vec![7, 3, 40] } else { trial.small_shape() };
        trial.context(format!("{dtype} {shape:?}"));
        let flags = Vec::from_iter(indices(&shape).map(|_| trial.random.pick(&[0.0, 0.0, 1.0, 200.0])));
        let condition = trial.array(DType::U8, &shape, Lie::Padded, &flags)?;
        let (a, b) = (operand(trial, dtype, &shape)?, operand(trial, dtype, &shape)?);
        let mut out = trial.blank(dtype, &shape, Lie::Plain)?;
        where_cond(trial.stream, condition.view(), a.view(), b.view(), out.view_mut())?;
        let want = indices(&shape).map(|index| if condition.at(&index) == 0.0 { &b } else { &a }.at(&index));
        trial.holds(&out, &Vec::from_iter(want))?;
    }
    Ok(())
}

fn bias(trial: &mut Trial) -> Result<()> {
    for (shape, dim, relu) in [(&[5, 9][..], 1, false), (&[2, 3, 4, 5], 1, true), (&[2, 9, 8, 8], 1, true)] {
        trial.context(format!("dimension {dim} of {shape:?}"));
        let mut x = trial.noise(DType::F16, shape, Lie::Plain, 1.0)?;
        let mut out = trial.blank(DType::F16, shape, Lie::Plain)?;
        let values = trial.noise(DType::F32, &shape[dim..=dim], Lie::Scattered, 1.0)?;
        let (op, least) = if relu { (Bias::new(dim).relu(), 0.0) } else { (Bias::new(dim), f64::MIN) };
        let want = Vec::from_iter(indices(shape).map(|index| (x.at(&index) + values.at(&index[..=dim])).max(least)));
        op.run(trial.stream, x.view(), values.view(), out.view_mut())?;
        op.run_in_place(trial.stream, values.view(), x.view_mut())?;
        trial.holds(&out, &want)?;
        trial.holds(&x, &want)?;
    }
    Ok(())
}

/// Long enough for kernels that know their types, with a second operand that is whole, a row, a column or askew.
fn long(trial: &mut Trial) -> Result<()> {
    let shape = [3, 70, 203];
    let (_, function, reference) = ARITHMETIC[1];
    for (own, lie) in
        [(&shape[..], Lie::Padded), (&[203], Lie::Plain), (&[70, 1], Lie::Plain), (&shape, Lie::Scattered)]
    {
        for out_lie in [Lie::Padded, Lie::Scattered] {
            let a = trial.noise(DType::Bf16, &shape, Lie::Padded, 1.0)?;
            let b = trial.noise(DType::Bf16, own, lie, 1.0)?;
            let out = trial.blank(DType::Bf16, &shape, out_lie)?;
            check(trial, function, reference, [&a, &b], out)?;
        }
    }
    Ok(())
}

/// Values that no float holds, overflow, and the divisions that trap on a processor.
fn integers(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let big = (1 << 62) + 1;
    let a = Tensor::from_slice(stream, &[big, i64::MIN, -7, 3, -1, 0], [6])?;
    let b = Tensor::from_slice(stream, &[2i64, -1, 2, 41, -3, 0], [6])?;
    let mut out = Tensor::zeros(stream, DType::I64, [6])?;
    for (function, want) in [
        (Binary::Add, [big + 2, i64::MAX, -5, 44, -4, 0]),
        (Binary::Mul, [i64::MIN + 2, i64::MIN, -14, 123, 3, 0]),
        (Binary::Pow, [big.wrapping_mul(big), 0, 49, 3i64.wrapping_pow(41), -1, 1]),
        (Binary::Div, [1 << 61, i64::MIN, -3, 0, 0, 0]),
    ] {
        function.run(stream, &a, &b, &mut out)?;
        if function == Binary::Div {
            trial.refused(stream.synchronize(), "an integer divisor");
        }
        let got = out.view().to_vec::<i64>(stream)?;
        trial.ensure(got == want, || format!("{function:?} gave {got:?}, not {want:?}"));
    }
    let mut ratios = trial.blank(DType::F32, &[4], Lie::Plain)?;
    Binary::Div.run(stream, a.view().narrow(0, 2..6)?, b.view().narrow(0, 2..6)?, ratios.view_mut())?;
    trial.holds(&ratios, &[-3.5, 3.0 / 41.0, 1.0 / 3.0, f64::NAN])
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[2, 5])?;
    let mut out = zeros(DType::F32, &[2, 5])?;
    let two = zeros(DType::F32, &[2])?;
    trial.refused(Binary::Add.run(stream, &x, &two, &mut out), "b is [2], but out is [2, 5]");
    trial.refused(Binary::Mul.run_in_place(stream, &x, &mut zeros(DType::F32, &[1, 5])?), "out is [1, 5]");
    trial.refused(Binary::Add.run(stream, &x, &x, &mut zeros(DType::I64, &[2, 5])?), "the result is a float");
    trial.refused(where_cond(stream, &x, &x, &x, &mut out), "the condition is f32, not an integer");
    trial.refused(Bias::new(1).run(stream, &x, &two, &mut out), "not dimension 1 of [2, 5]");
    trial.refused(Bias::new(2).run(stream, &x, &two, &mut out), "not dimension 2");
    trial.refuses_the_host(&[2, 5], |b| Binary::Add.run(stream, &x, b, &mut out))
}

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use crate::testing::{Case, Far, Needs, OTHER_GATES, Placement, Trial, bound, far, gate_in_f64, round_to};
use crate::{
    DType, FatRelu, Gate, Gelu, Result, Stream, SwiGlu, Tensor, View, ViewMut, add, add_in_place, copy, repeat_heads,
};

/// Every float type holds it exactly, so some inputs equal it.
const THRESHOLD: f32 = 0.5;

#[derive(Clone, Copy)]
enum Function {
    Copy,
    Add,
    SwiGlu,
    Gelu(Gelu),
    GeGlu(Gelu),
    FatRelu,
    GatedFatRelu,
    Gate(Gate),
}

const FUNCTIONS: [(&str, Function); 9] = [
    ("copy", Function::Copy),
    ("add", Function::Add),
    ("swiglu", Function::SwiGlu),
    ("gelu-tanh", Function::Gelu(Gelu::Tanh)),
    ("gelu-erf", Function::Gelu(Gelu::Erf)),
    ("geglu-tanh", Function::GeGlu(Gelu::Tanh)),
    ("geglu-erf", Function::GeGlu(Gelu::Erf)),
    ("fatrelu", Function::FatRelu),
    ("fatrelu-gated", Function::GatedFatRelu),
];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("elementwise/in-place", in_place),
        Case::new("elementwise/head-major", head_major),
        Case::new("elementwise/repeat-heads", repeated_heads),
        Case::new("elementwise/refusals", refusals),
        Case::new("elementwise/edge/rounding", rounding),
        Case::new("elementwise/edge/many-blocks", many_blocks).needs(Needs::Hardware),
        far("elementwise", far_offsets),
    ];
    for (name, function) in FUNCTIONS {
        cases.push(Case::new(format!("elementwise/{name}"), move |trial| views(trial, function)));
        cases.push(Case::new(format!("elementwise/{name}/extremes"), move |trial| extremes(trial, function)));
    }
    for (name, gate) in OTHER_GATES.into_iter().chain([("swiglu", Gate::SwiGlu)]) {
        cases.push(Case::new(format!("elementwise/gate/{name}"), move |trial| gates(trial, gate)));
    }
    cases
}

pub(super) fn gelu(form: Gelu, x: f64) -> f64 {
    match form {
        Gelu::Tanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Gelu::Erf => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
    }
}

fn apply(function: Function, a: f64, b: f64) -> f64 {
    match function {
        Function::Copy => a,
        Function::Add => a + b,
        Function::SwiGlu => a / (1.0 + (-a).exp()) * b,
        Function::Gelu(form) => gelu(form, a),
        Function::GeGlu(form) => gelu(form, a) * b,
        Function::FatRelu => a * f64::from(a > THRESHOLD.into()),
        Function::GatedFatRelu => apply(Function::FatRelu, a, b) * b,
        Function::Gate(gate) => gate_in_f64(gate, a, b),
    }
}

fn reference(function: Function, a: &[f32], b: &[f32]) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| apply(function, a.into(), b.into())).collect()
}

fn call(stream: &Stream, function: Function, a: View, b: View, mut out: ViewMut) -> Result<()> {
    match function {
        Function::Copy => copy(stream, a, &mut out),
        Function::Add => add(stream, a, b, &mut out),
        Function::SwiGlu => SwiGlu::new().run(stream, a, b, &mut out),
        Function::Gelu(gelu) => gelu.run(stream, a, &mut out),
        Function::GeGlu(gelu) => gelu.run_gated(stream, a, b, &mut out),
        Function::FatRelu => FatRelu::new(THRESHOLD).run(stream, a, &mut out),
        Function::GatedFatRelu => FatRelu::new(THRESHOLD).run_gated(stream, a, b, &mut out),
        Function::Gate(gate) => gate.run(stream, a, b, &mut out),
    }
}

/// The types and placements are those of the two inputs and the output.
fn check(trial: &mut Trial, function: Function, shape: &[usize], operands: [(DType, Placement); 3]) -> Result<()> {
    trial.context(format!("{shape:?}, {operands:?}"));
    let stream = trial.stream;
    let [a, b, (dtype, placement)] = operands;
    let (a_values, a) = trial.gaussian(a.0, shape, a.1)?;
    let (b_values, b) = trial.gaussian(b.0, shape, b.1)?;
    let got = trial.twice((dtype, shape, placement), |out| call(stream, function, a.view(), b.view(), out))?;
    let want = reference(function, &a_values, &b_values);
    if matches!(function, Function::Copy | Function::Add) {
        trial.identical(&got, &Vec::from_iter(want.iter().map(|&value| round_to(dtype, value as f32))));
    } else {
        trial.close(&got, &want, bound(&[dtype]));
    }
    Ok(())
}

fn views(trial: &mut Trial, function: Function) -> Result<()> {
    for shape in [&[0, 7][..], &[3, 0], &[1], &[5, 77], &[3, 4, 40], &[2, 3, 4, 9]] {
        for alike in DType::FLOATS.into_iter().flat_map(|dtype| Placement::ALL.map(|placement| (dtype, placement))) {
            check(trial, function, shape, [alike; 3])?;
            let [a, b] = [(); 2].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
            check(trial, function, shape, [a, b, alike])?;
        }
    }
    // Each mix of types has a kernel of its own at this length.
    let dtype = trial.random.pick(&DType::FLOATS);
    check(trial, function, &[4099], [(dtype, Placement::Plain); 3])
}

/// No exponential overflows into a NaN, and a NaN stays in its element.
fn extremes(trial: &mut Trial, function: Function) -> Result<()> {
    let stream = trial.stream;
    let values = [0.0, 1e-30, THRESHOLD, 6.0, 100.0, 1e4, 1e30, f32::NAN];
    let values = [values, values.map(|value| -value)].concat();
    let a = Tensor::from_slice(stream, &values, [16])?;
    let b = Tensor::from_slice(stream, &[0.5f32; 16], [16])?;
    let out = (DType::F32, &[16][..], Placement::Plain);
    let got = trial.twice(out, |out| call(stream, function, a.view(), b.view(), out))?;
    for ((x, got), want) in values.iter().zip(got).zip(reference(function, &values, &[0.5; 16])) {
        let near = (f64::from(got) - want).abs() <= 1e-5 * want.abs().max(1.0);
        trial.ensure(near || (x.is_nan() && got.is_nan()), || format!("{x:e} gave {got:e}, not {want:e}"));
    }
    Ok(())
}

/// Views, extremes, and in place with one gate for each row.
fn gates(trial: &mut Trial, function: Gate) -> Result<()> {
    for placement in Placement::ALL {
        let operands = [(); 3].map(|()| (trial.random.pick(&DType::FLOATS), placement));
        check(trial, Function::Gate(function), &[3, 4, 41], operands)?;
    }
    extremes(trial, Function::Gate(function))?;

    let [rows, len] = [9, 520];
    let (gates, gate) = trial.gaussian(DType::Bf16, &[rows, 1], Placement::Plain)?;
    let mut ups = trial.random.gaussian(rows * len, DType::Bf16);
    ups[len] = f32::NAN;
    let mut up = trial.in_place(DType::Bf16, &[rows, len], Placement::Plain, &ups)?;
    function.run_in_place(trial.stream, gate.view(), up.view_mut())?;
    let got = trial.read(&up)?;
    let gates = Vec::from_iter(gates.iter().flat_map(|&gate| vec![gate; len]));
    let want = reference(Function::Gate(function), &gates, &ups);
    trial.confined(&got, &want, 1, |at| at == len, bound(&[DType::Bf16]));
    Ok(())
}

fn in_place(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape = [7, 61];
    for (dtype, placement) in DType::FLOATS.into_iter().cycle().zip(Placement::ALL) {
        trial.context(format!("{dtype}, {placement:?}"));
        let start = trial.random.gaussian(7 * 61, dtype);
        let (more, x) = trial.gaussian(dtype, &shape, placement)?;
        let mut sum = trial.in_place(dtype, &shape, placement, &start)?;
        add_in_place(stream, x.view(), sum.view_mut())?;
        let added = trial.read(&sum)?;
        trial.close(&added, &reference(Function::Add, &start, &more), bound(&[dtype]));
        Gelu::Tanh.run_in_place(stream, sum.view_mut())?;
        let got = trial.read(&sum)?;
        trial.close(&got, &reference(Function::Gelu(Gelu::Tanh), &added, &added), bound(&[dtype]));
    }
    Ok(())
}

fn head_major(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [batch, len, heads, d] = [2, 5, 3, 16];
    let (values, x) = trial.gaussian(DType::F16, &[batch, len, heads, d], Placement::Plain)?;
    let out = (DType::F16, &[batch, heads, len, d][..], Placement::Plain);
    let got = trial.twice(out, |mut out| copy(stream, x.view().transpose(1, 2)?, &mut out))?;
    let source = |row: usize| (row / len / heads * len + row % len) * heads + row / len % heads;
    trial.identical(&got, &Vec::from_iter((0..values.len()).map(|at| values[source(at / d) * d + at % d])));
    Ok(())
}

fn repeated_heads(trial: &mut Trial) -> Result<()> {
    for shape @ [batch, kv_heads, len, d] in [[2, 3, 5, 16], [1, 1, 7, 9], [2, 2, 1, 1], [2, 0, 3, 8]] {
        for (group, placement) in [4, 1, 3, 2].into_iter().zip(Placement::ALL) {
            trial.context(format!("{shape:?} {group} times, {placement:?}"));
            let stream = trial.stream;
            let (values, x) = trial.gaussian(DType::Bf16, &shape, placement)?;
            let out = (DType::F32, &[batch, kv_heads * group, len, d][..], placement);
            let got = trial.twice(out, |mut out| repeat_heads(stream, x.view(), &mut out))?;
            trial.identical(&got, &Vec::from_iter(values.chunks(len * d).flat_map(|head| head.repeat(group))));
        }
    }
    Ok(())
}

/// Ties, overflow and subnormals, and the NaNs that rounding by addition would turn into zeros or infinities.
fn rounding(trial: &mut Trial) -> Result<()> {
    let numbers = [0x3F80_8000, 0x3F81_8000, 0x3F80_1000, 0x3F80_3000, 0x7F7F_FFFF, 0x477F_F000, 0x3380_0000, 1 << 31];
    let nans = [0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001, 0xFF80_0001];
    let values = Vec::from_iter(nans.into_iter().chain(numbers).chain([0x0001_8000, 1]).map(f32::from_bits));
    let stream = trial.stream;
    let shape = [values.len()];
    let x = Tensor::from_slice(stream, &values, shape)?;
    for (dtype, placement) in DType::FLOATS.into_iter().flat_map(|to| [(to, Placement::Plain), (to, Placement::Odd)]) {
        trial.context(format!("to {dtype}, {placement:?}"));
        let mut out = trial.in_place(dtype, &shape, placement, &vec![7.0; values.len()])?;
        copy(stream, &x, out.view_mut())?;
        let got = trial.read(&out)?;
        trial.ensure(got[..nans.len()].iter().all(|value| value.is_nan()), || format!("a NaN was lost in {got:?}"));
        trial.identical(&got[nans.len()..], &Vec::from_iter(values[nans.len()..].iter().map(|&x| round_to(dtype, x))));
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut out) = (zeros(DType::F32, &[2, 5])?, zeros(DType::F16, &[2, 5])?);
    trial.refused(SwiGlu::new().run(stream, &x, &zeros(DType::U32, &[2, 5])?, &mut out), "up is u32");
    trial.refused(Gelu::Erf.run(stream, &x, &mut zeros(DType::F32, &[5, 2])?), "out is [5, 2]");
    trial.refused(FatRelu::new(f32::NAN).run(stream, &x, &mut out), "the threshold is NaN");
    trial.refused(Gate::ClampedSwiGlu { alpha: 1.0, limit: -1.0 }.run(stream, &x, &x, &mut out), "limit is -1");
    trial.refused(Gate::ClampedSwiGlu { alpha: f32::NAN, limit: 7.0 }.run(stream, &x, &x, &mut out), "alpha is NaN");
    trial.refused(Gate::Sigmoid.run(stream, &zeros(DType::F32, &[2, 2])?, &x, &mut out), "gate is [2, 2]");
    trial.refused(Gate::Sigmoid.run(stream, &x, &zeros(DType::F32, &[2, 1])?, &mut out), "up is [2, 1]");
    let two = zeros(DType::F32, &[1, 2, 4, 8])?;
    let mut three = zeros(DType::F32, &[1, 3, 4, 8])?;
    trial.refused(repeat_heads(stream, &two, &mut three), "a multiple of its heads");
    trial.refused(repeat_heads(stream, &x, &mut out), "out is [2, 5]");
    trial.refuses_the_host(&[2, 5], |x| copy(stream, x, &mut out))
}

/// More blocks than a grid's second dimension could count.
fn many_blocks(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (rows, len) = (65_536 + 17, 2048);
    let last = trial.random.gaussian(len, DType::Bf16);
    let mut x = Tensor::zeros(stream, DType::Bf16, [rows, len])?;
    let mut out = Tensor::zeros(stream, DType::Bf16, [rows, len])?;
    x.view_mut().select(0, rows - 1)?.copy_from_f32(stream, &last)?;
    copy(stream, &x, &mut out)?;
    trial.identical(&out.view().select(0, rows - 1)?.to_f32_vec(stream)?, &last);
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(100, DType::Bf16);
    let (x, mut out) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 100])?);
    SwiGlu::new().run(stream, x.view()?, x.view()?, out.view_mut()?)?;
    trial.close(&out.last(stream)?, &reference(Function::SwiGlu, &last, &last), bound(&[DType::Bf16]));
    Ok(())
}

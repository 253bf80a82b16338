use super::Known;
use super::prologue::Arrays;
use crate::ops::norm::cases::reference as norm;
use crate::testing::{Case, Fenced, Needs, Placement, Trial, bound, far, round_to};
use crate::{Activations, DType, Format, Linear, MergedLinear, Producer, Result, RmsNorm, Tensor, ViewMut};

use Activations::{Fp8, Fp8Token, Int8, Int8Group, Int8Token, Mxfp4, Native};

const EPSILON: f32 = 1e-2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Norm,
    AddNorm,
    AddGemmaNorm,
    SiluMul,
    SigmoidGate,
    GatedHeadNorm,
}

pub(crate) fn cases() -> Vec<Case> {
    let steps = [
        ("norm", Step::Norm, [Int8Group, Mxfp4]),
        ("add-norm", Step::AddNorm, [Native, Fp8Token]),
        ("add-gemma-norm", Step::AddGemmaNorm, [Fp8, Int8Token]),
        ("silu-mul", Step::SiluMul, [Fp8, Int8Token]),
        ("sigmoid-gate", Step::SigmoidGate, [Int8, Fp8]),
        ("gated-head-norm", Step::GatedHeadNorm, [Fp8Token, Int8Group]),
    ];
    let mut cases = vec![
        Case::new("producer/refusals", refusals),
        far("producer", far_offsets),
        Case::new("producer/edge/empty", empty),
        Case::new("producer/one-token", |trial| one_token(trial, Step::AddNorm, DType::F16, Format::Q4K, [48, 512])),
        Case::new("producer/one-token/large", one_token_of_models).needs(Needs::Hardware),
    ];
    for (name, step, [few, many]) in steps {
        cases.push(Case::new(format!("producer/{name}"), move |trial| alone(trial, step)));
        cases.push(Case::new(format!("producer/{name}/fused"), move |trial| {
            fused(trial, step, few, [2, 1152])?;
            fused(trial, step, many, [66, 256])
        }));
        let large = move |trial: &mut Trial| {
            [1, 300].into_iter().try_for_each(|m| fused(trial, step, few, [m, 5248]))?;
            fused(trial, step, many, [300, 1152])
        };
        cases.push(Case::new(format!("producer/{name}/large"), large).needs(Needs::Hardware));
    }
    cases
}

/// A step's inputs, each with its values.
struct Inputs {
    step: Step,
    x: (Vec<f32>, Fenced),
    z: (Vec<f32>, Fenced),
    weight: (Vec<f32>, Fenced),
}

impl Inputs {
    fn new(trial: &mut Trial, step: Step, shape: [usize; 2], [x, z, w]: [(DType, Placement); 3]) -> Result<Self> {
        let normed = if step == Step::GatedHeadNorm { 128 } else { shape[1] };
        let (x, z) = (trial.gaussian(x.0, &shape, x.1)?, trial.gaussian(z.0, &shape, z.1)?);
        Ok(Self { step, x, z, weight: trial.gaussian(w.0, &[normed], w.1)? })
    }

    fn adds(&self) -> bool {
        matches!(self.step, Step::AddNorm | Step::AddGemmaNorm)
    }

    fn producer<'a>(&'a self, sum: ViewMut<'a>) -> Producer<'a> {
        let x = self.x.1.view();
        let z = self.z.1.view();
        let norm = RmsNorm::new(EPSILON).weight(self.weight.1.view());
        match self.step {
            Step::Norm => Producer::rms_norm(norm, x),
            Step::AddNorm => Producer::add_rms_norm(norm, x, z, sum),
            Step::AddGemmaNorm => Producer::add_rms_norm(norm, x, z, sum).one_plus_weight(),
            Step::SiluMul => Producer::silu_mul(z, x),
            Step::SigmoidGate => Producer::sigmoid_gate(x, z),
            Step::GatedHeadNorm => Producer::gated_head_norm(norm, x, z),
        }
    }

    fn sum(&self) -> Vec<f32> {
        self.x.0.iter().zip(&self.z.0).map(|(&x, &z)| if self.adds() { x + z } else { x }).collect()
    }

    /// With each rounding that the contract names.
    fn reference(&self, out: DType) -> Vec<f64> {
        let addend = if self.step == Step::AddGemmaNorm { 1.0 } else { 0.0 };
        let weight = Vec::from_iter(self.weight.0.iter().map(|w| w + addend));
        let normed = norm(&self.sum(), weight.len(), false, EPSILON, [&weight, &[]]);
        let round = |value: f64| f64::from(round_to(out, value as f32));
        let value = |((normed, &x), &z): ((f64, &f32), &f32)| {
            let (x, z, sigmoid) = (f64::from(x), f64::from(z), 1.0 / (1.0 + (-f64::from(z)).exp()));
            round(match self.step {
                Step::SiluMul => x * round(z * sigmoid),
                Step::SigmoidGate => x * round(sigmoid),
                Step::GatedHeadNorm => normed * z * sigmoid,
                _ => normed,
            })
        };
        normed.into_iter().zip(&self.x.0).zip(&self.z.0).map(value).collect()
    }
}

/// The bound is a tenth of the type's, since only values beside a tie may differ. So a rounding out of place shows.
fn alone(trial: &mut Trial, step: Step) -> Result<()> {
    let lengths = if step == Step::GatedHeadNorm { [1152, 128, 384] } else { [2176, 77, 1030] };
    for (round, k) in lengths.into_iter().enumerate() {
        let mut any = || (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL));
        let [x, z, w, sum, out] = [(); 5].map(|()| if round == 0 { (DType::Bf16, Placement::Plain) } else { any() });
        let shape = [12_000 / k, k];
        trial.context(format!("{shape:?}, {:?}", [x, z, w, sum, out]));
        let stream = trial.stream;
        let inputs = Inputs::new(trial, step, shape, [x, z, w])?;
        let mut sums = trial.output(sum.0, &shape, sum.1)?;
        let got = trial.twice((out.0, &shape, out.1), |out| inputs.producer(sums.view_mut()).run(stream, out))?;
        trial.close(&got, &inputs.reference(out.0), (bound(&[out.0]) / 10.0).max(1e-5));
        if inputs.adds() {
            let got = trial.read(&sums)?;
            trial.identical(&got, &Vec::from_iter(inputs.sum().into_iter().map(|value| round_to(sum.0, value))));
        }
    }
    Ok(())
}

/// Two parts with a rotation each give the bits of the separate steps. MXFP4 has none.
fn fused(trial: &mut Trial, step: Step, kind: Activations, shape @ [m, k]: [usize; 2]) -> Result<()> {
    trial.context(format!("{shape:?}, {kind}"));
    let operands = [Placement::Plain, Placement::Padded, Placement::Plain].map(|at| (DType::Bf16, at));
    let inputs = Inputs::new(trial, step, shape, operands)?;
    let known = Known::gaussian(trial, if kind == Mxfp4 { Format::Mxfp4 } else { Format::Int4 }, 16, k, 0.04)?;
    let rotations = [Arrays::on(trial, 2, k)?, Arrays::on(trial, 1, k)?];
    let linear = Linear::new(&known.weight);
    let parts =
        rotations.each_ref().map(|(_, rotation)| if kind == Mxfp4 { linear } else { linear.rotation(rotation) });
    let parts = parts.map(|part| part.activations(kind));
    let results = both_ways(trial, &inputs, MergedLinear::new(&parts), [DType::Bf16; 2], [m, 32, k])?;
    trial.close(&results[..m * k], &inputs.reference(DType::Bf16), bound(&[DType::Bf16]));
    Ok(())
}

/// Runs a step and a matmul apart, and then together. Gives the step's result, the matmul's and any sum, end to end.
fn both_ways(
    trial: &mut Trial,
    inputs: &Inputs,
    matmul: MergedLinear,
    [sum_type, dtype]: [DType; 2],
    [m, n, k]: [usize; 3],
) -> Result<Vec<f32>> {
    let stream = trial.stream;
    let mut results = Vec::new();
    for is_fused in [false, true] {
        let output = |dtype, len| trial.output(dtype, &[m, len], Placement::Plain);
        let mut sum = output(sum_type, k)?;
        let mut hidden = output(dtype, k)?;
        let mut y = output(dtype, n)?;
        if is_fused {
            matmul.run_after(stream, inputs.producer(sum.view_mut()), hidden.view_mut(), y.view_mut())?;
        } else {
            inputs.producer(sum.view_mut()).run(stream, hidden.view_mut())?;
            matmul.run(stream, hidden.view(), y.view_mut())?;
        }
        let sum = if inputs.adds() { trial.read(&sum)? } else { Vec::new() };
        results.push([trial.read(&hidden)?, trial.read(&y)?, sum].concat());
    }
    trial.identical(&results[1], &results[0]);
    Ok(results.swap_remove(1))
}

/// The norm that a GEMV may fold in gives the bits of the separate steps.
fn one_token(trial: &mut Trial, step: Step, dtype: DType, format: Format, [n, k]: [usize; 2]) -> Result<()> {
    trial.context(format!("{step:?} in {dtype}, {format} of {n} by {k}"));
    let inputs = Inputs::new(trial, step, [1, k], [(DType::F32, Placement::Plain); 3])?;
    let known = Known::gaussian(trial, format, n, k, 0.04)?;
    let parts = [Linear::new(&known.weight)];
    let results = both_ways(trial, &inputs, MergedLinear::new(&parts), [DType::F32, dtype], [1, n, k])?;
    trial.close(&results[..k], &inputs.reference(dtype), bound(&[dtype]));
    Ok(())
}

fn one_token_of_models(trial: &mut Trial) -> Result<()> {
    one_token(trial, Step::AddNorm, DType::F16, Format::F32, [128, 2048])?;
    one_token(trial, Step::Norm, DType::Bf16, Format::Q8_0, [32, 2880])?;
    one_token(trial, Step::AddGemmaNorm, DType::Bf16, Format::Iq2Xxs, [272, 5376])?;
    one_token(trial, Step::AddNorm, DType::F16, Format::F32, [129, 8184])?;
    one_token(trial, Step::AddNorm, DType::F16, Format::Q4K, [128, 8448])
}

/// A matmul with no outputs, or with nothing to rotate or round, still has its input produced.
fn empty(trial: &mut Trial) -> Result<()> {
    for (m, n, k, kind) in [(0, 4, 128, Fp8), (2, 0, 128, Fp8), (2, 4, 0, Fp8), (2, 4, 128, Native)] {
        trial.context(format!("{m} by {n} by {k}"));
        let inputs = Inputs::new(trial, Step::SiluMul, [m, k], [(DType::F32, Placement::Plain); 3])?;
        let stream = trial.stream;
        let known = Known::gaussian(trial, Format::Int4, n, k, 0.04)?;
        let output = |len| trial.output(DType::F32, &[m, len], Placement::Plain);
        let (mut unused, mut hidden, mut y) = (output(0)?, output(k)?, output(n)?);
        let matmul = Linear::new(&known.weight).activations(kind);
        matmul.run_after(stream, inputs.producer(unused.view_mut()), hidden.view_mut(), y.view_mut())?;
        let (hidden, y) = (trial.read(&hidden)?, trial.read(&y)?);
        trial.close(&hidden, &inputs.reference(DType::F32), 1e-5);
        trial.close(&y, &known.reference(trial, &hidden, m), 5e-3);
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let norm = RmsNorm::new(EPSILON);
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let (x, mut out, mut other) = (zeros(&[2, 64])?, zeros(&[2, 64])?, zeros(&[2, 4])?);
    trial.refused(Producer::silu_mul(&other, &x).run(stream, &mut out), "gate is [2, 4], but up is [2, 64]");
    trial.refused(Producer::add_rms_norm(norm, &x, &x, &mut other).run(stream, &mut out), "sum is [2, 4]");
    trial.refused(Producer::gated_head_norm(norm, &x, &x).run(stream, &mut out), "whole heads of 128");
    trial.refused(Producer::rms_norm(norm.weight(&other), &x).run(stream, &mut out), "weight is [2, 4]");
    trial.refused(Producer::sigmoid_gate(&x, &x).one_plus_weight().run(stream, &mut out), "no norm's weight");
    let known = Known::gaussian(trial, Format::Int4, 4, 128, 1.0)?;
    let matmul = Linear::new(&known.weight);
    trial.refused(matmul.run_after(stream, Producer::silu_mul(&x, &x), &mut out, &mut other), "128 columns");
    trial.refuses_the_host(&[2, 64], |gate| Producer::sigmoid_gate(&x, gate).run(stream, &mut out))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([128, 128], &|x, out| Producer::silu_mul(x, x).run(stream, out))
}

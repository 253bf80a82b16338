use crate::testing::{Case, Far, Needs, Placement, Trial, bound, far, round_to, sweep};
use crate::{DType, LayerNorm, Result, RmsNorm, Tensor};

const EPSILON: f32 = 1e-2;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("norm/views", views),
        Case::new("norm/gated/views", gated_views),
        sweep("norm/gated", 3, anything_gated),
        sweep("norm", 5, anything),
        Case::new("norm/refusals", refusals),
        Case::new("norm/edge/nan-stays-in-its-row", nan_stays_in_its_row),
        Case::new("norm/edge/huge-values", huge_values),
        Case::new("norm/edge/long-row", long_row).needs(Needs::Patience),
        Case::new("norm/edge/many-rows", many_rows).needs(Needs::Hardware),
        far("norm", far_offsets),
    ];
    for dtype in DType::FLOATS {
        cases.push(Case::new(format!("norm/rms/{dtype}"), move |trial| sizes(trial, false, dtype)));
        cases.push(Case::new(format!("norm/layer/{dtype}"), move |trial| sizes(trial, true, dtype)));
        cases.push(Case::new(format!("norm/gated/{dtype}"), move |trial| gated_sizes(trial, dtype)));
    }
    cases
}

/// The norm of rows of `d`. An empty weight or bias is left out.
pub(crate) fn reference(x: &[f32], d: usize, centred: bool, epsilon: f32, [weight, bias]: [&[f32]; 2]) -> Vec<f64> {
    let mut y = Vec::from_iter(x.iter().map(|&x| f64::from(x)));
    for row in y.chunks_mut(d.max(1)) {
        let mean = if centred { row.iter().sum::<f64>() / d as f64 } else { 0.0 };
        let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / d as f64 + f64::from(epsilon)).sqrt();
        for (i, x) in row.iter_mut().enumerate() {
            let or = |vector: &[f32], absent| vector.get(i).map_or(absent, |&value| f64::from(value));
            *x = (*x - mean) / deviation * or(weight, 1.0) + or(bias, 0.0);
        }
    }
    y
}

/// Runs all three forms of a norm. The operands are x, the residual, y, and the weight and bias if there are any.
fn check(trial: &mut Trial, centred: bool, shape: &[usize], operands: &[(DType, Placement)]) -> Result<()> {
    trial.context(format!("{shape:?}, {operands:?}"));
    let stream = trial.stream;
    let d = shape[shape.len() - 1];
    let [x, residual, y] = [0, 1, 2].map(|i| operands[i]);
    let vectors =
        operands[3..].iter().take(1 + usize::from(centred)).map(|&(dtype, at)| trial.gaussian(dtype, &[d], at));
    let vectors = vectors.collect::<Result<Vec<_>>>()?;
    let [weight, bias] = [0, 1].map(|i| vectors.get(i).map(|(_, vector)| vector.view()));
    let rms = weight.into_iter().fold(RmsNorm::new(EPSILON), RmsNorm::weight);
    let layer = weight.into_iter().fold(LayerNorm::new(EPSILON), LayerNorm::weight);
    let layer = bias.into_iter().fold(layer, LayerNorm::bias);
    let want = |x: &[f32]| reference(x, d, centred, EPSILON, [0, 1].map(|i| vectors.get(i).map_or(&[][..], |v| &v.0)));
    macro_rules! call {
        ($form:ident($($operand:expr),+)) => {
            if centred { layer.$form(stream, $($operand),+) } else { rms.$form(stream, $($operand),+) }
        };
    }

    let (values, input) = trial.gaussian(x.0, shape, x.1)?;
    let got = trial.twice((y.0, shape, y.1), |y| call!(run(input.view(), y)))?;
    trial.close(&got, &want(&values), bound(&[y.0]));

    let mut both = trial.in_place(x.0, shape, x.1, &values)?;
    call!(run_in_place(both.view_mut()))?;
    let got = trial.read(&both)?;
    trial.close(&got, &want(&values), bound(&[x.0]));

    let before = trial.random.gaussian(values.len(), residual.0);
    let mut sum = trial.in_place(residual.0, shape, residual.1, &before)?;
    let mut out = trial.output(y.0, shape, y.1)?;
    call!(run_with_residual(input.view(), sum.view_mut(), out.view_mut()))?;
    let after = Vec::from_iter(before.iter().zip(&values).map(|(a, b)| round_to(residual.0, a + b)));
    let (sum, got) = (trial.read(&sum)?, trial.read(&out)?);
    trial.identical(&sum, &after);
    trial.close(&got, &want(&after), bound(&[y.0]));
    Ok(())
}

/// Rows on each side of the lengths at which a GPU changes its team, and at which they no longer fit in registers.
fn sizes(trial: &mut Trial, centred: bool, dtype: DType) -> Result<()> {
    for shape in [[0, 8], [3, 0], [5, 1], [19, 64], [18, 255], [3, 257], [2, 576], [2, 4096], [2, 8200], [2, 8203]] {
        check(trial, centred, &shape, &[(dtype, Placement::Padded); 5])?;
    }
    Ok(())
}

fn views(trial: &mut Trial) -> Result<()> {
    for round in 0..24 {
        let shape = trial.random.pick(&[&[77][..], &[3, 5, 40], &[2, 2, 300], &[2, 4200]]);
        let operands = [(); 5].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
        check(trial, round % 2 == 0, shape, &operands[..3 + round % 3])?;
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let shape = trial.any_shape(2, 1);
    let random = &mut trial.random;
    let common = random.pick(&DType::FLOATS);
    let centred = random.below(2) == 0;
    let count = 3 + random.below(3);
    let operands = [(); 5].map(|()| (random.pick(&[common, common, DType::F32]), random.placement()));
    check(trial, centred, &shape, &operands[..count])
}

/// RMSNorm times the sigmoid of a gate, or its SiLU.
pub(super) fn gated_reference([x, gate, weight]: [&[f32]; 3], epsilon: f32, sigmoid: bool) -> Vec<f64> {
    let normed = reference(x, weight.len(), false, epsilon, [weight, &[]]);
    let activation = |gate: f64| (if sigmoid { 1.0 } else { gate }) / (1.0 + (-gate).exp());
    normed.iter().zip(gate).map(|(normed, &gate)| normed * activation(gate.into())).collect()
}

/// The operands are x, the gate, the weight and y.
fn check_gated(trial: &mut Trial, shape: &[usize], operands: [(DType, Placement); 4]) -> Result<()> {
    trial.context(format!("{shape:?}, {operands:?}"));
    let stream = trial.stream;
    let shapes = [shape, shape, &shape[shape.len() - 1..]];
    let [x, gate, weight] = [0, 1, 2].map(|i| trial.gaussian(operands[i].0, shapes[i], operands[i].1));
    let (x, gate, weight) = (x?, gate?, weight?);
    let (dtype, placement) = operands[3];
    let silu = RmsNorm::new(EPSILON).weight(weight.1.view());
    for (norm, sigmoid) in [(silu, false), (silu.sigmoid_gate(), true)] {
        let got = trial.twice((dtype, shape, placement), |y| norm.run_gated(stream, x.1.view(), gate.1.view(), y))?;
        trial.close(&got, &gated_reference([&x.0, &gate.0, &weight.0], EPSILON, sigmoid), bound(&[dtype]));
    }
    Ok(())
}

fn gated_sizes(trial: &mut Trial, dtype: DType) -> Result<()> {
    let mut operands = [(dtype, Placement::Padded); 4];
    operands[2].0 = DType::F32;
    for shape in [[0, 2, 8], [3, 11, 24], [7, 5, 128], [2, 3, 136], [1, 2, 4200]] {
        check_gated(trial, &shape, operands)?;
    }
    Ok(())
}

fn gated_views(trial: &mut Trial) -> Result<()> {
    for shape in [[3, 5, 20], [2, 3, 125], [2, 2, 301], [4, 1, 7]] {
        let operands = [(); 4].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
        check_gated(trial, &shape, operands)?;
    }
    Ok(())
}

fn anything_gated(trial: &mut Trial) -> Result<()> {
    let shape = trial.any_shape(3, 2);
    let dtype = trial.random.pick(&DType::FLOATS);
    let operands = [(); 4].map(|()| (dtype, trial.random.placement()));
    check_gated(trial, &shape, operands)
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let norm = LayerNorm::new(EPSILON);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[2, 5])?;
    let mut y = zeros(DType::F16, &[2, 5])?;
    let mut other = zeros(DType::F32, &[4])?;
    trial.refused(norm.run(stream, &x, &mut other), "y is [4], but x is [2, 5]");
    trial.refused(norm.run_with_residual(stream, &x, &mut other, &mut y), "residual is [4]");
    trial.refused(norm.weight(&other).run(stream, &x, &mut y), "weight is [4], but rows are 5 long");
    trial.refused(norm.bias(&zeros(DType::U32, &[5])?).run(stream, &x, &mut y), "bias is u32");
    trial.refused(norm.run_in_place(stream, &mut zeros(DType::F32, &[])?), "a scalar has no rows");
    trial.refused(RmsNorm::new(0.0).run_gated(stream, &x, &other, &mut y), "gate is [4], but x is [2, 5]");
    trial.refused(RmsNorm::new(-1.0).run(stream, &x, &mut y), "epsilon is -1");
    trial.refuses_the_host(&[5], |weight| norm.weight(weight).run(stream, &x, &mut y))
}

/// Both norms of these rows, in f32, each with the reference's.
fn both_norms(trial: &mut Trial, dtype: DType, d: usize, values: &[f32]) -> Result<[(Vec<f32>, Vec<f64>); 2]> {
    let stream = trial.stream;
    let shape = [values.len() / d, d];
    trial.context(format!("{dtype} {shape:?}"));
    let x = trial.input(dtype, &shape, Placement::Plain, values)?;
    let y = (DType::F32, &shape[..], Placement::Plain);
    let rms = trial.twice(y, |y| RmsNorm::new(EPSILON).run(stream, x.view(), y))?;
    let layer = trial.twice(y, |y| LayerNorm::new(EPSILON).run(stream, x.view(), y))?;
    Ok([(rms, false), (layer, true)].map(|(got, centred)| (got, reference(values, d, centred, EPSILON, [&[]; 2]))))
}

fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    for d in [20, 700] {
        let mut x = trial.random.gaussian(5 * d, DType::Bf16);
        (x[d], x[4 * d - 1]) = (f32::NAN, f32::INFINITY);
        for (got, want) in both_norms(trial, DType::Bf16, d, &x)? {
            trial.confined(&got, &want, d, |row| row % 2 == 1, bound(&[DType::F32]));
        }
    }
    Ok(())
}

/// Squares past f16's range, and a mean that would swamp a variance taken from the sum of squares.
fn huge_values(trial: &mut Trial) -> Result<()> {
    for (dtype, mean, deviation) in [(DType::F16, 0.0, 1e4), (DType::F32, 30.0, 1.0)] {
        let x = trial.random.gaussian(8 * 768, DType::F32).into_iter().map(|x| round_to(dtype, mean + deviation * x));
        for (got, want) in both_norms(trial, dtype, 768, &Vec::from_iter(x))? {
            trial.close(&got, &want, bound(&[DType::F32]));
        }
    }
    Ok(())
}

/// So many values that a running sum in f32 would drop their last bits.
fn long_row(trial: &mut Trial) -> Result<()> {
    let x = trial.random.gaussian(1 << 22, DType::Bf16);
    for (got, want) in both_norms(trial, DType::Bf16, x.len(), &x)? {
        trial.close(&got, &want, bound(&[DType::F32]));
    }
    Ok(())
}

fn many_rows(trial: &mut Trial) -> Result<()> {
    check(trial, false, &[65_536 + 17, 264], &[(DType::Bf16, Placement::Plain); 4])
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    for d in [64, 300] {
        let stream = trial.stream;
        let last = trial.random.gaussian(d, DType::Bf16);
        let mut x = Far::new(stream, &last)?;
        RmsNorm::new(EPSILON).run_in_place(stream, x.view_mut()?)?;
        trial.close(&x.last(stream)?, &reference(&last, d, false, EPSILON, [&[]; 2]), bound(&[DType::Bf16]));
    }
    Ok(())
}

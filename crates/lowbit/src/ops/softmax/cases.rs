use crate::testing::{Case, Far, Needs, Placement, Trial, bound, far, sweep};
use crate::{DType, Result, Softmax, Tensor, causal_mask};

pub(crate) fn cases() -> Vec<Case> {
    let typed = DType::FLOATS.map(|dtype| Case::new(format!("softmax/{dtype}"), move |trial| sizes(trial, dtype)));
    let others = [
        Case::new("softmax/causal", causal),
        sweep("softmax", 5, anything),
        Case::new("softmax/refusals", refusals),
        Case::new("softmax/edge/extremes", extremes),
        Case::new("softmax/edge/long-row", long_row).needs(Needs::Patience),
        Case::new("softmax/edge/many-rows", many_rows).needs(Needs::Hardware),
        far("softmax", far_offsets),
    ];
    typed.into_iter().chain(others).collect()
}

pub(crate) fn reference(x: &[f32], len: usize, scale: f32) -> Vec<f64> {
    let soften = |row: &[f32]| {
        let peak = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
        let weights = Vec::from_iter(row.iter().map(|&x| ((f64::from(x) - peak) * f64::from(scale)).exp()));
        let total = weights.iter().sum::<f64>();
        weights.into_iter().map(move |weight| if total == 0.0 { 0.0 } else { weight / total })
    };
    x.chunks(len.max(1)).flat_map(soften).collect()
}

/// Both forms, of `values`, against the softmax of `meant`. The operands are x and y.
fn check(
    trial: &mut Trial,
    op: Softmax,
    shape: &[usize],
    [x, y]: [(DType, Placement); 2],
    [values, meant]: [&[f32]; 2],
) -> Result<()> {
    trial.context(format!("{op:?}, {shape:?}, {x:?} to {y:?}"));
    let stream = trial.stream;
    let input = trial.input(x.0, shape, x.1, values)?;
    let want = reference(meant, shape[shape.len() - 1], op.scale);
    let got = trial.twice((y.0, shape, y.1), |mut y| op.run(stream, input.view(), &mut y))?;
    trial.close(&got, &want, bound(&[y.0]));

    let mut both = trial.in_place(x.0, shape, x.1, values)?;
    op.run_in_place(stream, both.view_mut())?;
    let got = trial.read(&both)?;
    trial.close(&got, &want, bound(&[x.0]));
    Ok(())
}

/// Rows on each side of the lengths at which a GPU changes its team, and at which they no longer fit in registers.
fn sizes(trial: &mut Trial, dtype: DType) -> Result<()> {
    for shape in [[0, 8], [3, 0], [5, 1], [18, 255], [3, 257], [2, 576], [2, 4096], [2, 8200], [2, 8203]] {
        let values = trial.random.gaussian(shape[0] * shape[1], dtype);
        check(trial, Softmax::new().scale(1.5), &shape, [(dtype, Placement::Padded); 2], [&values; 2])?;
        let y = (trial.random.pick(&DType::FLOATS), trial.random.pick(&[Placement::Odd, Placement::Transposed]));
        check(trial, Softmax::new().scale(2.0), &shape, [(dtype, Placement::Transposed), y], [&values; 2])?;
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let shape = trial.any_shape(2, 1);
    let random = &mut trial.random;
    // The shares of a long row are below the normal numbers of f16.
    let types = if shape[1] > 1000 { &[DType::F32, DType::Bf16][..] } else { &DType::FLOATS };
    let operands = [(); 2].map(|()| (random.pick(types), random.placement()));
    let values = random.gaussian(shape[0] * shape[1], operands[0].0);
    check(trial, Softmax::new().scale(1.5), &shape, operands, [&values; 2])
}

/// The hidden scores are NaN, and with more queries than keys some rows have no other.
fn causal(trial: &mut Trial) -> Result<()> {
    let shapes = [[3, 9, 9], [2, 20, 304], [2, 7, 3], [1, 12, 4104], [4, 1, 30], [2, 0, 5], [1, 300, 280]];
    for (shape @ [_, queries, keys], placement) in shapes.into_iter().zip(Placement::ALL.into_iter().cycle()) {
        let scores = trial.random.gaussian(shape.iter().product(), DType::Bf16);
        let [values, meant] = [f32::NAN, f32::NEG_INFINITY].map(|hidden| {
            let seen = |at: usize| at % keys + queries <= at / keys % queries + keys;
            Vec::from_iter(scores.iter().enumerate().map(|(at, &score)| if seen(at) { score } else { hidden }))
        });
        check(trial, Softmax::new().causal(), &shape, [(DType::Bf16, placement); 2], [&values, &meant])?;

        let mut x = trial.in_place(DType::Bf16, &shape, placement, &values)?;
        causal_mask(trial.stream, x.view_mut())?;
        let got = trial.read(&x)?;
        trial.identical(&got, &meant);
    }
    Ok(())
}

/// Exponentials that overflow or vanish, a row with no score, and rows with a NaN or an infinity.
fn extremes(trial: &mut Trial) -> Result<()> {
    for len in [20, 704] {
        let stream = trial.stream;
        let shape = [7, len];
        let mut x = trial.random.gaussian(7 * len, DType::F32);
        for (row, shift) in x.chunks_mut(len).zip([1e4, 0.0, -1e4, 0.0, f32::NEG_INFINITY, f32::MIN]) {
            row.iter_mut().for_each(|x| *x += shift);
        }
        (x[len], x[4 * len - 1], x[6 * len]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        let input = Tensor::from_slice(stream, &x, shape)?;
        let y = (DType::F32, &shape[..], Placement::Plain);
        let got = trial.twice(y, |mut y| Softmax::new().run(stream, &input, &mut y))?;
        trial.confined(&got, &reference(&x, len, 1.0), len, |row| row == 1 || row == 3, bound(&[DType::F32]));
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let op = Softmax::new();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut y) = (zeros(DType::F32, &[5])?, zeros(DType::F16, &[5])?);
    trial.refused(op.run(stream, &x, &mut zeros(DType::F32, &[4])?), "y is [4], but x is [5]");
    trial.refused(op.scale(0.0).run(stream, &x, &mut y), "the scale is 0");
    trial.refused(op.scale(f32::NAN).run(stream, &x, &mut y), "the scale is NaN");
    trial.refused(op.causal().run(stream, &x, &mut y), "queries, keys");
    trial.refused(op.run_in_place(stream, &mut zeros(DType::F32, &[])?), "a scalar has no rows");
    trial.refused(causal_mask(stream, &mut zeros(DType::U32, &[2, 2])?), "x is u32");
    trial.refuses_the_host(&[5], |x| op.run(stream, x, &mut y))
}

fn long_row(trial: &mut Trial) -> Result<()> {
    let values = trial.random.gaussian(1 << 22, DType::F32);
    check(trial, Softmax::new().scale(1.5), &[1, values.len()], [(DType::F32, Placement::Plain); 2], [&values; 2])
}

fn many_rows(trial: &mut Trial) -> Result<()> {
    let values = trial.random.gaussian((65_536 + 17) * 264, DType::Bf16);
    check(trial, Softmax::new(), &[65_536 + 17, 264], [(DType::Bf16, Placement::Plain); 2], [&values; 2])
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(304, DType::Bf16);
    let mut x = Far::new(stream, &last)?;
    Softmax::new().run_in_place(stream, x.view_mut()?)?;
    trial.close(&x.last(stream)?, &reference(&last, 304, 1.0), bound(&[DType::Bf16]));
    Ok(())
}

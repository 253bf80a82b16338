mod absmax;
mod argmax;

use crate::testing::{Array, Case, Lie, NUMBERS, Needs, Trial, far, indices, sweep};
use crate::{DType, Reduce, Result, Tensor, fill};

const REDUCTIONS: [(&str, Reduce); 7] = [
    ("sum", Reduce::Sum),
    ("mean", Reduce::Mean),
    ("min", Reduce::Min),
    ("max", Reduce::Max),
    ("absmax", Reduce::AbsMax),
    ("argmin", Reduce::ArgMin),
    ("argmax", Reduce::ArgMax),
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("reduce/long", long),
        sweep("reduce", 10, anything),
        Case::new("reduce/refusals", refusals),
        far("reduce", far_offsets),
        Case::new("reduce/edge/empty-piece", empty_piece),
        Case::new("reduce/edge/exact-integers", exact_integers),
        Case::new("reduce/edge/past-f32-integers", many_ones).needs(Needs::Hardware),
    ];
    cases.extend(
        REDUCTIONS.map(|(name, reduce)| Case::new(format!("reduce/{name}"), move |trial| views(trial, reduce))),
    );
    cases.into_iter().chain(argmax::cases()).chain(absmax::cases()).collect()
}

pub(crate) fn reference(reduce: Reduce, values: &[f64]) -> f64 {
    let first = |better: fn(f64, f64) -> bool| {
        let best = || (0..values.len()).fold(0, |best, at| if better(values[at], values[best]) { at } else { best });
        values.iter().position(|value| value.is_nan()).unwrap_or_else(best)
    };
    match reduce {
        Reduce::Sum => values.iter().sum(),
        Reduce::Mean => values.iter().sum::<f64>() / values.len() as f64,
        Reduce::Min => values[first(|a, b| a < b)],
        Reduce::Max => values[first(|a, b| a > b)],
        Reduce::AbsMax => values[first(|a, b| a.abs() > b.abs())].abs(),
        Reduce::ArgMin => first(|a, b| a < b) as f64,
        Reduce::ArgMax => first(|a, b| a > b) as f64,
    }
}

fn check(trial: &mut Trial, reduce: Reduce, x: &Array, dims: &[usize]) -> Result<()> {
    let (shape, dtype) = (x.view().shape().to_vec(), x.view().dtype());
    trial.context(format!("{reduce:?} of {:?} with strides {:?} over {dims:?}", x.view(), x.view().strides()));
    let others = Vec::from_iter((0..shape.len()).filter(|dim| !dims.contains(dim)));
    let mut groups = vec![Vec::new(); others.iter().map(|&dim| shape[dim]).product()];
    for (index, &value) in indices(&shape).zip(&x.values) {
        groups[others.iter().fold(0, |flat, &dim| flat * shape[dim] + index[dim])].push(value);
    }
    let out_shape = match trial.random.below(2) {
        0 => Vec::from_iter(others.iter().map(|&dim| shape[dim])),
        _ => Vec::from_iter((0..shape.len()).map(|dim| if dims.contains(&dim) { 1 } else { shape[dim] })),
    };
    let to = match reduce {
        Reduce::ArgMin | Reduce::ArgMax => trial.random.pick(&[DType::U32, DType::I32, DType::I64]),
        Reduce::Mean if dtype.is_integer() => DType::F64,
        Reduce::Sum if dtype.is_integer() => DType::I64,
        _ => dtype,
    };
    let mut out = trial.blank(to, &out_shape, Lie::Scattered)?;
    let len = groups.first().map_or(1, Vec::len);
    let result = reduce.run(trial.stream, x.view(), dims, out.view_mut());
    if len == 0 && !reduce.adds() {
        trial.refused(result, "of no elements");
        return Ok(());
    }
    result?;
    let want = Vec::from_iter(groups.iter().map(|values| reference(reduce, values)));
    match reduce {
        Reduce::Sum => trial.holds_nearly(&out, &want, 4.0 * (len as f64).sqrt()),
        Reduce::Mean => trial.holds_nearly(&out, &want, 4.0 / (len as f64).sqrt()),
        _ => trial.holds(&out, &want),
    }
}

fn views(trial: &mut Trial, reduce: Reduce) -> Result<()> {
    for (dtype, round) in NUMBERS.into_iter().flat_map(|dtype| (0..8).map(move |round| (dtype, round))) {
        let shape = trial.small_shape();
        let lie = trial.random.pick(&Lie::ALL);
        let mut dims = Vec::from_iter((0..shape.len()).filter(|_| trial.random.below(2) == 0));
        dims.reverse();
        let mut x = trial.noise(dtype, &shape, lie, 4.0)?;
        if round % 2 == 1 && !dtype.is_integer() {
            let rare = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
            let mut spoil = |value: &f64| rare.get(trial.random.below(30)).copied().unwrap_or(value.round());
            let values = Vec::from_iter(x.values.iter().map(&mut spoil));
            x = trial.array(dtype, &shape, lie, &values)?;
        }
        check(trial, reduce, &x, &dims)?;
    }
    Ok(())
}

/// Long enough for vectors along and across the results, and for several pieces.
fn long(trial: &mut Trial) -> Result<()> {
    let shapes: [(&[usize], &[usize]); 6] = [
        (&[3, 70_001], &[1]),
        (&[1100, 43], &[0]),
        (&[70, 600], &[1]),
        (&[9, 5, 1003], &[0, 2]),
        (&[3, 900], &[0]),
        (&[300, 45], &[0, 1]),
    ];
    for (reduce, dtype) in [(Reduce::Mean, DType::Bf16), (Reduce::ArgMin, DType::F16), (Reduce::Min, DType::I64)] {
        for ((shape, dims), lie) in shapes.into_iter().flat_map(|case| [(case, Lie::Padded), (case, Lie::Scattered)]) {
            let x = trial.noise(dtype, shape, lie, 4.0)?;
            check(trial, reduce, &x, dims)?;
        }
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let rank = 1 + trial.random.below(4);
    let (_, reduce) = trial.random.pick(&REDUCTIONS);
    let shape = trial.any_shape(rank, 1);
    let dtype = trial.random.pick(&NUMBERS);
    let lie = trial.random.pick(&Lie::ALL);
    let dims = Vec::from_iter((0..rank).filter(|_| trial.random.below(3) > 0));
    let x = trial.noise(dtype, &shape, lie, 4.0)?;
    check(trial, reduce, &x, &dims)
}

/// Pieces are whole rounds of a block's threads, so at some lengths the last ones have nothing.
fn empty_piece(trial: &mut Trial) -> Result<()> {
    let x = trial.noise(DType::Bf16, &[60_000], Lie::Plain, 4.0)?;
    REDUCTIONS.into_iter().try_for_each(|(_, reduce)| check(trial, reduce, &x, &[0]))
}

fn exact_integers(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let big = 1i64 << 62;
    let x = Tensor::from_slice(stream, &[big, big + 1, i64::MIN, i64::MAX, 5], [5])?;
    let mut out = Tensor::zeros(stream, DType::I64, [])?;
    for (reduce, want) in
        [(Reduce::Sum, i64::MIN + 5), (Reduce::Min, i64::MIN), (Reduce::Max, i64::MAX), (Reduce::ArgMin, 2)]
    {
        reduce.run(stream, &x, [0], &mut out)?;
        let got = out.view().to_vec::<i64>(stream)?;
        trial.ensure(got == [want], || format!("{reduce:?} gave {got:?}, not {want}"));
    }
    Ok(())
}

/// One running f32 sum would stop at 2²⁴.
fn many_ones(trial: &mut Trial) -> Result<()> {
    let mut one = trial.blank(DType::F16, &[], Lie::Plain)?;
    let mut out = trial.blank(DType::F32, &[2], Lie::Plain)?;
    fill(trial.stream, 1.0, one.view_mut())?;
    Reduce::Sum.run(trial.stream, one.view().broadcast([3 << 24, 2])?, [0], out.view_mut())?;
    trial.holds_nearly(&out, &[(3 << 24).into(); 2], 0.0)
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut out) = (zeros(DType::F32, &[2, 5])?, zeros(DType::F32, &[2])?);
    trial.refused(Reduce::Sum.run(stream, &x, [2], &mut out), "[2] are not distinct dimensions");
    trial.refused(Reduce::Sum.run(stream, &x, [1, 1], &mut out), "not distinct");
    trial.refused(Reduce::Sum.run(stream, &x, [0], &mut out), "out is [2], but x is [2, 5]");
    trial.refused(Reduce::Max.run(stream, &x, [1], &mut zeros(DType::I32, &[2])?), "the result is a float");
    let (one, mut place) = (zeros(DType::F32, &[])?, zeros(DType::I32, &[])?);
    trial.refused(Reduce::ArgMax.run(stream, one.view().broadcast([1 << 33])?, [0], &mut place), "8589934592 places");
    trial.refuses_the_host(&[2, 5], |x| Reduce::Sum.run(stream, x, [1], &mut out))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([40, 1], &|x, out| Reduce::Sum.run(stream, x, [1], out))
}

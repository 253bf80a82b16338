use std::cmp::Ordering;

use crate::testing::{Case, Lie, NUMBERS, Trial, far, indices, sweep};
use crate::{DType, Result, Sort, Tensor};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::new("sort/views", views),
        Case::new("sort/long", long),
        sweep("sort", 5, anything),
        far("sort", far_offsets),
        Case::new("sort/refusals", refusals),
    ]
}

fn check(trial: &mut Trial, sort: Sort, dtype: DType, shape: &[usize], dim: usize, kept: usize) -> Result<()> {
    trial.context(format!("{sort:?} {dtype} {shape:?}, the first {kept} of dimension {dim}"));
    let rare = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, 1e-40];
    let range = shape[dim].div_ceil(2).max(1);
    let mut draw = |_| match rare.get(trial.random.below(40)) {
        Some(&value) if !dtype.is_integer() => value,
        _ => trial.random.below(range) as f64 - (range / 2) as f64,
    };
    let values = Vec::from_iter(indices(shape).map(&mut draw));
    let lie = trial.random.pick(&Lie::ALL);
    let x = trial.array(dtype, shape, lie, &values)?;
    let mut short = shape.to_vec();
    short[dim] = kept;
    let of_places = trial.random.pick(&[DType::U32, DType::I32, DType::I64]);
    let mut sorted = trial.blank(dtype, &short, lie)?;
    let mut places = trial.blank(of_places, &short, lie)?;
    sort.run_with_values(trial.stream, x.view(), dim, (sorted.view_mut(), places.view_mut()))?;

    let mut rows = std::collections::HashMap::new();
    let mut want = [Vec::new(), Vec::new()];
    for mut index in indices(&short) {
        let position = std::mem::take(&mut index[dim]);
        let row = rows.entry(index.clone()).or_insert_with(|| {
            let mut row = Vec::from_iter((0..shape[dim]).map(|place| {
                index[dim] = place;
                (x.at(&index), place)
            }));
            let order = |a: f64, b: f64| -> Ordering { a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())) };
            row.sort_by(|a, b| if sort == Sort::Ascending { order(a.0, b.0) } else { order(b.0, a.0) });
            row
        });
        want[0].push(row[position].0);
        want[1].push(row[position].1 as f64);
    }
    trial.holds(&places, &want[1])?;
    trial.holds(&sorted, &want[0])
}

fn views(trial: &mut Trial) -> Result<()> {
    for (dtype, sort) in NUMBERS.into_iter().flat_map(|dtype| [(dtype, Sort::Ascending), (dtype, Sort::Descending)]) {
        let mut shape = trial.small_shape();
        let dim = trial.random.below(shape.len() + 1);
        let len = trial.random.pick(&[0, 1, 2, 3, 7, 16, 21]);
        shape.insert(dim, len);
        let some = trial.random.below(len + 1);
        let kept = trial.random.pick(&[len, len, some]);
        check(trial, sort, dtype, &shape, dim, kept)?;
    }
    Ok(())
}

/// A whole tile, and odd numbers of them, kept whole or in part.
fn long(trial: &mut Trial) -> Result<()> {
    check(trial, Sort::Ascending, DType::F16, &[2, 1024], 1, 1024)?;
    check(trial, Sort::Ascending, DType::I64, &[2, 5003], 1, 5003)?;
    check(trial, Sort::Descending, DType::F32, &[1025, 2], 0, 1025)?;
    check(trial, Sort::Descending, DType::F32, &[2, 7000], 1, 40)?;
    check(trial, Sort::Descending, DType::F64, &[4500], 0, 1500)
}

fn anything(trial: &mut Trial) -> Result<()> {
    let rank = 1 + trial.random.below(3);
    let sort = trial.random.pick(&[Sort::Ascending, Sort::Descending]);
    let shape = trial.any_shape(rank, 4);
    let dim = trial.random.below(rank);
    let dtype = trial.random.pick(&NUMBERS);
    let some = trial.random.size(shape[dim]);
    let kept = trial.random.pick(&[shape[dim], some]);
    check(trial, sort, dtype, &shape, dim, kept)
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[2, 5])?;
    let mut places = zeros(DType::U32, &[2, 3])?;
    let sort = Sort::Ascending;
    trial.refused(sort.run(stream, &x, 2, &mut places), "no dimension 2");
    trial.refused(sort.run(stream, &x, 0, &mut places), "places is [2, 3], but x is [2, 5]");
    trial.refused(sort.run(stream, &x, 1, &mut zeros(DType::U32, &[2, 6])?), "places is [2, 6]");
    trial.refused(sort.run(stream, &x, 1, &mut zeros(DType::U8, &[2, 5])?), "places is u8");
    trial
        .refused(sort.run_with_values(stream, &x, 1, (&mut zeros(DType::F16, &[2, 3])?, &mut places)), "values is f16");
    trial.refused(sort.run_with_values(stream, &x, 1, (&mut zeros(DType::F32, &[2])?, &mut places)), "values is [2]");
    trial.refuses_the_host(&[2, 5], |x| sort.run(stream, x, 1, &mut places))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([8, 8], &|x, sorted| {
        Sort::Ascending.run_with_values(stream, x, 1, (sorted, &mut Tensor::zeros(stream, DType::U32, x.shape())?))
    })
}

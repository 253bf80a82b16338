use crate::testing::{Case, Far, INTEGERS, Lie, NUMBERS, Trial, far, indices, sweep};
use crate::{DType, Result, Stream, Tensor, View, ViewMut, gather, index_add, index_select, scatter, scatter_add};

#[derive(Clone, Copy)]
struct Op {
    name: &'static str,
    run: for<'a> fn(&Stream, View<'a>, usize, View<'a>, ViewMut<'a>) -> Result<()>,
}

const OPS: [Op; 5] = [
    Op { name: "gather", run: |stream, x, dim, ids, out| gather(stream, x, dim, ids, out) },
    Op { name: "index-select", run: |stream, x, dim, ids, out| index_select(stream, x, dim, ids, out) },
    Op { name: "scatter", run: |stream, x, dim, ids, out| scatter(stream, x, dim, ids, out) },
    Op { name: "scatter-add", run: |stream, x, dim, ids, out| scatter_add(stream, x, dim, ids, out) },
    Op { name: "index-add", run: |stream, x, dim, ids, out| index_add(stream, x, dim, ids, out) },
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        sweep("index", 10, anything),
        Case::new("index/refusals", refusals),
        Case::new("index/edge/sums-in-order", sums_in_order),
        far("index", far_offsets),
    ];
    cases.extend(OPS.map(|op| Case::new(format!("index/{}", op.name), move |trial| views(trial, op))));
    cases
}

/// `near` is the shape of the operand that has an element for each index. With `strays`, some indices are out of range.
fn check(
    trial: &mut Trial,
    op: Op,
    (dtype, lie): (DType, Lie),
    near: &[usize],
    [dim, bound]: [usize; 2],
    strays: bool,
) -> Result<()> {
    let slices = op.name.starts_with("index");
    let adds = op.name.ends_with("add");
    let reads = matches!(op.name, "gather" | "index-select");
    let mut far = Vec::from_iter(near.iter().map(|size| size + if slices { 0 } else { trial.random.below(2) }));
    far[dim] = bound;
    trial.context(format!("{dtype} {near:?} and {far:?} along {dim}"));
    let of_ids = if strays { DType::I64 } else { trial.random.pick(&INTEGERS) };
    let shape = if slices { &near[dim..=dim] } else { near };
    let bad = [-1.0, bound as f64, 4294967296.0];
    let mut draw = |_| match bad.get(trial.random.below(12)) {
        Some(&id) if strays => id,
        _ => trial.random.below(bound.max(1)) as f64,
    };
    let ids = Vec::from_iter(indices(shape).map(&mut draw));
    let ids = trial.array(of_ids, shape, lie, &ids)?;
    // Small whole numbers, whose sums are exact.
    let mut array = |shape: &[usize]| {
        let values = Vec::from_iter(indices(shape).map(|_| trial.random.below(101) as f64 - 50.0));
        trial.array(dtype, shape, lie, &values)
    };
    let (x, mut out) = if reads { (array(&far)?, array(near)?) } else { (array(near)?, array(&far)?) };
    (op.run)(trial.stream, x.view(), dim, ids.view(), out.view_mut())?;

    let mut want = out.values.clone();
    let mut strayed = false;
    for (flat, mut index) in indices(near).enumerate() {
        let id = ids.values[if slices { index[dim] } else { flat }];
        if !(0.0..bound as f64).contains(&id) {
            strayed = true;
            continue;
        }
        index[dim] = id as usize;
        let there = index.iter().zip(&far).fold(0, |flat, (i, size)| flat * size + i);
        let (from, to) = if reads { (there, flat) } else { (flat, there) };
        want[to] = x.values[from] + if adds { want[to] } else { 0.0 };
    }
    if strayed {
        trial.refused(trial.stream.synchronize(), "an index of a gather or scatter");
    }
    trial.holds(&out, &want)
}

fn views(trial: &mut Trial, op: Op) -> Result<()> {
    for (dtype, strays) in NUMBERS.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        let mut shape = trial.small_shape();
        let lie = trial.random.pick(&Lie::ALL);
        let dim = trial.random.below(shape.len() + 1);
        let bound = trial.random.pick(&[0, 1, 3, 3, 8, 20]);
        shape.insert(dim, trial.random.pick(&[0, 1, 2, 5, 5, 9]));
        check(trial, op, (dtype, lie), &shape, [dim, bound], strays)?;
    }
    check(trial, op, (DType::Bf16, Lie::Padded), &[2, 9, 77], [1, 5], true)?;
    check(trial, op, (DType::F32, Lie::Plain), &[2100, 2], [0, 200], false)
}

fn anything(trial: &mut Trial) -> Result<()> {
    let rank = 1 + trial.random.below(3);
    let op = trial.random.pick(&OPS);
    let lie = trial.random.pick(&Lie::ALL);
    let shape = trial.any_shape(rank, 8);
    let dim = trial.random.below(rank);
    // Only these hold the sums of many terms.
    let dtype =
        trial.random.pick(if op.name.ends_with("add") { &[DType::F32, DType::F64, DType::I64] } else { &NUMBERS });
    let bound = trial.random.size((2 * shape[dim]).min(256));
    let strays = trial.random.below(4) == 0;
    check(trial, op, (dtype, lie), &shape, [dim, bound], strays)
}

/// In f32, each one is lost beside the large term that comes before it, and any other order would keep some.
fn sums_in_order(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let mut terms = vec![1f32; 3000];
    (terms[0], terms[2990]) = (1e9, -1e9);
    let x = Tensor::from_slice(stream, &terms, [3000])?;
    let ids = Tensor::zeros(stream, DType::U8, [])?;
    let mut out = Tensor::zeros(stream, DType::F16, [2])?;
    index_add(stream, &x, 0, ids.view().broadcast([3000])?, &mut out)?;
    trial.identical(&out.view().to_f32_vec(stream)?, &[9.0, 0.0]);
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let mut row = trial.blank(DType::Bf16, &[1, 2], Lie::Plain)?;
    let mut far = Far::new(stream, &[1.0, 2.0])?;
    let ids = Tensor::from_slice(stream, &[Far::ROWS as u32 - 1], [1])?;
    index_select(stream, far.view()?, 0, &ids, row.view_mut())?;
    index_add(stream, row.view(), 0, &ids, far.view_mut()?)?;
    trial.identical(&far.last(stream)?, &[2.0, 4.0]);
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[2, 5])?;
    let ids = zeros(DType::U32, &[2, 5])?;
    let mut out = zeros(DType::F32, &[2, 5])?;
    trial.refused(gather(stream, &x, 2, &ids, &mut out), "no dimension 2");
    trial.refused(gather(stream, &x, 0, &x, &mut out), "ids is f32, not an integer");
    trial.refused(gather(stream, &zeros(DType::F32, &[2, 4])?, 0, &ids, &mut out), "out is [2, 5], but x is [2, 4]");
    trial.refused(scatter(stream, &x, 0, &zeros(DType::U32, &[5])?, &mut out), "ids is [5], not [2, 5]");
    trial.refused(scatter(stream, &ids, 0, &ids, &mut out), "out is f32, but x is u32");
    trial.refused(scatter_add(stream, &x, 0, &ids, &mut zeros(DType::I32, &[2, 5])?), "the result is a float");
    trial.refused(index_select(stream, &x, 1, &ids, &mut out), "ids is [2, 5], not [5]");
    trial.refused(index_add(stream, &x, 1, &ids, &mut zeros(DType::F32, &[3, 5])?), "out is [3, 5]");
    trial.refuses_the_host(&[2, 5], |x| gather(stream, x, 0, &ids, &mut out))
}

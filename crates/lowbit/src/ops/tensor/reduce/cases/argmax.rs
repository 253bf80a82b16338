use crate::testing::{Case, Far, Needs, Placement, Trial, far};
use crate::{DType, Result, Tensor, View, argmax};

pub(super) fn cases() -> Vec<Case> {
    let typed =
        DType::FLOATS.map(|dtype| Case::new(format!("reduce/argmax/{dtype}"), move |trial| sizes(trial, dtype)));
    let others = [
        Case::new("reduce/argmax/refusals", refusals),
        Case::new("reduce/argmax/edge/ties-and-nans", ties_and_nans),
        Case::new("reduce/argmax/edge/many-rows", many_rows).needs(Needs::Hardware),
        far("reduce/argmax", far_offsets),
    ];
    typed.into_iter().chain(others).collect()
}

fn reference(row: &[f32]) -> u32 {
    let first_largest = || (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best });
    row.iter().position(|value| value.is_nan()).unwrap_or_else(first_largest) as u32
}

/// The indices, which are written to every other element of a tensor.
fn indices(trial: &mut Trial, x: View) -> Result<Vec<u32>> {
    let rows = x.shape()[0];
    let mut out = Tensor::from_slice(trial.stream, &vec![u32::MAX; 2 * rows], [rows, 2])?;
    argmax(trial.stream, x, out.view_mut().select(1, 0)?)?;
    let between = out.view().select(1, 1)?.to_vec::<u32>(trial.stream)?;
    trial.ensure(between.iter().all(|&word| word == u32::MAX), || "something was written outside the output".into());
    out.view().select(1, 0)?.to_vec(trial.stream)
}

fn check(trial: &mut Trial, dtype: DType, n: usize, placement: Placement, values: &[f32]) -> Result<()> {
    let shape = [values.len() / n, n];
    trial.context(format!("{dtype} {shape:?}, {placement:?}"));
    let x = trial.input(dtype, &shape, placement, values)?;
    let got = indices(trial, x.view())?;
    trial.equal(&got, &Vec::from_iter(values.chunks(n).map(reference)));
    Ok(())
}

fn sizes(trial: &mut Trial, dtype: DType) -> Result<()> {
    for (rows, n) in [(0, 5), (3, 1), (37, 77), (2, 4099), (1, 49_153)] {
        for placement in Placement::ALL {
            let values = trial.random.gaussian(rows * n, dtype);
            check(trial, dtype, n, placement, &values)?;
        }
    }
    Ok(())
}

/// The two rivals lie in one thread's chunk, in different waves, and in different blocks.
fn ties_and_nans(trial: &mut Trial) -> Result<()> {
    let (n, nan, infinity) = (5000, f32::NAN, f32::INFINITY);
    let rivals = [[2.0, 2.0], [-0.0, 0.0], [-2.0, -1.0], [infinity, nan], [-nan, nan], [-infinity; 2], [0.0, 1e-40]];
    for places in [[1, 2], [9, 1500], [700, n - 1]] {
        let mut values = vec![-infinity; rivals.len() * n];
        for (row, [first, second]) in values.chunks_mut(n).zip(rivals) {
            (row[places[0]], row[places[1]]) = (first, second);
        }
        check(trial, DType::F32, n, Placement::Plain, &values)?;
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut out) = (zeros(DType::F32, &[2, 5])?, zeros(DType::U32, &[2])?);
    trial.refused(argmax(stream, &x, &mut zeros(DType::U32, &[3])?), "out is [3]");
    trial.refused(argmax(stream, &x, &mut zeros(DType::F32, &[2])?), "not u32");
    trial.refused(argmax(stream, &zeros(DType::F32, &[2, 0])?, &mut out), "of no elements");
    trial.refuses_the_host(&[2, 5], |x| argmax(stream, x, &mut out))
}

fn many_rows(trial: &mut Trial) -> Result<()> {
    let values = trial.random.gaussian((65_536 + 17) * 9, DType::F16);
    check(trial, DType::F16, 9, Placement::Plain, &values)
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let last = trial.random.gaussian(300, DType::Bf16);
    let got = indices(trial, Far::new(trial.stream, &last)?.view()?)?;
    trial.equal(&got[Far::ROWS - 2..], &[0, reference(&last)]);
    Ok(())
}

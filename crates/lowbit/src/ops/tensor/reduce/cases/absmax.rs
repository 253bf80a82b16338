use crate::testing::{Case, Far, Placement, Trial, far, round_to};
use crate::{DType, Result, Tensor, block_absmax};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("reduce/block-absmax/sizes", sizes),
        Case::new("reduce/block-absmax/refusals", refusals),
        Case::new("reduce/block-absmax/edge/nan-stays-in-its-block", nan_stays_in_its_block),
        far("reduce/block-absmax", far_offsets),
    ]
}

fn reference(row: &[f32], block: usize) -> impl Iterator<Item = f32> {
    row.chunks(block).map(|block| block.iter().map(|value| value.abs()).fold(0.0, f32::max))
}

fn sizes(trial: &mut Trial) -> Result<()> {
    let shapes = [[0, 64, 32], [2, 0, 32], [3, 9, 1], [5, 256, 32], [3, 100, 12], [2, 1500, 640], [2, 77, usize::MAX]];
    // Enough to be read in vectors, and blocks long enough to be cut into pieces.
    let shapes = [&shapes[..], &[[40, 2056, 64], [1, 100_000, 60_000]]].concat();
    for ([rows, len, block], placement) in shapes.into_iter().flat_map(|shape| Placement::ALL.map(|at| (shape, at))) {
        let stream = trial.stream;
        let from = DType::Bf16;
        let to = trial.random.pick(&DType::FLOATS);
        trial.context(format!("{from} [{rows}, {len}] by {block} to {to}, {placement:?}"));
        let (values, x) = trial.gaussian(from, &[rows, len], placement)?;
        let out = (to, &[rows, len.div_ceil(block)][..], placement);
        let got = trial.twice(out, |mut out| block_absmax(stream, x.view(), block, &mut out))?;
        let want = values.chunks(len.max(1)).flat_map(|row| reference(row, block));
        trial.identical(&got, &Vec::from_iter(want.map(|value| round_to(to, value))));
    }
    Ok(())
}

fn nan_stays_in_its_block(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let mut values = trial.random.gaussian(160, DType::F32);
    (values[63], values[96]) = (-f32::NAN, f32::NEG_INFINITY);
    let x = Tensor::from_slice(stream, &values, [160])?;
    let got = trial.twice((DType::F32, &[5], Placement::Plain), |mut out| block_absmax(stream, &x, 32, &mut out))?;
    trial.confined(&got, &Vec::from_iter(reference(&values, 32).map(f64::from)), 1, |block| block % 2 == 1, 0.0);
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut out) = (zeros(DType::F32, &[2, 40])?, zeros(DType::F32, &[2, 2])?);
    trial.refused(block_absmax(stream, &x, 0, &mut out), "a block has no values");
    trial.refused(block_absmax(stream, &x, 8, &mut out), "in 5 blocks a row");
    trial.refused(block_absmax(stream, &zeros(DType::F32, &[])?, 8, &mut out), "a scalar has no rows");
    trial.refused(block_absmax(stream, &x, 32, &mut zeros(DType::U32, &[2, 2])?), "out is u32");
    trial.refuses_the_host(&[2, 40], |x| block_absmax(stream, x, 32, &mut out))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(2048, DType::Bf16);
    let (x, mut out) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 4])?);
    block_absmax(stream, x.view()?, 512, out.view_mut()?)?;
    trial.identical(&out.last(stream)?, &Vec::from_iter(reference(&last, 512)));
    Ok(())
}

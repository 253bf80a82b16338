//! Extreme values, awkward shapes, and launches that could disturb each other.

use super::reference::{BF16, Call, F16, F32, INT8, Known, bound};
use crate::ops::linear::gpu::Tiling;
use crate::testing::{Placement, Trial, round_all};
use crate::{Activations, DType, Format, Linear, Result, Tensor};

/// Weights far outside f16's range lose nothing to f16 arithmetic.
pub(super) fn weight_range(trial: &mut Trial) -> Result<()> {
    for (format, scales) in [(Format::Q4_0, [1e-6, 1e5]), (Format::Q4K, [1e-4, 1e5]), (Format::Bf16, [1e-20, 1e20])] {
        for (scale, kind) in scales.into_iter().flat_map(|scale| [(scale, F16), (scale, BF16)]) {
            let known = Known::gaussian(trial, format, 64, 512, scale)?;
            [1, 4].into_iter().try_for_each(|m| known.check(trial, Call { y: DType::F32, ..Call::new(m, kind) }))?;
        }
    }
    Ok(())
}

/// Activations at either end of their type's range, and with neighbours far apart in size.
pub(super) fn activation_range(trial: &mut Trial) -> Result<()> {
    let (n, k) = (64, 512);
    // gfx90a's matrix cores take f16's subnormals for zeros.
    let flushes = trial.stream.device().0.as_ref().is_some_and(|gpu| gpu.arch().name == "gfx90a");
    let least = if flushes { 1e-2 } else { 1e-6 };
    let ranges = [(BF16, [1e-30; 2]), (BF16, [1e30; 2]), (BF16, [1e-6, 1e6]), (F16, [least; 2]), (F16, [1e-2, 1e4])];
    for format in [Format::Q4K, Format::Q5_0] {
        let known = Known::gaussian(trial, format, n, k, 0.05)?;
        for ((kind, scales), m) in ranges.into_iter().flat_map(|range| [(range, 1), (range, 4)]) {
            let values = trial.random.gaussian(m * k, DType::F32).into_iter().enumerate();
            let x = round_all(kind.0, &Vec::from_iter(values.map(|(at, x)| x * scales[usize::from(at % 97 == 0)])));
            let y = known.times(trial, kind, &x)?;
            trial.close(&y, &known.reference(trial, &x, m), bound(format, kind, DType::F32));
        }
    }
    Ok(())
}

/// Huge activations that meet weights of zero leave the other terms their digits.
pub(super) fn hidden_outliers(trial: &mut Trial) -> Result<()> {
    let (n, k) = (64, 512);
    let is_outlier = |at: usize| (at % k).is_multiple_of(97);
    for (format, kind) in [Format::Q4_0, Format::Q5_0, Format::Tq2_0].into_iter().flat_map(|it| [(it, BF16), (it, F16)])
    {
        let mut values = trial.random.gaussian(n * k, DType::F32);
        let mut x = trial.random.gaussian(k, kind.0);
        (0..n * k).filter(|&at| is_outlier(at)).for_each(|at| (values[at], x[at % k]) = (0.0, 8192.0));
        let mut blocks = vec![0; format.row_bytes(n * k)?];
        format.encode(&values, &mut blocks)?;
        let known = Known::from_blocks(trial, format, [n, k], &blocks)?;
        let y = known.times(trial, kind, &x)?;
        trial.close(&y, &known.reference(trial, &x, 1), bound(format, kind, DType::F32));
    }
    Ok(())
}

/// One such block must cost the rest of the weight nothing.
pub(super) fn huge_scale_over_zeros(trial: &mut Trial) -> Result<()> {
    for (scale, kind) in [(140, F16), (160, F16), (255, F16), (255, BF16), (255, INT8)] {
        let mut blocks = trial.random.encoded(Format::Mxfp4, 40 * 256, 0.05)?;
        blocks[..Format::Mxfp4.block_bytes()].fill(0);
        blocks[0] = scale;
        Known::from_blocks(trial, Format::Mxfp4, [40, 256], &blocks)?.check(trial, Call::new(4, kind))?;
    }
    Ok(())
}

/// Blocks of q4_0 with a scale of one.
fn q4_0(trial: &Trial, [n, k]: [usize; 2], value: impl Fn(usize, usize) -> i8) -> Result<Known> {
    let code = |at: usize| (value(at / k, at % k) + 8) as u8;
    let block =
        |b: usize| [0x00, 0x3C].into_iter().chain((32 * b..32 * b + 16).map(move |e| code(e) | code(e + 16) << 4));
    Known::from_blocks(trial, Format::Q4_0, [n, k], &(0..n * k / 32).flat_map(block).collect::<Vec<_>>())
}

/// Any mistake about the width of a wave or the layout of a tile moves a value.
pub(super) fn identity(trial: &mut Trial) -> Result<()> {
    let x: Vec<f32> = (1..=64).map(|i| i as f32).collect();
    let y = q4_0(trial, [64, 64], |row, column| (row == column).into())?.times(trial, BF16, &x)?;
    trial.identical(&y, &x);
    Ok(())
}

/// The NaN just past the activations must not meet the tile's padding.
pub(super) fn ragged_k(trial: &mut Trial) -> Result<()> {
    let ones = q4_0(trial, [1, 160], |_, _| 1)?;
    for (kind, m) in [BF16, F32, INT8].into_iter().flat_map(|kind| [(kind, 1), (kind, 40)]) {
        let y = ones.times(trial, kind, &vec![1.0; m * 160])?;
        trial.close(&y, &vec![160.0; m], 1e-6);
    }
    Ok(())
}

/// Neighbouring products at their extremes overflow a 16-bit sum.
pub(super) fn extreme_codes(trial: &mut Trial) -> Result<()> {
    for (code, x, m) in [(-128i8, 127.0, 1), (-128, -127.0, 20), (127, -127.0, 1), (127, 127.0, 20)] {
        let block = [&[0x00, 0x3C], &[code as u8; 32][..]].concat();
        let known = Known::from_blocks(trial, Format::Q8_0, [16, 256], &block.repeat(16 * 8))?;
        let y = known.times(trial, INT8, &vec![x; m * 256])?;
        trial.identical(&y, &vec![256.0 * f32::from(code) * x; m * 16]);
    }
    Ok(())
}

pub(super) fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    let (n, k) = (40, 512);
    let known = Known::gaussian(trial, Format::Q4K, n, k, 0.05)?;
    for (kind, m) in [BF16, INT8].into_iter().flat_map(|kind| [(kind, 4), (kind, 70)]) {
        let mut x = trial.random.gaussian(m * k, kind.0);
        let want = known.reference(trial, &x, m);
        (x[5], x[2 * k - 1]) = (f32::NAN, f32::INFINITY);
        let y = known.times(trial, kind, &x)?;
        trial.ensure(y[..2 * n].iter().all(|y| !y.is_finite()), || "a NaN or an infinity was lost".to_owned());
        trial.close(&y[2 * n..], &want[2 * n..], bound(Format::Q4K, kind, DType::F32));
        for alone in x.chunks(k).take(2) {
            let y = known.times(trial, kind, alone)?;
            trial.ensure(y.iter().all(|y| !y.is_finite()), || "a single token's was lost".to_owned());
        }
    }
    Ok(())
}

pub(super) fn scratch_under_a_graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::gaussian(trial, Format::Q4K, 32, 256, 0.05)?;
    let (values, x) = trial.gaussian(DType::F32, &[1, 256], Placement::Plain)?;
    let mut y = trial.output(DType::F32, &[1, 32], Placement::Plain)?;
    let linear = Linear::new(&known.weight).activations(Activations::Int8);
    let graph = stream.capture(|| linear.run(stream, x.view(), y.view_mut()))?;
    let direct = known.times(trial, INT8, &values)?;
    known.check(trial, Call::new(3000, INT8))?;
    drop((known, x));
    let squatter = trial.output(DType::F32, &[1024], Placement::Plain)?;
    trial.refused(stream.device().stream()?.replay(&graph), "another stream");
    stream.replay(&graph)?;
    let (replayed, untouched) = (trial.read(&y)?, trial.read(&squatter)?);
    trial.identical(&replayed, &direct);
    trial.ensure(untouched.iter().all(|value| value.is_nan()), || "the graph wrote to freed memory".to_owned());
    Ok(())
}

/// Each call reads what the last wrote and overwrites what it read, so an access ahead of the wait changes the result.
pub(super) fn dependent_calls(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let size = 2048;
    let weight = Known::gaussian(trial, Format::Q4K, size, size, (size as f32).sqrt().recip())?.weight;
    let calls = [1, 16, 64, 600].into_iter().flat_map(|m| [(m, BF16.1), (m, INT8.1)]);
    for (m, activations) in calls.chain([(1100, Activations::Int8Hadamard)]) {
        trial.context(format!("M = {m}, {activations}"));
        let start = trial.random.gaussian(m * size, DType::Bf16);
        let new = || Tensor::from_f32(stream, DType::Bf16, &start, [m, size]);
        let chain = |mut x: Tensor, after_each: &dyn Fn() -> Result<()>| -> Result<Tensor> {
            let mut y = Tensor::zeros(stream, DType::Bf16, [m, size])?;
            for _ in 0..20 {
                Linear::new(&weight).activations(activations).run(stream, &x, &mut y)?;
                after_each()?;
                (x, y) = (y, x);
            }
            Ok(x)
        };
        let one_by_one = chain(new()?, &|| stream.synchronize())?;
        let mut x = Some(new()?);
        let graph = stream.capture(|| chain(x.take().expect("set"), &|| Ok(())).map(|last| x = Some(last)))?;
        stream.replay(&graph)?;
        trial.identical(&x.expect("set").view().to_f32_vec(stream)?, &one_by_one.view().to_f32_vec(stream)?);
    }
    Ok(())
}

/// The largest tiles and the most warps keep loads from shared memory waiting longest, which is when a slot that is
/// released too early gets overwritten under them.
pub(super) fn busy_pipelines(trial: &mut Trial) -> Result<()> {
    let (m, n, k) = (256, 1536, 1024);
    let weight = Known::gaussian(trial, Format::F32, n, k, 0.03)?.weight;
    let (_, x) = trial.gaussian(DType::F16, &[m, k], Placement::Plain)?;
    let tiling = Some(Tiling::wgmma(128, 3, 1));
    let mut y = Tensor::zeros(trial.stream, DType::F32, [m, n])?;
    let mut first = None;
    for _ in 0..200 {
        Linear { tiling, ..Linear::new(&weight) }.run(trial.stream, x.view(), &mut y)?;
        let got = y.view().to_vec::<f32>(trial.stream)?;
        trial.identical(&got, first.get_or_insert_with(|| got.clone()));
    }
    Ok(())
}

/// More rows, and more tokens, than a grid's second dimension could count.
pub(super) fn many_rows(trial: &mut Trial) -> Result<()> {
    Known::gaussian(trial, Format::Q8_0, 65_536 + 17, 32, 0.2)?.check(trial, Call::new(2, BF16))?;
    let known = Known::gaussian(trial, Format::Q8_0, 8, 32, 0.2)?;
    [BF16, INT8].into_iter().try_for_each(|kind| known.check(trial, Call::new(65_536 + 17, kind)))
}

/// Pairs of blocks get their tokens by multicast. Each takes several work tiles, and the last has few tokens and rows.
pub(super) fn shared_tokens(trial: &mut Trial) -> Result<()> {
    let known = Known::gaussian(trial, Format::Q4K, 4232, 512, 0.04)?;
    let call = |y| Call { y, tiling: Some(Tiling::wgmma(256, 2, 1)), ..Call::new(2100, BF16) };
    [DType::Bf16, DType::F32].into_iter().try_for_each(|y| known.check(trial, call(y)))
}

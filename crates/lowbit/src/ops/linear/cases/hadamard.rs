//! Matmuls with `Int8Hadamard` activations, which only Hopper rounds, and only for many tokens.

use super::reference::{Call, Kind, Known, bound, reference};
use crate::ops::linear::gpu::Tiling;
use crate::ops::linear::operand::MIN_HADAMARD_TOKENS as MANY;
use crate::testing::{Case, Needs, Placement, Trial, gate_in_f64, relative_error, round_all};
use crate::{Activations, DType, Format, Gate, Linear, MergedLinear, Result, TensorData, Weight};

const HADAMARD: Kind = (DType::F16, Activations::Int8Hadamard);

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("hadamard/few-tokens", few_tokens)];
    let mut on_hopper = Vec::new();
    for &format in Format::ALL.iter().filter(|format| !format.is_dense()) {
        on_hopper.push(Case::new(format!("hadamard/{format}"), move |trial| of_format(trial, format)));
    }
    for (tokens, cluster) in [(128, 1), (128, 3), (192, 1), (192, 2), (256, 1)] {
        let tiling = Tiling::wgmma(tokens, 2, cluster);
        on_hopper.push(Case::new(format!("hadamard/tiling/{tiling}"), move |trial| tiled(trial, tiling)));
    }
    on_hopper.extend([
        Case::new("hadamard/shapes", shapes),
        Case::new("hadamard/gated", gated),
        Case::new("hadamard/edge/outliers", outliers),
        Case::new("hadamard/edge/range", range),
        Case::new("hadamard/edge/nan-stays-in-its-row", nan_stays_in_its_row),
    ]);
    cases.extend(on_hopper.into_iter().map(|case| case.needs(Needs::Wgmma)));
    cases
}

/// Such a call gives the bits of `Auto`.
fn few_tokens(trial: &mut Trial) -> Result<()> {
    for format in [Format::Q4K, Format::Fp8] {
        let known = Known::gaussian(trial, format, 40, 256, 0.05)?;
        let x = trial.random.gaussian(3 * 256, DType::F16);
        let (got, auto) = (known.times(trial, HADAMARD, &x)?, known.times(trial, (DType::F16, Activations::Auto), &x)?);
        trial.identical(&got, &auto);
    }
    Ok(())
}

fn of_format(trial: &mut Trial, format: Format) -> Result<()> {
    let call = Call { bias: Some(DType::F32), ..Call::new(MANY, HADAMARD) };
    Known::gaussian(trial, format, 72, 576, 0.04)?.check(trial, call)
}

/// With a remainder in each direction, and with more work tiles than SMs. In the last two, pairs of blocks share their tokens.
fn tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let shapes = [(3, 297, 2368, DType::F16), (70, 6300, 384, DType::F32), (200, 6280, 640, DType::F16)];
    for (m, n, k, y) in shapes.map(|(more, n, k, y)| (MANY + more, n, k, y)) {
        let call = Call { y, tiling: Some(tiling), ..Call::new(m, HADAMARD) };
        Known::gaussian(trial, Format::Q4_0, n, k, 0.03)?.check(trial, call)?;
    }
    Ok(())
}

/// Each size of block that rounds a token, rows that are too long or no whole runs of 64, and any type and strides.
fn shapes(trial: &mut Trial) -> Result<()> {
    for k in [0, 64, 96, 8256, 32_768, 32_832] {
        let kind = (trial.random.pick(&DType::FLOATS), HADAMARD.1);
        let placements = [trial.random.placement(), trial.random.placement()];
        let call = Call { placements, bias: Some(DType::F32), ..Call::new(MANY, kind) };
        Known::gaussian(trial, Format::Q8_0, 24, k, 0.03)?.check(trial, call)?;
    }
    Ok(())
}

/// From one weight, and from two whose copies take the same scratch memory in turn.
fn gated(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [m, n, k] = [MANY + 5, 200, 1024];
    let format = Format::Q4K;
    let blocks = [trial.random.encoded(format, n * k, 0.05)?, trial.random.encoded(format, n * k, 0.05)?];
    let gate = TensorData::new("gate", format, &[n, k], &blocks[0])?;
    let up = TensorData::new("up", format, &[n, k], &blocks[1])?;
    let (values, x) = trial.gaussian(DType::F16, &[m, k], Placement::Plain)?;
    let [gates, ups] = [gate, up].map(|part| reference(&values, &part.to_f32(), [m, n, k]));
    let want = Vec::from_iter(gates.iter().zip(ups).map(|(&gate, up)| gate_in_f64(Gate::SwiGlu, gate, up)));

    let weights = [Weight::load_gated(stream, gate, up)?, Weight::load(stream, gate)?, Weight::load(stream, up)?];
    let linears = weights.each_ref().map(|weight| Linear::new(weight).activations(HADAMARD.1));
    for merged in [MergedLinear::new(&linears[..1]), MergedLinear::new(&linears[1..]).gated()] {
        let got = trial.twice((DType::F16, &[m, n], Placement::Plain), |y| merged.run(stream, x.view(), y))?;
        trial.close(&got, &want, 2.0 * bound(format, HADAMARD, DType::F16));
    }
    Ok(())
}

/// The transform spreads a huge activation over its neighbours. Without it, the rest would keep few digits.
fn outliers(trial: &mut Trial) -> Result<()> {
    let [m, n, k] = [MANY, 64, 4096];
    let known = Known::gaussian(trial, Format::Q4K, n, k, 0.05)?;
    let mut x = trial.random.gaussian(m * k, DType::F16);
    x.iter_mut().skip(77).step_by(k).for_each(|x| *x = 32.0);
    let want = known.reference(trial, &x, m);
    let [y, by_token] = [HADAMARD, (DType::F16, Activations::Int8Token)].map(|kind| known.times(trial, kind, &x));
    let (y, by_token) = (y?, by_token?);
    trial.close(&y, &want, bound(Format::Q4K, HADAMARD, DType::F32));
    trial.close(&y, &want, relative_error(&by_token, &want) / 2.0);
    Ok(())
}

/// Each row of either side keeps its digits, whatever its size.
fn range(trial: &mut Trial) -> Result<()> {
    let [m, n, k] = [MANY, 48, 512];
    let (weight_scales, token_scales) = ([1e-2, 1.0, 1e2], [1e-25, 1.0, 1e25]);
    let mut blocks = Vec::new();
    for scale in weight_scales {
        blocks.extend(trial.random.encoded(Format::Q8_0, n / 3 * k, scale)?);
    }
    let known = Known::from_blocks(trial, Format::Q8_0, [n, k], &blocks)?;
    let x = trial.random.gaussian(m * k, DType::F32).into_iter().enumerate();
    let x = round_all(DType::Bf16, &Vec::from_iter(x.map(|(at, x)| x * token_scales[at / k % 3])));
    let size = |at: usize| token_scales[at / n % 3] * weight_scales[at % n / (n / 3)];
    let y = known.times(trial, (DType::Bf16, HADAMARD.1), &x)?;
    let y = Vec::from_iter(y.iter().enumerate().map(|(at, y)| y / size(at)));
    let want = known.reference(trial, &x, m);
    let want = Vec::from_iter(want.iter().enumerate().map(|(at, y)| y / f64::from(size(at))));
    trial.close(&y, &want, bound(Format::Q8_0, HADAMARD, DType::F32));
    Ok(())
}

/// In the activations and in the weight. A row of zeros on either side gives zeros.
fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    let [m, n, k] = [MANY, 40, 512];
    let mut blocks = trial.random.encoded(Format::Q8_0, n * k, 0.05)?;
    let row_bytes = Format::Q8_0.row_bytes(k)?;
    blocks[row_bytes..2 * row_bytes].fill(0);
    blocks[9 * row_bytes + 5 * Format::Q8_0.block_bytes()..][..2].fill(0x7F);
    let known = Known::from_blocks(trial, Format::Q8_0, [n, k], &blocks)?;
    let mut x = trial.random.gaussian(m * k, DType::F16);
    x[3 * k..4 * k].fill(0.0);
    (x[5], x[2 * k - 1]) = (f32::NAN, f32::INFINITY);
    let y = known.times(trial, HADAMARD, &x)?;
    let pairs = Vec::from_iter(y.into_iter().zip(known.reference(trial, &x, m)));
    let agree = |&(y, want): &(f32, f64)| y.is_finite() == want.is_finite() && (want != 0.0 || y == 0.0);
    trial.ensure(pairs.iter().all(agree), || "a NaN or a zero was lost, or a NaN has spread".to_owned());
    let (y, want): (Vec<_>, Vec<_>) = pairs.into_iter().filter(|(_, want)| want.is_finite()).unzip();
    trial.close(&y, &want, bound(Format::Q8_0, HADAMARD, DType::F32));
    Ok(())
}

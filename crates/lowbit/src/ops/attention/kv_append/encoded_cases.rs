//! Caches of fp8, q8_0 and q4_0, held against their definitions.

use crate::testing::{Case, Placement, Trial};
use crate::{CacheWrite, DType, Format, Result, Rope, Tensor, View, copy};

const TYPES: [DType; 3] = [DType::Fp8, DType::Q8_0, DType::Q4_0];

pub(super) fn cases() -> Vec<Case> {
    let typed = TYPES.map(|dtype| Case::new(format!("cache-write/{dtype}"), move |trial| blocks(trial, dtype)));
    let others = [
        Case::new("cache-write/edge/fp8-codes", fp8_codes),
        Case::new("cache-write/edge/nan-stays-in-its-block", nan_stays_in_its_block),
        Case::new("cache-write/edge/copy-of-a-cache", copy_of_a_cache),
    ];
    typed.into_iter().chain(others).collect()
}

/// OCP's E4M3.
pub(crate) fn fp8(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f32::from(code & 7) / 8.0;
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
    (if code & 127 == 127 { f32::NAN } else { magnitude }) * if code > 127 { -1.0 } else { 1.0 }
}

/// What a cache's bytes stand for, by decoders that the ops do not use.
fn decoded(trial: &Trial, cache: View) -> Result<Vec<f32>> {
    let bytes = cache.download::<u8>(trial.stream)?;
    let format = match cache.dtype() {
        DType::Fp8 => return Ok(bytes.into_iter().map(fp8).collect()),
        DType::Q8_0 => Format::Q8_0,
        _ => Format::Q4_0,
    };
    let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_len()];
    format.decode(&bytes, &mut values)?;
    Ok(values)
}

/// Writes `values` as one head of each token, and checks that the host encodes them to the same bytes.
fn written(trial: &mut Trial, dtype: DType, d: usize, values: &[f32]) -> Result<Tensor> {
    let stream = trial.stream;
    let tokens = values.len() / d;
    let x = Tensor::from_slice(stream, values, [tokens, 1, d])?;
    let shape = [tokens, 1, d / dtype.block_len()];
    let mut keys = Tensor::zeros(stream, dtype, shape)?;
    let mut others = Tensor::zeros(stream, DType::F32, x.shape())?;
    CacheWrite::new(0).run(stream, (&x, &x), (&mut keys, &mut others))?;
    let by_the_host = Tensor::from_f32(stream, dtype, values, shape)?;
    let same = keys.view().download::<u8>(stream)? == by_the_host.view().download::<u8>(stream)?;
    trial.ensure(same, || "the host encodes other bytes".into());
    Ok(keys)
}

/// The bounds are the errors of these types on Gaussian values, and a tenth more.
fn blocks(trial: &mut Trial, dtype: DType) -> Result<()> {
    let bound = [2.9e-2, 5.9e-3, 9.5e-2][TYPES.iter().position(|&other| other == dtype).expect("it is listed")];
    for (d, placement) in [32, 96, 128, 512].into_iter().zip(Placement::ALL) {
        trial.context(format!("heads of {d}, {placement:?}"));
        let stream = trial.stream;
        let shape = [9, 11, d];
        let (values, x) = trial.gaussian(DType::Bf16, &shape, placement)?;
        let plain = written(trial, dtype, d, &values)?;
        let meant = decoded(trial, plain.view())?;
        trial.close(&meant, &Vec::from_iter(values.iter().map(|&value| f64::from(value))), bound);
        trial.identical(&plain.view().to_f32_vec(stream)?, &meant);

        // Keys are encoded after they have been rotated, with no rounding between.
        let rope = Rope::new(100.0);
        let mut rotated = Tensor::from_slice(stream, &values, shape)?;
        rope.run_in_place(stream, 0, &mut rotated)?;
        let rotated = written(trial, dtype, d, &rotated.view().to_vec(stream)?)?;
        let mut keys = trial.output(dtype, &shape, placement)?;
        let mut cached = trial.output(dtype, &shape, placement)?;
        CacheWrite::new(0).rope(rope).run(stream, (x.view(), x.view()), (keys.view_mut(), cached.view_mut()))?;
        let (keys, cached) = (trial.read(&keys)?, trial.read(&cached)?);
        trial.identical(&keys, &decoded(trial, rotated.view())?);
        trial.identical(&cached, &meant);
    }
    Ok(())
}

/// Every number encodes to itself and every tie to the even code.
fn fp8_codes(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let exact = (0..=255).filter(|code| code & 127 != 127).map(|code| (fp8(code), code));
    let ties = (0..126).map(|code| ((fp8(code) + fp8(code + 1)) / 2.0, code + code % 2));
    let extremes = [(-1e-6, 0x80), (1e30, 0x7E), (-465.0, 0xFE), (f32::NAN, 0x7F), (f32::NEG_INFINITY, 0x7F)];
    let (values, codes): (Vec<_>, Vec<_>) = exact.chain(ties).chain(extremes).unzip();
    let got = written(trial, DType::Fp8, 1, &values)?.view().download::<u8>(stream)?;
    trial.ensure(got == codes, || format!("the codes are {got:x?}"));
    Ok(())
}

/// A NaN, an infinity and a scale past f16 spoil their own blocks. Zeros and values too small for a scale do not.
fn nan_stays_in_its_block(trial: &mut Trial) -> Result<()> {
    let mut values = [0.0, 1.0, 1e-20, 1.0, -2.0, 1.0].map(|value| [value; 32]).concat();
    (values[40], values[127], values[160]) = (f32::NAN, f32::NEG_INFINITY, 1e9);
    for dtype in [DType::Q8_0, DType::Q4_0] {
        let cache = written(trial, dtype, 192, &values)?;
        let want = Vec::from_iter(values.iter().map(|&value| f64::from(value)));
        trial.confined(&decoded(trial, cache.view())?, &want, 32, |block| block % 2 == 1, 1e-3);
    }
    Ok(())
}

fn copy_of_a_cache(trial: &mut Trial) -> Result<()> {
    for (dtype, placement) in TYPES.into_iter().flat_map(|dtype| Placement::ALL.map(|placement| (dtype, placement))) {
        trial.context(format!("{dtype}, {placement:?}"));
        let stream = trial.stream;
        let shape = [3, 7, 96];
        let values = trial.random.gaussian(shape.iter().product(), DType::F32);
        let x = trial.input(dtype, &shape, Placement::Plain, &values)?;
        let got = trial.twice((dtype, &shape, placement), |mut out| copy(stream, x.view(), &mut out))?;
        trial.identical(&got, &decoded(trial, x.view())?);
    }
    Ok(())
}

//! Every format on every instruction set, over seeded shapes.

use super::reference;
use crate::cpu::simd::Isa;
use crate::testing::{Case, Needs, Trial};
use crate::weight::cpu::PANEL;
use crate::{Activations, Format, Linear, Result, Stream, TensorData, View, ViewMut, Weight};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for name in Isa::NAMES {
        let mut add = |what: &str, body: fn(&mut Trial, Format) -> Result<()>, format: Format| {
            let run = move |trial: &mut Trial| body(trial, format);
            cases.push(Case::new(format!("linear/{name}/{what}/{format}"), run).needs(Needs::Instructions(name)));
        };
        Format::ALL.iter().for_each(|&format| add("shapes", shapes, format));
        for format in [
            Format::Q4_0,
            Format::Q5_0,
            Format::Q8_0,
            Format::Q4K,
            Format::Q6K,
            Format::Q8_1,
            Format::Iq4Nl,
            Format::Iq3Xxs,
            Format::Iq2S,
        ] {
            add("extreme-codes", extreme_codes, format);
        }
        add("extreme-activations", extreme_activations, Format::Q8_0);
    }
    cases
}

fn matmul(stream: &Stream, weight: &Weight, activations: Activations, x: &[f32]) -> Result<Vec<f32>> {
    let m = x.len() / weight.columns();
    let n = weight.rows();
    let x = View::from_slice(x, [m, weight.columns()])?;
    let mut y = vec![f32::NAN; m * n];
    Linear::new(weight).activations(activations).run(stream, x, ViewMut::from_slice(&mut y, [m, n])?)?;
    Ok(y)
}

/// Activations that int8 holds exactly leave either arithmetic only the rounding of f32.
fn shapes(trial: &mut Trial, format: Format) -> Result<()> {
    let stream = &trial.with_threads(1)?;
    let crowd = trial.with_threads(5)?;
    for (least, spread) in [(1, 1), (2, 1), (3, 14), (60, 20), (257, 9)] {
        let m = least + trial.random.below(spread);
        let n = 8 + trial.random.below(if least < 60 { 300 } else { 60 });
        let k = (1 + trial.random.below(700)).next_multiple_of(format.block_len());
        let blocks = trial.random.arbitrary(format, n * k)?;
        let data = TensorData::new("weight", format, &[n, k], &blocks)?;
        let weight = Weight::load(&crowd, data)?;
        let values = data.to_f32();
        let mut decoded = vec![f32::NAN; n * k];
        trial.context(format!("{weight:?}, M = {m}"));
        weight.dequantize(&crowd, ViewMut::from_slice(&mut decoded, [n, k])?)?;
        trial.identical(&decoded, &values);
        trial.ensure(weight.packed_bytes() == blocks.len() / n * n.next_multiple_of(PANEL), || "it grew".to_owned());

        let mut x: Vec<f32> = (0..m * k).map(|_| trial.random.below(255) as f32 - 127.0).collect();
        for group in x.chunks_mut(32) {
            let scale = trial.random.pick(&[-0.5, 0.25, 1.0]);
            group[trial.random.below(group.len())] = 127.0;
            group.iter_mut().for_each(|x| *x *= scale);
        }
        let want = reference(&x, &values, [m, n, k]);
        for activations in [Activations::Auto, Activations::Native] {
            let y = matmul(stream, &weight, activations, &x)?;
            trial.close(&y, &want, 1e-5);
            trial.identical(&matmul(&crowd, &weight, activations, &x)?, &y);
            trial.identical(&matmul(stream, &weight, activations, &x[..k])?, &y[..n]);
        }
    }
    Ok(())
}

/// The least and the greatest codes, times the least and the greatest activations, would saturate a 16-bit sum.
fn extreme_codes(trial: &mut Trial, format: Format) -> Result<()> {
    let stream = trial.stream;
    let scales: &[usize] = match format {
        Format::Q4K => &[0, 2],
        Format::Q6K => &[208],
        _ => &[0],
    };
    for (byte, x) in [0x00, 0x7F, 0x80, 0xFF].into_iter().flat_map(|byte| [(byte, 127.0), (byte, -127.0)]) {
        let mut block = vec![byte; format.block_bytes()];
        scales.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&crate::f16::ONE.to_le_bytes()));
        let k = format.block_len();
        let x = vec![x; format.block_len()];
        let data = TensorData::new("weight", format, &[1, k], &block)?;
        trial.context(format!("bytes of {byte:#x}, x = {}", x[0]));
        let y = matmul(stream, &Weight::load(stream, data)?, Activations::Int8, &x)?;
        trial.close(&y, &reference(&x, &data.to_f32(), [1, 1, k]), 1e-6);
    }
    Ok(())
}

fn extreme_activations(trial: &mut Trial, format: Format) -> Result<()> {
    let stream = trial.stream;
    let weight = Weight::quantize(stream, &[127.0; 32], [1, 32], format)?;
    let times = |x: f32| Ok::<_, crate::Error>(matmul(stream, &weight, Activations::Int8, &[x; 32])?[0]);
    for x in [0.0, 1e-38, -1e-37, 1e34] {
        trial.close(&[times(x)?], &[f64::from(x) * 127.0 * 32.0], 1e-3);
    }
    // Here the scale rounds to the least f32, and a code of 190 must not wrap around.
    let tiny = times(f32::from_bits(190))?;
    trial.ensure(tiny > 0.0, || format!("{tiny:e} has the wrong sign"));
    for x in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let y = times(x)?;
        trial.ensure(y.is_nan(), || format!("{x} gave {y}"));
    }
    Ok(())
}

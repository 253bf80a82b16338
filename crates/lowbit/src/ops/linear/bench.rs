use rayon::prelude::*;

use super::cases::reference;
use super::gpu::{Operand, Problem, Tiling};
use crate::bench::{COLD_BYTES, Measurement, Options, Report, time};
use crate::check::{Random, relative_error};
use crate::weight::Placed;
use crate::{Activations, DType, DeviceKind, Format, Linear, Result, Stream, Tensor, TensorData, View, Weight};

/// The formats that most files use.
const COMMON: [Format; 7] =
    [Format::Q4_0, Format::Q8_0, Format::Q4K, Format::Q6K, Format::Iq4Xs, Format::Iq2Xxs, Format::Mxfp4];

/// The common formats, in the shapes of Llama-3-8B.
pub(crate) fn linear(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let (tokens, shapes): (&[_], &[_]) = match stream.device().kind() {
        DeviceKind::Cpu => (&[1, 8, 128], &[[4096, 4096]]),
        _ => (&[1, 8, 16, 64, 256, 512, 4096], &[[4096, 4096], [14336, 4096], [4096, 14336]]),
    };
    suite(stream, options, (&COMMON, tokens, shapes), report)
}

/// All other formats, in one shape.
pub(crate) fn formats(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let formats: Vec<Format> = Format::ALL.iter().copied().filter(|format| !COMMON.contains(format)).collect();
    let (tokens, shape): (&[_], _) = match stream.device().kind() {
        DeviceKind::Cpu => (&[1, 128], [4096, 4096]),
        _ => (&[1, 16, 512], [14336, 4096]),
    };
    suite(stream, options, (&formats, tokens, &[shape]), report)
}

fn suite(
    stream: &Stream,
    options: &Options,
    (formats, tokens, shapes): (&[Format], &[usize], &[[usize; 2]]),
    report: Report,
) -> Result<()> {
    fn or<'a, T>(chosen: &'a [T], default: &'a [T]) -> &'a [T] {
        if chosen.is_empty() { default } else { chosen }
    }
    let (tokens, mut random) = (or(&options.tokens, tokens), Random::named("linear"));
    let most = tokens.iter().copied().max().unwrap_or(0);
    for &[n, k] in or(&options.shapes, shapes) {
        let mut x = Tensor::zeros(stream, DType::Bf16, [most, k])?;
        let mut y = Tensor::zeros(stream, DType::Bf16, [most, n])?;
        x.view_mut().copy_from_f32(stream, &random.gaussian(most * k, DType::Bf16))?;
        for &format in or(&options.formats, formats) {
            let blocks = random.encoded(format, n * k, 0.02)?;
            let data = TensorData::new("weight", format, &[n, k], &blocks)?;
            let copies = (0..COLD_BYTES.div_ceil(blocks.len().max(1)).min(256)).map(|_| Weight::load(stream, data));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let activations = options.activations.resolve(stream, format);
            let linear = |copy: usize, tiling| Linear { tiling, ..Linear::new(&copies[copy]).activations(activations) };

            let mut cases = Vec::new();
            for &m in tokens {
                let tilings = tilings(stream, &copies[0], m, activations, options.tilings)?;
                cases.extend(tilings.into_iter().map(|tiling| (m, tiling)));
            }
            // Compiles the kernels on all cores.
            let device = stream.device();
            cases.par_iter().filter(|(_, tiling)| tiling.is_some()).try_for_each(|&(m, tiling)| {
                let stream = device.stream()?;
                let mut y = Tensor::zeros(&stream, DType::Bf16, [m, n])?;
                linear(0, tiling).run(&stream, x.view().narrow(0, 0..m)?, &mut y)?;
                stream.synchronize()
            })?;

            for (m, tiling) in cases {
                let (x, mut y) = (x.view().narrow(0, 0..m)?, y.view_mut().narrow(0, 0..m)?);
                for token in spread(m, 16) {
                    y.view_mut().select(0, token)?.copy_from_f32(stream, &vec![f32::NAN; n])?;
                }
                let flow = report(Measurement {
                    op: "linear",
                    format,
                    activations,
                    shape: [m, n, k],
                    tiling: tiling.map(|tiling| tiling.to_string()),
                    seconds: time(stream, copies.len(), |copy| linear(copy, tiling).run(stream, x, &mut y))?,
                    error: sampled_error(stream, &data, x, y.view())?,
                    bytes: (blocks.len() + 2 * m * (n + k)) as f64,
                    operations: 2.0 * (m * n * k) as f64,
                });
                if flow.is_break() {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// The chosen tiling, and with `all` the others after it. The CPU has none.
fn tilings(
    stream: &Stream,
    weight: &Weight,
    m: usize,
    activations: Activations,
    all: bool,
) -> Result<Vec<Option<Tiling>>> {
    let Placed::Gpu(queue, packed) = weight.on(stream, "bench")? else { return Ok(vec![None]) };
    let operand = Operand::choose(weight.format(), DType::Bf16, activations == Activations::Int8);
    let problem = Problem::new(queue.gpu(), packed, m, operand);
    let (chosen, others) = (problem.choose(), if all { problem.candidates() } else { Vec::new() });
    Ok([chosen].into_iter().chain(others.into_iter().filter(|&other| other != chosen)).map(Some).collect())
}

/// At most `count` indices below `len`, the first and the last among them.
fn spread(len: usize, count: usize) -> impl Iterator<Item = usize> + Clone {
    let count = count.min(len);
    (0..count).map(move |i| i * (len - 1) / (count - 1).max(1))
}

/// The error over a sample of the tokens and of the rows.
fn sampled_error(stream: &Stream, weight: &TensorData, x: View, y: View) -> Result<f64> {
    let ([m, n], k) = ([y.shape()[0], y.shape()[1]], x.shape()[1]);
    let (tokens, rows, row_bytes) = (spread(m, 16), spread(n, 256), weight.format().row_bytes(k)?);
    let (mut x_values, mut got, mut w_values) = (Vec::new(), Vec::new(), vec![0.0; rows.clone().count() * k]);
    for token in tokens.clone() {
        x_values.extend(x.select(0, token)?.to_f32_vec(stream)?);
        let outputs = y.select(0, token)?.to_f32_vec(stream)?;
        got.extend(rows.clone().map(|row| outputs[row]));
    }
    for (i, row) in rows.clone().enumerate() {
        weight.format().decode(&weight.bytes()[row * row_bytes..][..row_bytes], &mut w_values[i * k..][..k])?;
    }
    Ok(relative_error(&got, &reference(&x_values, &w_values, [tokens.count(), rows.count(), k])))
}

use std::iter::repeat;

use rayon::prelude::*;

use super::cases::prologue::{Arrays, after_prologue};
use super::cases::{Kind, bound};
use super::gpu::{Problem, Tiling, TunedTilings};
use super::operand::Operand;
use crate::testing::{
    COLD_BYTES, Measurement, Options, Random, Report, SAMPLED_ROWS, on_all_cores, or, poison, relative_error, spread,
    time,
};
use crate::weight::Placed;
use crate::{
    Activations, DType, DeviceKind, Format, Linear, Result, Rotation, Stream, Tensor, TensorData, View, Weight,
};

/// The formats that most files use.
const COMMON: [Format; 7] =
    [Format::Q4_0, Format::Q8_0, Format::Q4K, Format::Q6K, Format::Iq4Xs, Format::Iq2Xxs, Format::Mxfp4];

/// The op whose activations are rotated.
pub(crate) const ROTATED: &str = "linear_a8";

/// The outputs that are held against the reference.
const SAMPLED_OUTPUTS: usize = 1024;

/// The contract's bounds are for a norm over at least about so many outputs.
const ENOUGH_OUTPUTS: usize = 32;

/// The tokens that are timed for each shape.
type Shapes<'a> = &'a [(&'a [usize], [usize; 2])];

/// The common formats, in the shapes of Llama-3-8B.
pub(crate) fn linear(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    suite(stream, options, ("linear", &[Activations::Auto]), (&COMMON, &llama(stream)), report)
}

/// ParoQuant's W4A8 with 8 rounds, in the same shapes, with scales for groups and for tokens.
pub(crate) fn paroquant(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    suite(
        stream,
        options,
        (ROTATED, &[Activations::Fp8, Activations::Fp8Token]),
        (&[Format::Int4], &llama(stream)),
        report,
    )
}

/// FP8 weights with a scale for each 128 columns by fp8 activations, in the same shapes.
pub(crate) fn fp8(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    suite(stream, options, ("linear_fp8", &[Activations::Fp8Token]), (&[Format::Fp8], &llama(stream)), report)
}

/// MXFP4 on both sides, in the small shapes of a decoding batch.
pub(crate) fn mxfp4(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let shapes: Shapes = &[
        (&[4, 32], [2880, 512]),
        (&[16], [2112, 7168]),
        (&[32], [4096, 512]),
        (&[64], [7168, 2048]),
        (&[256], [3072, 1536]),
    ];
    suite(stream, options, ("linear_a4", &[Activations::Mxfp4]), (&[Format::Mxfp4], shapes), report)
}

fn llama(stream: &Stream) -> Vec<(&'static [usize], [usize; 2])> {
    let (tokens, shapes): (&[_], &[_]) = match stream.device().kind() {
        DeviceKind::Cpu => (&[1, 8, 128], &[[4096, 4096]]),
        _ => (&[1, 8, 16, 64, 256, 512, 4096], &[[4096, 4096], [14336, 4096], [4096, 14336]]),
    };
    shapes.iter().map(|&shape| (tokens, shape)).collect()
}

/// All other formats, in one shape.
pub(crate) fn formats(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let formats: Vec<Format> = Format::ALL.iter().copied().filter(|format| !COMMON.contains(format)).collect();
    let (tokens, shape): (&[_], _) = match stream.device().kind() {
        DeviceKind::Cpu => (&[1, 128], [4096, 4096]),
        _ => (&[1, 16, 512], [14336, 4096]),
    };
    suite(stream, options, ("linear", &[Activations::Auto]), (&formats, &[(tokens, shape)]), report)
}

fn suite(
    stream: &Stream,
    options: &Options,
    (op, kinds): (&'static str, &[Activations]),
    (formats, shapes): (&[Format], Shapes),
    report: Report,
) -> Result<()> {
    let dtype = options.dtype();
    let mut random = Random::named("linear");
    let kinds = if options.activations == Activations::Auto { kinds } else { &[options.activations] };
    let chosen = Vec::from_iter(options.shapes.iter().map(|&shape| (shapes[0].0, shape)));
    for (activations, &(tokens, [n, k])) in kinds.iter().flat_map(|&kind| repeat(kind).zip(or(&chosen, shapes))) {
        let tokens = or(&options.tokens, tokens);
        let most = tokens.iter().copied().max().unwrap_or(0);
        let mut x = Tensor::zeros(stream, dtype, [most, k])?;
        let mut y = Tensor::zeros(stream, dtype, [most, n])?;
        let values = random.gaussian(most * k, dtype);
        let arrays = (op == ROTATED).then(|| Arrays::new(&mut random, 8, k));
        let rotation = arrays.as_ref().map(Arrays::data).transpose()?;
        x.view_mut().copy_from_f32(stream, &values)?;
        let reference =
            Tensor::from_f32(stream, DType::F32, &after_prologue(&values, k, arrays.as_ref(), activations), [most, k])?;
        for &format in or(&options.formats, formats) {
            format.row_bytes(k)?;
            let blocks = random.encoded(format, n * k, 0.02)?;
            let data = TensorData::new("weight", format, &[n, k], &blocks)?;
            let copies = (0..COLD_BYTES.div_ceil(blocks.len().max(1)).min(256)).map(|_| Weight::load(stream, data));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let rotations = rotation.iter().cycle().take(copies.len()).map(|data| Rotation::load(stream, data));
            let rotations = rotations.collect::<Result<Vec<_>>>()?;
            let activations = activations.resolve(stream, format);
            let linear = |copy: usize, tiling| Linear {
                tiling,
                rotation: rotations.get(copy),
                exact: options.exact_weights,
                ..Linear::new(&copies[copy]).activations(activations)
            };

            let mut cases = Vec::new();
            for &m in tokens {
                let (problem, tuned) = match copies[0].on(stream, "bench")? {
                    Placed::Cpu(..) => (None, None),
                    Placed::Gpu(queue, packed) => {
                        let arch = queue.gpu().arch();
                        let operand =
                            Operand::for_dense(arch, format, (dtype, activations), options.exact_weights, [m, k]);
                        let problem = Problem::new(queue.gpu(), packed, m, operand);
                        (Some(problem), TunedTilings::of_process().find(queue.gpu(), packed, &problem))
                    }
                };
                cases.extend(tilings(problem, tuned, options).into_iter().map(|tiling| (m, tiling)));
            }
            on_all_cores(stream, &cases, |stream, &(m, tiling)| {
                linear(0, tiling).run(stream, x.view().narrow(0, 0..m)?, &mut Tensor::zeros(stream, dtype, [m, n])?)
            })?;

            for (m, tiling) in cases {
                let x = x.view().narrow(0, 0..m)?;
                let mut y = y.view_mut().narrow(0, 0..m)?;
                poison(stream, y.view_mut())?;
                let flow = report(Measurement {
                    op,
                    format,
                    activations,
                    shape: [m, n, k],
                    tiling: tiling.map(|tiling| tiling.to_string()),
                    seconds: time(stream, copies.len(), |copy| linear(copy, tiling).run(stream, x, &mut y))?,
                    error: sampled_error(stream, format, y.view(), |token| {
                        Ok((reference.view().select(0, token)?, &blocks))
                    })?,
                    bound: sampled_bound(format, (dtype, activations), m * n),
                    bytes: (blocks.len() + dtype.size() * m * (n + k)) as f64,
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

/// The tiling that a call would take, or if they are asked for all the candidates. The CPU has no problem and no tiling.
pub(crate) fn tilings(problem: Option<Problem>, tuned: Option<Tiling>, options: &Options) -> Vec<Option<Tiling>> {
    match problem {
        None => vec![None],
        Some(problem) if options.tilings => problem.candidates().into_iter().map(Some).collect(),
        Some(problem) => vec![tuned.or(Some(problem.choose()))],
    }
}

/// The error of the matrix `y`. For each of its rows, `operands` gives the activations and the weight's blocks.
pub(crate) fn sampled_error<'a>(
    stream: &Stream,
    format: Format,
    y: View,
    operands: impl Fn(usize) -> Result<(View<'a>, &'a [u8])>,
) -> Result<f64> {
    let tokens = spread(y.shape()[0], SAMPLED_ROWS);
    let rows = spread(y.shape()[1], SAMPLED_OUTPUTS / tokens.len().max(1));
    let (mut got, mut want) = (Vec::new(), Vec::new());
    for token in tokens {
        let (x, blocks) = operands(token)?;
        let x = x.to_f32_vec(stream)?;
        let outputs = y.select(0, token)?.to_f32_vec(stream)?;
        let row_bytes = format.row_bytes(x.len())?;
        let mut weight = vec![0.0; rows.len() * x.len()];
        let decode =
            |(values, row): (&mut [f32], &usize)| format.decode(&blocks[row * row_bytes..][..row_bytes], values);
        weight.par_chunks_mut(x.len().max(1)).zip(&rows).try_for_each(decode)?;
        got.extend(rows.iter().map(|&row| outputs[row]));
        want.extend(super::cases::reference(&x, &weight, [1, rows.len(), x.len()]));
    }
    Ok(relative_error(&got, &want))
}

/// The bound for a matmul of so many outputs. A handful may all happen to lie near zero, which makes their relative
/// error large though nothing is wrong, so the bound grows as they get fewer.
pub(crate) fn sampled_bound(format: Format, kind @ (dtype, _): Kind, outputs: usize) -> f64 {
    bound(format, kind, dtype) * ENOUGH_OUTPUTS.div_ceil(outputs.max(1)) as f64
}

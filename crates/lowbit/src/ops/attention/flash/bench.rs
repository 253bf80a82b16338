use super::cases::{Call, Values};
use crate::error::require;
use crate::ops::attention::linear;
use crate::testing::{
    COLD_BYTES, Measurement, Options, Random, Report, bound, or, poison, round_all, sampled_rows_error, time,
};
use crate::{Activations, Attention, DType, DeviceKind, Format, Result, Stream, Tensor};

/// As in Llama-3-8B.
const HEADS: [usize; 2] = [32, 8];
const D: usize = 128;

/// Causal attention of M queries in bf16 over N keys. The format is that of the keys and values.
///
/// A prefill in bf16 is followed by linear attention on as many tokens and heads.
pub(crate) fn attention(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let (tokens, caches): (&[_], &[_]) = match stream.device().kind() {
        DeviceKind::Cpu => (&[1, 256], &[4096]),
        _ => (&[1, 2048, 8192], &[4096, 32768]),
    };
    // Of the chosen formats, those that a cache can have.
    let formats = or(&options.formats, &[Format::Bf16]).iter();
    let formats = Vec::from_iter(formats.filter_map(|&format| Some((format, format.to_string().parse().ok()?))));
    require!(!formats.is_empty(), Argument, "bench", "attention takes f32, f16, bf16, q8_0 or q4_0");
    for (format, dtype) in formats {
        for &m in or(&options.tokens, tokens) {
            for &n in if m <= 16 { caches } else { std::slice::from_ref(&m) } {
                if report(measure(stream, (format, dtype), [m, n])?).is_break() {
                    return Ok(());
                }
            }
            let linear = (m > 16 && dtype == DType::Bf16).then(|| linear::bench::measure(stream, HEADS[0], m, D));
            if linear.transpose()?.is_some_and(|case| report(case).is_break()) {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn measure(stream: &Stream, (format, dtype): (Format, DType), [m, n]: [usize; 2]) -> Result<Measurement> {
    let call = Call::new(DType::Bf16, HEADS, [m, n], D);
    let mut random = Random::named("attention");
    let mut shapes = call.shapes();
    let dtypes = [DType::Bf16, dtype, dtype];
    let qkv = shapes.map(|shape| random.gaussian(shape.iter().product(), DType::Bf16));
    shapes[1..].iter_mut().for_each(|shape| shape[3] /= dtype.block_len());
    let [q, k, _] = [0, 1, 2].map(|i| shapes[i].iter().product::<usize>() * dtypes[i].size());

    let tensor = |i: usize| Tensor::from_f32(stream, dtypes[i], &qkv[i], shapes[i]);
    let copies = (0..COLD_BYTES.div_ceil(q + 2 * k)).map(|_| Ok([tensor(0)?, tensor(1)?, tensor(2)?]));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let mut out = Tensor::zeros(stream, DType::Bf16, shapes[0])?;
    poison(stream, out.view_mut().rows("bench")?)?;
    let seconds = time(stream, copies.len(), |copy| {
        let [q, k, v] = &copies[copy];
        Attention::new().causal().run(stream, q, k, v, &mut out)
    })?;

    let values = Values { qkv: [0, 1, 2].map(|i| round_all(dtypes[i], &qkv[i])), ..Values::default() };
    let reference = |row| call.reference_row(&values, &[n as u32], row).0;
    Ok(Measurement {
        op: "attention",
        format,
        activations: Activations::Native,
        shape: [m, n, D],
        tiling: None,
        seconds,
        error: sampled_rows_error(stream, out.view().rows("bench")?, reference)?,
        bound: bound(&[DType::Bf16]),
        bytes: (2 * (q + k)) as f64,
        operations: (4 * HEADS[0] * D * (m * n - m * (m - 1) / 2)) as f64,
    })
}

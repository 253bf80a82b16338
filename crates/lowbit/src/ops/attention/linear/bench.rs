use super::cases::Call;
use crate::testing::{COLD_BYTES, Measurement, Random, bound, poison, sampled_rows_error, time};
use crate::{Activations, DType, Format, LinearAttention, Result, Stream, Tensor};

/// Causal linear attention in bf16, over `len` tokens.
pub(crate) fn measure(stream: &Stream, heads: usize, len: usize, d: usize) -> Result<Measurement> {
    let call = Call { heads: [1, heads], ..Call::new((DType::Bf16, [d; 2]), len) };
    let mut random = Random::named("linear");
    let shape = call.shapes()[0];
    let count = heads * len * d;
    let values = [(); 3].map(|()| random.gaussian(count, DType::Bf16));
    let tensor = |i: usize| Tensor::from_f32(stream, DType::Bf16, &values[i], shape);
    let copies = (0..COLD_BYTES.div_ceil(6 * count)).map(|_| Ok([tensor(0)?, tensor(1)?, tensor(2)?]));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let mut out = Tensor::zeros(stream, DType::Bf16, shape)?;
    poison(stream, out.view_mut().rows("bench")?)?;
    let seconds = time(stream, copies.len(), |copy| {
        let [q, k, v] = &copies[copy];
        LinearAttention::new().causal().run(stream, q, k, v, &mut out)
    })?;

    let features = Call::features(&values);
    let reference = |row| call.reference_row(&features, &values[2], row);
    Ok(Measurement {
        op: "linear_attention",
        format: Format::Bf16,
        activations: Activations::Native,
        shape: [len, len, d],
        tiling: None,
        seconds,
        error: sampled_rows_error(stream, out.view().rows("bench")?, &reference)?,
        bound: bound(&[DType::Bf16]),
        bytes: (8 * count) as f64,
        operations: (4 * count * d) as f64,
    })
}

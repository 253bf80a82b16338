use super::cases::gated_reference;
use crate::testing::{Measurement, Random, Timed, cold_copies, poison, sampled_rows_error, time};
use crate::{DType, Result, RmsNorm, Stream, Tensor};

const EPSILON: f32 = 1e-6;

/// The gated RMSNorm on `[tokens, heads, d]`.
pub(crate) fn measure_gated(
    stream: &Stream,
    dtype: DType,
    shape @ [tokens, heads, d]: [usize; 3],
) -> Result<Measurement> {
    let mut random = Random::named("gated norm");
    let count = tokens * heads * d;
    let [x, gate, gains] = [count, count, d].map(|count| random.gaussian(count, dtype));
    let weight = Tensor::from_slice(stream, &gains, [d])?;
    let copies = cold_copies(stream, [(dtype, &x, &shape), (dtype, &gate, &shape)])?;
    let mut y = Tensor::zeros(stream, dtype, shape)?;
    poison(stream, y.view_mut().rows("bench")?)?;
    let seconds = time(stream, copies.len(), |copy| {
        RmsNorm::new(EPSILON).weight(&weight).run_gated(stream, &copies[copy][0], &copies[copy][1], &mut y)
    })?;
    let reference = |row: usize| gated_reference([&x[row * d..][..d], &gate[row * d..][..d], &gains], EPSILON, false);
    let error = sampled_rows_error(stream, y.view().rows("bench")?, &reference)?;
    Timed { op: "gated_rms_norm", dtype, shape, seconds, elements: 3 * count, operations: 8 * count }.with_error(error)
}

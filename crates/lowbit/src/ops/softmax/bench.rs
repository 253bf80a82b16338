use super::cases::reference as softmax;
use crate::ops::norm::cases::reference as norm;
use crate::testing::{COLD_BYTES, Measurement, Options, Random, Report, bound, or, poison, sampled_rows_error, time};
use crate::{Activations, DType, DeviceKind, Format, Result, RmsNorm, Softmax, Stream, Tensor};

const WIDTH: usize = 4096;
const EPSILON: f32 = 1e-6;

/// RMSNorm and softmax, on M rows of bf16.
pub(crate) fn rows(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let mut random = Random::named("rows");
    let gains = random.gaussian(WIDTH, DType::Bf16);
    let weight = Tensor::from_f32(stream, DType::Bf16, &gains, [WIDTH])?;
    for &m in or(&options.tokens, if stream.device().kind() == DeviceKind::Cpu { &[512] } else { &[8192] }) {
        let values = random.gaussian(m * WIDTH, DType::Bf16);
        let copies = COLD_BYTES.div_ceil(2 * m * WIDTH).min(256);
        let xs = (0..copies).map(|_| Tensor::from_f32(stream, DType::Bf16, &values, [m, WIDTH]));
        let xs = xs.collect::<Result<Vec<_>>>()?;
        let mut y = Tensor::zeros(stream, DType::Bf16, [m, WIDTH])?;
        for (op, normalizes) in [("rms_norm", true), ("softmax", false)] {
            poison(stream, y.view_mut())?;
            let seconds = time(stream, copies, |copy| match normalizes {
                true => RmsNorm::new(EPSILON).weight(&weight).run(stream, &xs[copy], &mut y),
                false => Softmax::new().run(stream, &xs[copy], &mut y),
            })?;
            let error = sampled_rows_error(stream, y.view(), &|row| {
                let x = &values[row * WIDTH..][..WIDTH];
                if normalizes { norm(x, WIDTH, false, EPSILON, [&gains, &[]]) } else { softmax(x, WIDTH, 1.0) }
            })?;
            let flow = report(Measurement {
                op,
                format: Format::Bf16,
                activations: Activations::Native,
                shape: [m, WIDTH, 0],
                tiling: None,
                seconds,
                error,
                bound: bound(&[DType::Bf16]),
                bytes: (4 * m * WIDTH) as f64,
                operations: (4 * m * WIDTH) as f64,
            });
            if flow.is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

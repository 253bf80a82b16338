use crate::ops::tensor::noise::Noise;
use crate::testing::{Options, Report, Timed, by_device, time};
use crate::{Adam, DType, Parameter, Result, Stream, Tensor, copy};

const RATE: f64 = 1e-2;
const DECAY: f64 = 0.1;

/// A step of AdamW on f32 parameters.
pub(crate) fn optim(stream: &Stream, _: &Options, report: Report) -> Result<()> {
    let count = by_device(stream, 10_000_000, 100_000_000);
    let shape = [count / 1000, 1000];
    let noise = |name| Noise::new(stream, name, DType::F32, &shape);
    let start = noise("weights")?;
    let gradient = noise("gradient")?;
    let step = |[weights, first, second, steps]: &mut [Tensor; 4]| {
        let parameter = Parameter::new(&gradient.tensor, weights).moments(first, second);
        Adam::new(RATE).decoupled_weight_decay(DECAY).run(stream, [parameter], steps)
    };
    let fresh = || -> Result<_> {
        let zeros = || Tensor::zeros(stream, DType::F32, shape);
        let mut state = [zeros()?, zeros()?, zeros()?, Tensor::zeros(stream, DType::U32, [])?];
        copy(stream, &start.tensor, &mut state[0])?;
        Ok(state)
    };
    let mut state = fresh()?;
    let seconds = time(stream, 1, |_| step(&mut state))?;

    // In the first step, the moments are the gradient and its square.
    state = fresh()?;
    step(&mut state)?;
    let reference = |row, column| {
        let w = start.values.at(row * shape[1] + column);
        let g = gradient.values.at(row * shape[1] + column);
        w * (1.0 - RATE * DECAY) - RATE * g / (g.abs() + 1e-8)
    };
    let (elements, operations) = (7 * count, 12 * count);
    let timed = Timed { op: "adamw", dtype: DType::F32, shape: [1, count, 0], seconds, elements, operations };
    timed.report((stream, report), state[0].view(), reference).map(drop)
}

use super::cases::Call;
use crate::ops::attention::slots::cases::Sequences;
use crate::testing::{Measurement, Random, Timed, cold_copies, poison, time};
use crate::{DType, Result, ShortConv, Stream, Tensor};

/// The convolution of Qwen 3.5, on so many sequences of so many tokens.
pub(crate) fn measure(
    stream: &Stream,
    dtype: DType,
    shape @ [len, sequences, channels]: [usize; 3],
) -> Result<Measurement> {
    let call = Call::new(dtype, Sequences::of(&vec![len; sequences]), channels);
    let mut random = Random::named("short conv");
    let shapes = [0, 1, 2].map(|operand| call.shape(operand));
    let [x, weight, state] = shapes.each_ref().map(|shape| random.gaussian(shape.iter().product(), dtype));
    let operands =
        [(dtype, &x[..], &shapes[0][..]), (DType::F32, &weight, &shapes[1]), (DType::F32, &state, &shapes[2])];
    let mut copies = cold_copies(stream, operands)?;
    let batch = call.batch.on(stream)?;
    let mut out = Tensor::zeros(stream, dtype, &shapes[0])?;
    let run = |[x, weight, state]: &mut [Tensor; 3], out: &mut Tensor| {
        ShortConv::new(&*weight).silu().run(stream, batch.slots(), &*x, state, out)
    };
    let seconds = time(stream, copies.len(), |copy| run(&mut copies[copy], &mut out))?;

    copies[0][2].view_mut().copy_from_slice(stream, &state)?;
    poison(stream, out.view_mut())?;
    run(&mut copies[0], &mut out)?;
    let count = x.len();
    let state_bytes = (weight.len() + 2 * sequences * (call.width - 1) * channels) * size_of::<f32>();
    let elements = 2 * count + state_bytes / dtype.size();
    let values = [x, weight, state, vec![], vec![], vec![]];
    let timed = Timed { op: "short_conv", dtype, shape, seconds, elements, operations: 2 * call.width * count };
    timed.check(stream, out.view(), |token, channel| call.output(&values, token, channel))
}

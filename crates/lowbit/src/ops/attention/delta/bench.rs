use super::cases::{Call, OUT, STATE};
use crate::ops::attention::short_conv;
use crate::ops::attention::slots::cases::Sequences;
use crate::ops::norm;
use crate::testing::{
    Measurement, Options, Random, Report, Timed, by_device, cold_copies, or, relative_error, spread, time,
};
use crate::{DType, Result, Stream, Tensor, fill};

/// The key heads and the value heads of Qwen3.5-9B, and their size.
const HEADS: [usize; 2] = [16, 32];
const D: usize = 128;
/// The numbers of sequences in a decode step.
const STEPS: [usize; 3] = [1, 8, 64];
/// The heads of the last sequence that are held against the reference.
const SAMPLED_HEADS: usize = 2;

/// The three ops of a recurrent layer, on N sequences of M tokens: a prompt, or a decode step.
pub(crate) fn recurrent(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let dtype = options.dtype();
    for &len in or(&options.tokens, by_device(stream, &[1, 256][..], &[1, 512, 2048, 8192])) {
        for &sequences in if len == 1 { &STEPS[..] } else { &[1] } {
            let channels = (2 * HEADS[0] + HEADS[1]) * D;
            if report(short_conv::bench::measure(stream, dtype, [len, sequences, channels])?).is_break()
                || report(measure(stream, dtype, len, sequences)?).is_break()
                || report(norm::bench::measure_gated(stream, dtype, [len * sequences, HEADS[1], D])?).is_break()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn measure(stream: &Stream, dtype: DType, len: usize, sequences: usize) -> Result<Measurement> {
    let call = Call::new(dtype, Sequences::of(&vec![len; sequences]), HEADS, [D; 2]);
    let values = call.values(&mut Random::named("delta rule"));
    let shapes: [_; OUT] = std::array::from_fn(|i| call.shape(i));
    let operands: [_; OUT] = std::array::from_fn(|i| (call.operands[i].0, &values[i][..], &shapes[i][..]));
    let mut copies = cold_copies(stream, operands)?;
    let batch = call.batch.on(stream)?;
    let mut out = Tensor::zeros(stream, dtype, call.shape(OUT))?;
    let run = |[inputs @ .., state]: &mut [Tensor; OUT], out: &mut Tensor| {
        call.launch(stream, batch.slots(), inputs.each_ref().map(Tensor::view), state.view_mut(), out.view_mut())
    };
    let seconds = time(stream, copies.len(), |copy| run(&mut copies[copy], &mut out))?;

    copies[0][STATE].view_mut().copy_from_slice(stream, &values[STATE])?;
    fill(stream, f32::NAN, &mut out)?;
    run(&mut copies[0], &mut out)?;
    let (tokens, slot) = call.batch.iter().last().expect("there is a sequence");
    let (mut got, mut want) = (Vec::new(), Vec::new());
    let whole = out.view().narrow(0, tokens.clone())?.to_f32_vec(stream)?;
    for head in spread(HEADS[1], SAMPLED_HEADS) {
        got.extend(whole.chunks(D).skip(head).step_by(HEADS[1]).flatten());
        want.extend(&call.reference_head(&values, (tokens.clone(), slot), head)[0]);
    }

    let state_len = HEADS[1] * D * D;
    let elements = 2 * sequences * (len * (HEADS[0] + HEADS[1]) * D + state_len * size_of::<f32>() / dtype.size());
    let operations = 6 * sequences * len * state_len;
    let timed = Timed { op: "delta_rule", dtype, shape: [len, sequences, D], seconds, elements, operations };
    timed.with_error(relative_error(&got, &want))
}

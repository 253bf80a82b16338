use lowbit_gpu::{Stream, Template, kernel_args};

use super::{MAX_WIDTH, Problem};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::attention::slots::BatchArgs;
use crate::{Result, ViewMut};

kernel_args! {
    struct ShortConvArgs {
        batch: BatchArgs,
        x: Strided,
        input_gate: Strided,
        output_gate: Strided,
        weight: Strided,
        bias: Strided,
        state: Strided,
        out: Strided,
        channels: u32,
        run_len: u32,
        silu: u32,
    }
}

static SHORT_CONV: Template = template("ShortConv", "ops/attention/short_conv/short_conv.cu", ShortConvArgs::DECL);

/// The tokens that a thread takes. It reads the weights and the tokens before them too, so runs are as long as leaves
/// each SM its threads. With at least the width, only a sequence's first run reaches back to the state.
const MIN_RUN: usize = MAX_WIDTH;
const MAX_RUN: usize = 64;
const THREADS_PER_SM: usize = 1024;

pub(super) fn run(stream: &Stream, problem: &Problem, state: &ViewMut, out: &ViewMut) -> Result<()> {
    let gpu = stream.gpu();
    let &Problem { op, ref batch, channels, width, .. } = problem;
    let chunks = channels.div_ceil(CHUNK);
    let even_share = batch.tokens * chunks / (gpu.sm_count() as usize * THREADS_PER_SM);
    let run_len = even_share.next_power_of_two().clamp(MIN_RUN, MAX_RUN);
    let is_whole = channels.is_multiple_of(CHUNK);
    let bias = Strided::optional(stream, op.bias);
    let flat_weight = op.weight.reshape([channels * width]).ok().filter(|_| is_whole);
    let weight_type = flat_weight.and_then(|flat| Strided::common_type(&[Strided::input(stream, flat), bias]));
    let args = ShortConvArgs {
        batch: batch.args(stream),
        x: Strided::input(stream, problem.x),
        input_gate: Strided::optional(stream, op.input_gate),
        output_gate: Strided::optional(stream, op.output_gate),
        weight: Strided::input(stream, weight_type.and(flat_weight).unwrap_or(op.weight)),
        bias,
        state: Strided::output(stream, state),
        out: Strided::output(stream, out),
        channels: channels as u32,
        run_len: run_len as u32,
        silu: op.silu.into(),
    };
    let dtype = Strided::common_type(&[args.x, args.input_gate, args.output_gate, args.out])
        .filter(|_| is_whole && args.state.aligned != 0);
    let decodes = batch.is_decode_step() && dtype.is_some();
    let [dtype, weight_type] = [dtype, weight_type].map(|known| known.unwrap_or("Any".into()));
    let has_gates = op.input_gate.is_some() || op.output_gate.is_some();
    let kernel = gpu.kernel(&SHORT_CONV, &[dtype, weight_type, width.into(), has_gates.into(), decodes.into()])?;
    let runs = (batch.sequences * batch.longest.div_ceil(run_len)) as u64;
    let blocks = runs.saturating_mul(chunks.div_ceil(kernel.threads() as usize) as u64);
    // SAFETY: the kernel touches the views within their shapes, having held each slot and start against them.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}

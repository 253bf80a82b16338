//! Timing a call.
//!
//! On a GPU a figure is the median replay of a graph of many calls, over their number. The calls go round enough copies
//! of the weight that none is found in a cache, each waits for the one before it, and the data is random.

use std::time::Duration;

use rayon::prelude::*;

use crate::{DType, DeviceKind, Result, Stream, Tensor};

/// Makes each case's call once on a GPU, on all the host's cores, so that their kernels compile side by side.
pub(crate) fn on_all_cores<T: Sync>(
    stream: &Stream,
    cases: &[T],
    call: impl Fn(&Stream, &T) -> Result<()> + Sync,
) -> Result<()> {
    let device = stream.device();
    stream.synchronize()?;
    if device.kind() == DeviceKind::Cpu {
        return Ok(());
    }
    cases.par_iter().try_for_each(|case| {
        let stream = device.stream()?;
        call(&stream, case)?;
        stream.synchronize()
    })
}

/// The bytes that calls must go round so that no cache holds them.
pub(crate) const COLD_BYTES: usize = 200 << 20;
/// A call on operands so small that more copies would be needed takes as long as its launch.
const MAX_COPIES: usize = 512;

/// Enough copies of some operands for that. Each is given as its type, its values and its shape.
pub(crate) fn cold_copies<const N: usize>(
    stream: &Stream,
    operands: [(DType, &[f32], &[usize]); N],
) -> Result<Vec<[Tensor; N]>> {
    let bytes: usize = operands.iter().map(|(dtype, values, _)| values.len() * dtype.size()).sum();
    let copy = |_| {
        let tensors = operands.iter().map(|&(dtype, values, shape)| Tensor::from_f32(stream, dtype, values, shape));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?.into_iter();
        Ok(std::array::from_fn(|_| tensors.next().expect("there is one for each operand")))
    };
    (0..COLD_BYTES.div_ceil(bytes.max(1)).min(MAX_COPIES)).map(copy).collect()
}

/// On the CPU a case runs for about this long, in a number of rounds within these limits.
const CPU_SECONDS: f64 = 0.2;
const MIN_CPU_ROUNDS: usize = 3;
const MAX_CPU_ROUNDS: usize = 1000;
/// On a GPU a graph runs for about this long, beside which its own launch is nothing, and is replayed so often.
const GRAPH_SECONDS: f64 = 1.5e-3;
const GRAPH_ROUNDS: usize = 11;
/// Before that comes a pause of so many calls' time, so that one case's power draw does not slow the next.
const PAUSE_CALLS: f64 = 500.0;
const MAX_PAUSE_SECONDS: f64 = 0.1;
/// What a call counts as if the clock does not see it.
const MIN_SECONDS: f64 = 1e-7;

/// The seconds of a call. `call` is given the number of the copy to use, below `copies`.
pub(crate) fn time(stream: &Stream, copies: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    time_dyn(stream, copies, &mut call)
}

/// One copy of this serves all benchmarks.
fn time_dyn(stream: &Stream, copies: usize, call: &mut dyn FnMut(usize) -> Result<()>) -> Result<f64> {
    let once = median_seconds(stream, 1, &mut |_| call(0))?.max(MIN_SECONDS);
    if stream.device().kind() == DeviceKind::Cpu {
        let rounds = ((CPU_SECONDS / once) as usize).clamp(MIN_CPU_ROUNDS, MAX_CPU_ROUNDS);
        return median_seconds(stream, rounds, &mut |round| call(round % copies));
    }
    let calls = ((GRAPH_SECONDS / once) as usize).max(1).next_multiple_of(copies);
    let graph = stream.capture(|| (0..calls).try_for_each(|i| call(i % copies)))?;
    std::thread::sleep(Duration::from_secs_f64((once * PAUSE_CALLS).min(MAX_PAUSE_SECONDS)));
    Ok(median_seconds(stream, GRAPH_ROUNDS, &mut |_| stream.replay(&graph))? / calls as f64)
}

/// Of so many rounds of `work`, after one that warms up.
fn median_seconds(stream: &Stream, rounds: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut events = Vec::new();
    for round in 0..=rounds {
        work(round)?;
        events.push(stream.record()?);
    }
    let mut times = events.windows(2).map(|pair| pair[1].elapsed_since(&pair[0])).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[rounds / 2].as_secs_f64())
}

//! Timing a call.
//!
//! On a GPU a figure is the median replay of a graph of many calls, over their number. The calls go round enough copies
//! of the weight that none is found in a cache, each waits for the one before it, and the data is random.

use std::time::Duration;

use rayon::prelude::*;

use crate::{DeviceKind, Result, Stream};

/// Makes each case's call once on a GPU, on all the host's cores, so that their kernels compile side by side.
pub(crate) fn on_all_cores<T: Sync>(
    stream: &Stream,
    cases: &[T],
    call: impl Fn(&Stream, &T) -> Result<()> + Sync,
) -> Result<()> {
    let device = stream.device();
    stream.synchronize()?;
    cases.par_iter().filter(|_| device.kind() != DeviceKind::Cpu).try_for_each(|case| {
        let stream = device.stream()?;
        call(&stream, case)?;
        stream.synchronize()
    })
}

/// The bytes that calls must go round so that no cache holds them.
pub(crate) const COLD_BYTES: usize = 200 << 20;

/// The seconds of a call. `call` is given the number of the copy to use, below `copies`.
pub(crate) fn time(stream: &Stream, copies: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let timed = |work: &mut dyn FnMut() -> Result<()>, rounds: usize| -> Result<f64> {
        let mut events = Vec::new();
        for _ in 0..=rounds {
            work()?;
            events.push(stream.record()?);
        }
        let mut times = events.windows(2).map(|pair| pair[1].elapsed_since(&pair[0])).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[rounds / 2].as_secs_f64())
    };
    let once = timed(&mut || call(0), 1)?.max(1e-7);
    if stream.device().kind() == DeviceKind::Cpu {
        let mut turns = (0..copies).cycle();
        return timed(&mut || call(turns.next().unwrap_or(0)), ((0.2 / once) as usize).clamp(3, 1000));
    }
    let calls = ((1.5e-3 / once) as usize).max(1).next_multiple_of(copies);
    let graph = stream.capture(|| (0..calls).try_for_each(|i| call(i % copies)))?;
    // A pause in proportion to the work, so that one case's power draw does not slow the next.
    std::thread::sleep(Duration::from_secs_f64((once * 500.0).min(0.1)));
    Ok(timed(&mut || stream.replay(&graph), 11)? / calls as f64)
}

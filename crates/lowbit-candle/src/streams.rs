//! The stream of lowbit's that stands for a device of candle's. Each thread keeps its own.

use candle_core::{Device, Error, Result};
use lowbit::Stream;

/// Calls `work` with this thread's stream for `device`, as for loading a [`Weight`](lowbit::Weight).
///
/// An index that was out of range on the CPU is this call's error, and on a GPU a later call's.
pub fn with_stream<T>(device: &Device, work: impl FnOnce(&Stream) -> lowbit::Result<T>) -> Result<T> {
    thread_local! {
        static CPU: lowbit::Result<Stream> = lowbit::Device::cpu().stream();
    }
    let checked = |stream: &Stream| work(stream).and_then(|result| stream.poll().map(|()| result)).map_err(Error::wrap);
    match device {
        Device::Cpu => CPU.with(|stream| checked(stream.as_ref().map_err(Error::msg)?)),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => checked(&crate::cuda::stream(device)?.stream),
        _ => Err(unsupported(device)),
    }
}

pub(crate) fn unsupported(device: &Device) -> Error {
    Error::msg(format!("lowbit-candle runs on the CPU, and with its feature `cuda` on CUDA; not on {device:?}"))
}

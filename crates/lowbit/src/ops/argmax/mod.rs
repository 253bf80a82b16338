//! The place of each row's largest value.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Result, Stream, View, ViewMut};

/// Writes the index of the largest value of each row. `x` is `[…, N]` of any float type, and `out` is `[…]` of u32.
///
/// Of equal values the first wins, and the two zeros are equal. A NaN is larger than any number, as in NumPy.
pub fn argmax<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    const OP: &str = "argmax";
    let (x, out) = (x.into(), out.into());
    x.require_floats(stream, OP, "x")?;
    out.require_indices(stream, OP, "out")?;
    let fits = x.shape().split_last().is_some_and(|(_, leading)| leading == out.shape());
    require!(fits, Shape, OP, "out is {:?}, but x is {:?}", out.shape(), x.shape());
    let x = x.rows(OP)?;
    let (rows, n) = (x.shape()[0], x.shape()[1]);
    require!(rows == 0 || (1..=MAX_EXTENT).contains(&n), Shape, OP, "rows are {n} long, not 1 to {MAX_EXTENT}");
    let out = out.reshape([rows])?;
    match &stream.queue {
        _ if rows == 0 => Ok(()),
        Queue::Cpu(cpu) => cpu::run(cpu, x, out),
        Queue::Gpu(queue) => gpu::run(queue, x, out),
    }
}

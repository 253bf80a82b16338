//! The largest magnitude of each block of a row.

use super::Reduce;
use crate::error::require;
use crate::{Result, Stream, View, ViewMut};

/// Writes the largest magnitude of each `block` values of a row, or NaN if one of them is NaN.
///
/// `x` is `[…, N]` and `out` is `[…, ⌈N / block⌉]`, each f32, f16 or bf16.
pub fn block_absmax<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    block: usize,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    const OP: &str = "block_absmax";
    let (x, out) = (x.into(), out.into());
    x.require_floats(stream, OP, "x")?;
    out.require_floats(stream, OP, "out")?;
    require!(block > 0, Argument, OP, "a block has no values");
    let rows = x.rows(OP)?;
    let (leading, blocks) = (&x.shape()[..x.shape().len() - 1], rows.shape()[1].div_ceil(block));
    let fits = out.shape().split_last() == Some((&blocks, leading));
    require!(fits, Shape, OP, "out is {:?}, but x is {:?}, in {blocks} blocks a row", out.shape(), x.shape());
    let ([count, len], mut out) = ([rows.shape()[0], rows.shape()[1]], out.rows(OP)?);
    let (whole, end) = (len / block, len - len % block);
    if whole > 0 {
        let blocks = rows.narrow(1, 0..end)?.reshape([count, whole, block])?;
        Reduce::AbsMax.apply(OP, stream, blocks, &[2], out.view_mut().narrow(1, 0..whole)?)?;
    }
    if end < len {
        Reduce::AbsMax.apply(OP, stream, rows.narrow(1, end..len)?, &[1], out.narrow(1, whole..blocks)?)?;
    }
    Ok(())
}

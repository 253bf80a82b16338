//! The largest magnitude of each block of a row.

use super::{Reduce, gpu};
use crate::error::require;
use crate::stream::Queue;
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
    let leading = &x.shape()[..x.shape().len() - 1];
    let blocks = rows.shape()[1].div_ceil(block);
    let fits = out.shape().split_last() == Some((&blocks, leading));
    require!(fits, Shape, OP, "out is {:?}, but x is {:?}, in {blocks} blocks a row", out.shape(), x.shape());
    let [count, len] = [rows.shape()[0], rows.shape()[1]];
    let mut out = out.rows(OP)?;
    let whole = len / block;
    let end = len - len % block;
    let long = rows.narrow(1, 0..end)?.reshape([count, whole, block.min(len)])?;
    let short = rows.narrow(1, end..len)?.reshape([count, blocks - whole, len - end])?;
    let parts = [(long, 0..whole), (short, whole..blocks)];
    match &stream.queue {
        Queue::Gpu(queue) if count > 0 && whole > 0 && end < len => {
            let [long, short] = parts.map(|(x, columns)| -> Result<_> {
                let call = Reduce::AbsMax.checked(OP, stream, x, &[2], out.view_mut().narrow(1, columns)?)?;
                Ok(gpu::Reduction::new(queue, call))
            });
            gpu::run_both(queue, [long?, short?])
        }
        _ => parts
            .into_iter()
            .try_for_each(|(x, columns)| Reduce::AbsMax.apply(OP, stream, x, &[2], out.view_mut().narrow(1, columns)?)),
    }
}

#[cfg(test)]
mod tests {
    use lowbit_gpu::Gpu;

    use crate::{DType, Device, Tensor};

    #[test]
    fn rows_that_end_in_a_short_block_are_one_launch() {
        let gpu = Gpu::survey("sm_120").unwrap();
        let stream = Device(Some(gpu.clone())).stream().unwrap();
        let [x, mut out] = [4100, 33].map(|len| Tensor::zeros(&stream, DType::F16, [64, len]).unwrap());
        super::block_absmax(&stream, &x, 128, &mut out).unwrap();
        assert_eq!(Vec::from_iter(gpu.instances().iter().map(|instance| instance.template.name)), ["ReduceBoth"]);
    }
}

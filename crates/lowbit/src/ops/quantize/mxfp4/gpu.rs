use lowbit_gpu::{Stream, Template, kernel_args};

use super::{Order, PADDING_SCALE};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::quantize::grid::Grid;
use crate::{Result, View, ViewMut};

kernel_args! {
    struct EncodeArgs {
        x: Strided,
        codes: Strided,
        scales: Strided,
        grid: Grid,
        rows: u64,
        chunks: u64,
        /// The rows and the blocks of shuffled scales, with their padding. Zeros for plain ones.
        shuffled: [u64; 2],
        padding: u32,
    }
}

static ENCODE: Template = template("EncodeMxfp4", "ops/quantize/mxfp4/encode.cu", EncodeArgs::DECL);

pub(super) fn run(stream: &Stream, x: View, grid: Grid, codes: ViewMut, scales: ViewMut, order: Order) -> Result<()> {
    let kernel = stream.gpu().kernel(&ENCODE, &[])?;
    let [rows, chunks] = [x.shape()[0], x.shape()[1] / CHUNK].map(|size| size as u64);
    let shuffled = [0, 1].map(|dim| if order == Order::Shuffled { scales.shape()[dim] as u64 } else { 0 });
    let threads = (rows * chunks).max(shuffled[0] * shuffled[1]);
    let [codes, scales] = [&codes, &scales].map(|out| Strided::output(stream, out));
    let args = EncodeArgs {
        x: Strided::input(stream, x),
        codes,
        scales,
        grid,
        rows,
        chunks,
        shuffled,
        padding: PADDING_SCALE.into(),
    };
    // SAFETY: the kernel reads `rows` rows of `chunks`, and writes their codes and scales, which the views have room for.
    // Shuffled scales are contiguous and whole tiles, so each place in their shape has one in their memory.
    Ok(unsafe { stream.launch(&kernel, threads.div_ceil(kernel.threads().into()), &args) }?)
}

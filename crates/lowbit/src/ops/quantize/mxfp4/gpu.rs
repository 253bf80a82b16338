use lowbit_gpu::{Stream, Template, kernel_args};

use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::quantize::grid::Grid;
use crate::{Result, View, ViewMut};

kernel_args! {
    struct EncodeArgs { x: Strided, codes: Strided, scales: Strided, grid: Grid, rows: u64, chunks: u64 }
}

static ENCODE: Template = template("EncodeMxfp4", "ops/quantize/mxfp4/encode.cu", EncodeArgs::DECL);

pub(super) fn run(stream: &Stream, x: View, grid: Grid, codes: ViewMut, scales: ViewMut) -> Result<()> {
    let kernel = stream.gpu().kernel(&ENCODE, &[])?;
    let [rows, chunks] = [x.shape()[0], x.shape()[1] / CHUNK].map(|size| size as u64);
    let [codes, scales] = [&codes, &scales].map(|out| Strided::output(stream, out));
    let args = EncodeArgs { x: Strided::input(stream, x), codes, scales, grid, rows, chunks };
    // SAFETY: the kernel reads `rows` rows of `chunks`, and writes their codes and scales, which the views have room for.
    Ok(unsafe { stream.launch(&kernel, (rows * chunks).div_ceil(kernel.threads().into()), &args) }?)
}

use lowbit_gpu::{Stream, Template, kernel_args, source};

use crate::ops::strided::{CHUNK, STRIDED, Strided};
use crate::{Result, View, ViewMut};

kernel_args! {
    struct AbsmaxArgs { x: Strided, out: Strided, rows: u64, len: u64, block: u64, blocks: u64, lanes: u32 }
}

static ABSMAX: Template =
    Template { name: "Absmax", sources: &[STRIDED, source!("absmax.cu")], args: AbsmaxArgs::DECL };

pub(super) fn run(stream: &Stream, x: View, block: usize, out: ViewMut) -> Result<()> {
    let kernel = stream.gpu().kernel(&ABSMAX, &[])?;
    let lanes = block.div_ceil(CHUNK).next_power_of_two().min(stream.gpu().arch().wave as usize) as u32;
    let [rows, len, block, blocks] = [x.shape()[0], x.shape()[1], block, out.shape()[1]].map(|size| size as u64);
    let (x, out) = (Strided::input(stream, x), Strided::output(stream, &out));
    let args = AbsmaxArgs { x, out, rows, len, block, blocks, lanes };
    // SAFETY: the kernel reads `rows` rows of `len` and writes as many of `blocks`, which are the views' shapes.
    Ok(unsafe { stream.launch(&kernel, (rows * blocks).div_ceil((kernel.threads() / lanes).into()), &args) }?)
}

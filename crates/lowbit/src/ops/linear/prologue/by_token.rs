//! The prologue that only rounds, with a scale for each token. by_token.cu has the kernel.

use lowbit_gpu::{Out, Stream, Template, kernel_args};

use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::linear::operand::Operand;
use crate::ops::quantize::grid::Grid;
use crate::{Result, View};

kernel_args! {
    struct ByTokenArgs { x: Strided, out: Out, out_stride: u64, grid: Grid, k: u32 }
}

static ROUND_BY_TOKEN: Template = template("RoundByToken", "ops/linear/prologue/by_token.cu", ByTokenArgs::DECL);

const MIN_THREADS: usize = 256;
const MAX_THREADS: usize = 1024;
/// Those that a thread holds.
const MAX_CHUNKS: usize = 4;
pub(crate) const MAX_COLUMNS: usize = MAX_THREADS * MAX_CHUNKS * CHUNK;

/// Writes the matrix `x` to `out`, as bf16 or as the codes that wgmma takes.
///
/// # Safety
/// `out` is this stream's address of as many rows of `out_stride` bytes, aligned to 16, each with room for the operand's
/// row and its tail. K is a multiple of 32 up to [`MAX_COLUMNS`], and of 64 for codes.
pub(super) unsafe fn round(
    stream: &Stream,
    x: View,
    (grid, operand): (Grid, Operand),
    out: Out,
    out_stride: usize,
) -> Result<()> {
    let [m, k] = [x.shape()[0], x.shape()[1]];
    let x = Strided::input(stream, x);
    let threads = k.div_ceil(MAX_CHUNKS * CHUNK).next_power_of_two().max(MIN_THREADS);
    let source = Strided::common_type(&[x]).unwrap_or("Any".into());
    let params = [source, operand.element(), threads.into(), k.div_ceil(threads * CHUNK).into()];
    let kernel = stream.gpu().kernel(&ROUND_BY_TOKEN, &params)?;
    let args = ByTokenArgs { x, out, out_stride: out_stride as u64, grid, k: k as u32 };
    // SAFETY: each block reads a row of `x`, and writes one of the caller's.
    Ok(unsafe { stream.launch(&kernel, m as u64, &args) }?)
}

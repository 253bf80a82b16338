use lowbit_gpu::{Out, Stream, Template, kernel_args, source};

use crate::ops::rank::RANK;
use crate::ops::strided::{CHUNK, STRIDED, Strided};
use crate::{Result, View, ViewMut};

kernel_args! {
    struct ArgmaxArgs { x: Strided, winners: Out, out: Out, out_stride: u64, n: u32, pieces: u32, piece_len: u32 }
}

static ARGMAX: Template =
    Template { name: "Argmax", sources: &[STRIDED, RANK, source!("argmax.cu")], args: ArgmaxArgs::DECL };

/// Blocks that keep a unit's memory pipeline full.
const BLOCKS_A_UNIT: usize = 8;

pub(super) fn run(stream: &Stream, x: View, out: ViewMut) -> Result<()> {
    let (rows, n, kernel) = (x.shape()[0], x.shape()[1], stream.gpu().kernel(&ARGMAX, &[])?);
    let wanted = (BLOCKS_A_UNIT * stream.gpu().units() as usize).div_ceil(rows);
    let piece_len = n.div_ceil(wanted).next_multiple_of(kernel.threads() as usize * CHUNK);
    let pieces = n.div_ceil(piece_len);
    let winners = (pieces > 1).then(|| stream.scratch(rows * pieces * size_of::<u64>())).transpose()?;
    let launch = |x: Option<View>, blocks: usize| {
        let args = ArgmaxArgs {
            x: Strided::optional(stream, x),
            winners: winners.as_ref().map_or(Out::NULL, |winners| stream.output(winners, 0)),
            out: out.output(stream),
            out_stride: out.strides()[0] as u64,
            n: n as u32,
            pieces: pieces as u32,
            piece_len: piece_len as u32,
        };
        // SAFETY: the kernel reads `rows` rows of `n`, and writes a winner for each piece or an index for each row.
        unsafe { stream.launch(&kernel, blocks as u64, &args) }
    };
    launch(Some(x), rows * pieces)?;
    if pieces > 1 {
        launch(None, rows)?;
    }
    Ok(())
}

//! On a GPU, a copy whose operands are contiguous along different dimensions goes through shared memory.

use lowbit_gpu::{Stream, Template, kernel_args};

use crate::kernel::elements::device::{DeviceWalk, Operand};
use crate::kernel::elements::walk::Walk;
use crate::kernel::template;
use crate::{DType, Result};

kernel_args! {
    struct TransposeArgs {
        /// Each of these is of the output and then of the input: its rows' length, and the step between them.
        operands: [Operand; 2],
        lens: [u64; 2],
        pitches: [u64; 2],
        /// Through both operands, and the place in each one's row.
        tiles: DeviceWalk,
    }
}

static TRANSPOSE: Template = template("Transpose", "ops/tensor/elementwise/transpose.cu", TransposeArgs::DECL);

const SIDE: usize = 64;
/// Shorter rows would leave most of a tile empty.
const SHORTEST: usize = 16;

/// The dimension of a copy's walk along which its input is contiguous, if the copy is a transposition.
pub(super) fn input_rows(walk: &Walk<2>) -> Option<usize> {
    let dim = walk.dims().iter().position(|&(len, [_, step])| step == 1 && len >= SHORTEST)?;
    (dim > 0 && walk.steps()[0] == 1 && walk.row_len() >= SHORTEST).then_some(dim)
}

/// The operands are the output and the input, and `width` elements of each are at most 16 bytes.
pub(super) fn run(
    stream: &Stream,
    operands: [Operand; 2],
    walk: &Walk<2>,
    dim: usize,
    compute: DType,
    width: usize,
) -> Result<()> {
    let dims = walk.dims();
    let rows = [0, dim];
    let tiles =
        dims.iter().enumerate().rev().map(|(d, &(len, [out, input]))| match rows.map(|own| usize::from(own == d)) {
            [0, 0] => (len, [out, input, 0, 0]),
            [first, second] => (len.div_ceil(SIDE), [out, input, first, second].map(|step| step * SIDE)),
        });
    let args = TransposeArgs {
        operands: [0, 1].map(|i| {
            let others = (0..dims.len()).filter(|&d| d != rows[i]).map(|d| dims[d].1[i]);
            operands[i].in_vectors(width, 1, others)
        }),
        lens: rows.map(|d| dims[d].0 as u64),
        pitches: [0, 1].map(|i| dims[rows[1 - i]].1[i] as u64),
        tiles: Walk::new(tiles).on_device(1),
    };
    let [out, input] = operands.map(|operand| operand.param(true));
    let kernel = stream.gpu().kernel(&TRANSPOSE, &[compute.into(), SIDE.into(), width.into(), out, input])?;
    // SAFETY: the kernel touches the elements of the walk, which was made from the operands' views.
    Ok(unsafe { stream.launch(&kernel, args.tiles.count, &args) }?)
}

//! The int8 copy of a weight that a call with Hadamard activations makes. requantized.cuh has its layout.

use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use super::Problem;
use crate::kernel::template;
use crate::weight::gpu::{Packed, TILE_ROWS};
use crate::{DType, Result};

kernel_args! {
    struct RequantizeArgs { weight: In, codebook: In, out: Out, row_tiles: u32, steps: u32, k: u32, gain: f32 }
}

static REQUANTIZE: Template = template("Requantize", "ops/linear/gpu/requantize.cu", RequantizeArgs::DECL);

/// Those of a block.
const WAVES: usize = 8;

/// The size of the copy, for a problem whose tiles are the copy's.
pub(super) fn bytes(problem: &Problem) -> usize {
    problem.row_tiles * (problem.steps * problem.tile_bytes + TILE_ROWS * size_of::<f32>())
}

/// # Safety
/// `problem` is the weight's with Hadamard activations, and `out` is this stream's address of its [`bytes`], aligned to 16.
pub(super) unsafe fn launch(stream: &Stream, weight: &Packed, problem: &Problem, out: Out) -> Result<()> {
    let kernel = stream.gpu().kernel(&REQUANTIZE, &[weight.layout.decoder.into(), WAVES.into()])?;
    let [tiles, codebook] = weight.inputs(stream);
    let args = RequantizeArgs {
        weight: tiles,
        codebook,
        out,
        row_tiles: problem.row_tiles as u32,
        steps: weight.steps() as u32,
        k: weight.columns as u32,
        // The sum of two weights must fit too.
        gain: weight.gain(DType::F16) / 2.0,
    };
    // SAFETY: the kernel reads the weight's whole tiles, and writes the problem's and a scale for each of their rows.
    Ok(unsafe { stream.launch(&kernel, problem.row_tiles as u64, &args) }?)
}

//! FP8 weights as checkpoints store them: a matrix of E4M3, and a smaller one of scales.
//!
//! Importing copies each scale into the blocks that it covers, so no value changes, and a block needs nothing beside it.
//!
//! ```
//! use lowbit_formats::fp8;
//!
//! // The code 0x38 is 1. Each row has a scale of its own.
//! let weight = fp8::import("up", [2, 64], &[0x38; 128], &[0.5, 3.0], [1, 64])?;
//! assert_eq!(weight.data().to_f32(), [[0.5; 64], [3.0; 64]].concat());
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

use rayon::prelude::*;

use crate::codec::bits::{get_f32, put_f32};
use crate::codec::float8::{self, HEADER, TOP_CODE};
use crate::error::{Error, Result, ensure, expect_len};
use crate::{Format, TensorBuf, tensor};

const LEN: usize = Format::Fp8.block_len();
const SIZE: usize = Format::Fp8.block_bytes();

/// A matrix in [`Format::Fp8`] of the shape `[N, K]`, from its codes and scales, both row by row.
///
/// A scale covers so many rows and columns: `[N, K]` for one scale, `[1, K]` for one in each row, or for instance
/// `[128, 128]`. The last ones may cover fewer. A NaN is refused, and so is a scale that ends within a block.
pub fn import(name: &str, shape: [usize; 2], codes: &[u8], scales: &[f32], covered: [usize; 2]) -> Result<TensorBuf> {
    let bytes = join(shape, codes, scales, covered).map_err(|error| error.in_tensor(name))?;
    TensorBuf::new(name, Format::Fp8, &shape, bytes)
}

fn join(shape: [usize; 2], codes: &[u8], scales: &[f32], covered: [usize; 2]) -> Result<Vec<u8>> {
    let [rows, columns] = shape;
    let [height, width] = covered.map(|len| len.max(1));
    let len = tensor::byte_len(Format::Fp8, &shape)?;
    ensure!(width >= columns || width % LEN == 0, "a scale covers {width} columns, which {LEN} does not divide");
    let scales_in_a_row = columns.div_ceil(width);
    expect_len("codes", rows * columns, codes.len())?;
    expect_len("scales", rows.div_ceil(height) * scales_in_a_row, scales.len())?;
    if let Some(at) = scales.iter().position(|scale| !scale.is_finite()) {
        return Err(Error::Invalid(format!("scale {at} is not finite")));
    }

    let mut blocks = vec![0; len];
    let each_row = blocks.par_chunks_mut((columns / LEN * SIZE).max(1)).zip(codes.par_chunks(columns.max(1)));
    each_row.enumerate().try_for_each(|(row, (blocks, codes))| {
        for (index, (block, codes)) in blocks.chunks_mut(SIZE).zip(codes.chunks(LEN)).enumerate() {
            let largest = largest_code(codes);
            ensure!(largest <= TOP_CODE, "row {row} has a NaN");
            // Quantizers give zeros any scale, such as 1. One far above the rest would send a GPU to slower kernels.
            let scale = if largest == 0 { 0.0 } else { scales[row / height * scales_in_a_row + index * LEN / width] };
            put_f32(block, 0, scale);
            block[HEADER..].copy_from_slice(codes);
        }
        Ok(())
    })?;
    Ok(blocks)
}

/// Each block's scale, and the largest magnitude among its codes.
#[doc(hidden)]
pub fn extents(blocks: &[u8]) -> impl Iterator<Item = (f32, f32)> {
    blocks.as_chunks::<SIZE>().0.iter().map(|block| (get_f32(block, 0), float8::value(largest_code(&block[HEADER..]))))
}

/// Without its sign.
#[inline]
fn largest_code(codes: &[u8]) -> u8 {
    codes.iter().fold(0, |largest, code| largest.max(code & 0x7F))
}

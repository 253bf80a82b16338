//! NVFP4's scale for a whole matrix.
//!
//! Files keep it beside the blocks, and GGUF does so in a tensor `X.scale` beside `X.weight`. In memory every block has a
//! copy, which is the format `nvfp4_scaled`. So whatever stacks, cuts or saves blocks keeps the scale, unaware of it.
//!
//! ```
//! use lowbit_formats::nvfp4;
//!
//! // The codes 1 and 2 are 0.5 and 1, and the E4M3 scale 0x40 is 2.
//! let weight = nvfp4::import("up", [1, 64], &[0x21; 32], &[0x40; 4], 0.25)?;
//! assert_eq!(weight.data().to_f32(), [0.25, 0.5].repeat(32));
//! assert_eq!(nvfp4::split(weight.data())?.1, [0.25]);
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

use rayon::prelude::*;

use crate::codebook::NVFP4_FACTORS;
use crate::codec::bits::{get_f32, put_f32};
use crate::codec::float4::Nvfp4;
use crate::error::{Error, Result, ensure, expect_len};
use crate::{Format, TensorBuf, TensorData, tensor};

const LEN: usize = Format::Nvfp4.block_len();
const GROUPS: usize = LEN / Format::Nvfp4.group_len();
/// The bytes of a block without the scale, and with it.
const PLAIN: usize = Nvfp4::BYTES;
const SCALED: usize = Format::Nvfp4Scaled.block_bytes();
/// The fewest blocks that are worth handing to another thread.
const MIN_TASK_BLOCKS: usize = 1024;

/// The name of the tensor in which a GGUF file keeps a weight's scales.
pub fn scale_name(weight: &str) -> Option<String> {
    weight.strip_suffix(".weight").map(|stem| format!("{stem}.scale"))
}

/// A matrix in [`Format::Nvfp4Scaled`] of the shape `[N, K]`, from the arrays of ModelOpt or compressed-tensors.
///
/// A byte of `codes` has an even column in its low nibble, and the next in its high one. There is an E4M3 in
/// `group_scales` for each 16 columns; a negative one or a NaN is refused.
pub fn import(name: &str, shape: [usize; 2], codes: &[u8], group_scales: &[u8], scale: f32) -> Result<TensorBuf> {
    let check = || {
        let count = tensor::byte_len(Format::Nvfp4Scaled, &shape)? / SCALED;
        expect_len("bytes of codes", count * LEN / 2, codes.len())?;
        expect_len("scales", count * GROUPS, group_scales.len())?;
        ensure!(scale.is_finite(), "the scale of the whole is {scale}");
        match group_scales.iter().position(|&byte| byte >= Nvfp4::NAN) {
            Some(at) => Err(Error::Invalid(format!("scale {at} is negative or a NaN"))),
            None => Ok(count),
        }
    };
    let mut blocks = vec![0; SCALED * check().map_err(|error| error.in_tensor(name))?];
    let each = blocks.par_chunks_mut(SCALED).zip(codes.par_chunks(LEN / 2)).zip(group_scales.par_chunks(GROUPS));
    each.with_min_len(MIN_TASK_BLOCKS).for_each(|((block, codes), group_scales)| {
        block[..GROUPS].copy_from_slice(group_scales);
        // In a block, a byte has two columns that are eight apart.
        for (out, group) in block[GROUPS..PLAIN].chunks_mut(8).zip(codes.chunks(8)) {
            let code = |column: usize| group[column / 2] >> (column % 2 * 4) & 15;
            out.iter_mut().enumerate().for_each(|(column, out)| *out = code(column) | code(column + 8) << 4);
        }
        put_f32(block, PLAIN, scale);
    });
    TensorBuf::new(name, Format::Nvfp4Scaled, &shape, blocks)
}

/// Blocks of `nvfp4_scaled`, from those of `nvfp4` and the bytes of an f32 for each of their matrices.
pub(crate) fn join(blocks: &[u8], scales: &[u8]) -> Vec<u8> {
    let count = blocks.len() / PLAIN;
    let mut joined = vec![0; count * SCALED];
    let each = joined.par_chunks_mut(SCALED).zip(blocks.par_chunks(PLAIN)).enumerate();
    each.with_min_len(MIN_TASK_BLOCKS).for_each(|(index, (out, block))| {
        let matrix = index / (count / (scales.len() / size_of::<f32>()));
        out[..PLAIN].copy_from_slice(block);
        put_f32(out, PLAIN, get_f32(scales, matrix * size_of::<f32>()));
    });
    joined
}

/// A tensor in `nvfp4_scaled` as GGUF stores it: blocks of `nvfp4`, and a scale for each matrix.
///
/// A matrix that came with one scale keeps its values. So does one that lowbit has encoded, but for groups that are
/// thousands of times smaller than its largest.
pub fn split(tensor: TensorData) -> Result<(Vec<u8>, Vec<f32>)> {
    ensure!(tensor.format() == Format::Nvfp4Scaled, "{tensor:?} is not in nvfp4_scaled");
    let matrices = tensor.matrix_count();
    let blocks = tensor.bytes().as_chunks::<SCALED>().0;
    if blocks.is_empty() {
        return Ok((Vec::new(), vec![1.0; matrices]));
    }
    let matrix_len = blocks.len() / matrices;
    let largest_scale = |blocks: &[[u8; SCALED]]| {
        let largest = blocks.iter().map(|block| get_f32(block, PLAIN).abs()).fold(0.0, f32::max);
        if largest > 0.0 { largest } else { 1.0 }
    };
    let scales = Vec::from_iter(blocks.chunks(matrix_len).map(largest_scale));
    let plain = blocks.par_iter().enumerate().with_min_len(MIN_TASK_BLOCKS).map(|(index, block)| {
        let scale = scales[index / matrix_len];
        exactly_under(block, scale).unwrap_or_else(|| encoded_under(block, scale))
    });
    Ok((plain.collect::<Vec<_>>().into_flattened(), scales))
}

/// Has `encode` make blocks of `format`. For `nvfp4` they are of `nvfp4_scaled`, unless the same values need no scale.
#[doc(hidden)]
pub fn scaled_if_needed<E>(
    format: Format,
    encode: impl FnOnce(Format) -> Result<Vec<u8>, E>,
) -> Result<(Format, Vec<u8>), E> {
    if format != Format::Nvfp4 {
        return Ok((format, encode(format)?));
    }
    let scaled = encode(Format::Nvfp4Scaled)?;
    let plain = scaled.as_chunks().0.iter().map(|block| exactly_under(block, 1.0)).collect::<Option<Vec<_>>>();
    Ok(plain.map_or((Format::Nvfp4Scaled, scaled), |plain| (format, plain.into_flattened())))
}

/// The block of `nvfp4` that has the same values under another scale, if there is one.
fn exactly_under(block: &[u8; SCALED], scale: f32) -> Option<[u8; PLAIN]> {
    let mut plain = *block.first_chunk()?;
    let factors = &NVFP4_FACTORS[..Nvfp4::NAN.into()];
    for byte in &mut plain[..GROUPS] {
        let wanted = NVFP4_FACTORS[usize::from(*byte)] * get_f32(block, PLAIN);
        *byte = factors.binary_search_by(|factor| (factor * scale).total_cmp(&wanted)).ok()? as u8;
    }
    Some(plain)
}

fn encoded_under(block: &[u8; SCALED], scale: f32) -> [u8; PLAIN] {
    let mut values = [0.0; LEN];
    Format::Nvfp4Scaled.decode_blocks(block, &mut values);
    let mut plain = [0; PLAIN];
    Format::Nvfp4.encode_blocks(&values.map(|value| value / scale), None, &mut plain);
    plain
}

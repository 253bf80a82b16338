//! MXFP4 weights that lie outside GGUF, as an array of codes and one of scales.
//!
//! Importing only moves nibbles and bytes, so no value changes. A GGUF tensor needs no import.
//!
//! ```
//! use lowbit_formats::mxfp4::{self, Array};
//!
//! // The codes 1 and 2 are 0.5 and 1, and the scale 128 is 2.
//! let weight = mxfp4::import("up", &[1, 32], Array::Plain(&[0x21; 16]), Array::Plain(&[128]))?;
//! assert_eq!(weight.data().to_f32(), [1.0, 2.0].repeat(16));
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

use rayon::prelude::*;

use crate::error::{Error, Result, ensure, expect_len};
use crate::safetensors::{self, RawInfo};
use crate::{Format, TensorBuf, TensorData, tensor};

const BLOCK: usize = 32;
const CODE_BYTES: usize = BLOCK / 2;
const NAN_SCALE: u8 = 255;
/// The fewest blocks that are worth handing to another thread.
const MIN_TASK_BLOCKS: usize = 1024;

/// The bytes of the codes or of the scales, and their order. The two need not have the same.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Array<'a> {
    /// Row by row. A byte of codes has an even column in its low nibble, and the next in its high one.
    Plain(&'a [u8]),
    /// AITER's pre-shuffled tiles, of all the rows as one matrix. Codes need N to be a multiple of 16 and K of 64.
    /// Scales are padded to 8 blocks and to at least 32 rows, with anything.
    Shuffled(&'a [u8]),
}

/// A tensor in [`Format::Mxfp4`] of the shape `[…, N, K]`, from its codes and scales. A NaN scale is refused.
pub fn import(name: &str, shape: &[usize], codes: Array, scales: Array) -> Result<TensorBuf> {
    let bytes = join(shape, codes, scales).map_err(|error| error.in_tensor(name))?;
    TensorBuf::new(name, Format::Mxfp4, shape, bytes)
}

fn join(shape: &[usize], codes: Array, scales: Array) -> Result<Vec<u8>> {
    let size = Format::Mxfp4.block_bytes();
    let columns = shape.last().copied().unwrap_or(1);
    let count = tensor::byte_len(Format::Mxfp4, shape)? / size;
    let row_blocks = columns / BLOCK;
    let rows = count / row_blocks.max(1);
    let padded = row_blocks.next_multiple_of(8);
    let (Array::Plain(code_bytes) | Array::Shuffled(code_bytes)) = codes;
    expect_len("bytes of codes", count * CODE_BYTES, code_bytes.len())?;
    if let Array::Shuffled(_) = codes {
        ensure!(
            rows.is_multiple_of(16) && row_blocks.is_multiple_of(2),
            "shuffled codes are tiles of 16 by 64, unlike {shape:?}"
        );
    }
    match scales {
        Array::Plain(bytes) => expect_len("scales", count, bytes.len())?,
        Array::Shuffled(bytes) => {
            let least = rows.next_multiple_of(32) * padded;
            let len = bytes.len();
            ensure!(len >= least, "the shuffled scales of {shape:?} take at least {least} bytes, not {len}");
        }
    }

    let mut blocks = vec![0; count * size];
    blocks.par_chunks_mut(size).with_min_len(MIN_TASK_BLOCKS).enumerate().for_each(|(index, block)| {
        let n = index / row_blocks;
        let b = index % row_blocks;
        block[0] = match scales {
            Array::Plain(bytes) => bytes[index],
            Array::Shuffled(bytes) => bytes[shuffled_scale_index(n, b, padded)],
        };
        let place = if let Array::Plain(_) = codes { index } else { (n / 16 * row_blocks + b) * 16 + n % 16 };
        let code = |e: usize| code_bytes[place * CODE_BYTES + e / 2] >> (e % 2 * 4) & 15;
        block[1..].iter_mut().enumerate().for_each(|(e, byte)| *byte = code(e) | code(e + CODE_BYTES) << 4);
    });
    match blocks.chunks(size).position(|block| block[0] == NAN_SCALE) {
        Some(index) => Err(Error::Invalid(format!("the scale of block {index} is 255, a NaN"))),
        None => Ok(blocks),
    }
}

/// Where AITER keeps the scale of a row's block. Each 32 rows by 8 blocks are a tile of 256 bytes.
///
/// `padded_blocks` is a row's blocks, rounded up to a multiple of 8.
pub fn shuffled_scale_index(row: usize, block: usize, padded_blocks: usize) -> usize {
    let tile = row / 32 * 32 * padded_blocks + block / 8 * 256;
    let word = block % 4 * 16 + row % 16;
    let byte = block / 4 % 2 * 2 + row / 16 % 2;
    tile + 4 * word + byte
}

/// The plain codes and scales of a tensor in [`Format::Mxfp4`].
pub fn export(tensor: TensorData) -> Result<[Vec<u8>; 2]> {
    ensure!(tensor.format() == Format::Mxfp4, "tensor {:?} is {}, not mxfp4", tensor.name(), tensor.format());
    let blocks = tensor.bytes().chunks(Format::Mxfp4.block_bytes());
    let code = |block: &[u8], e: usize| block[1 + e % CODE_BYTES] >> (e / CODE_BYTES * 4) & 15;
    let pairs = |block| (0..BLOCK).step_by(2).map(move |e| code(block, e) | code(block, e + 1) << 4);
    Ok([blocks.clone().flat_map(pairs).collect(), blocks.map(|block| block[0]).collect()])
}

/// The experts `[E, N, K]` that a gpt-oss checkpoint stores as `NAME_blocks` and `NAME_scales`.
///
/// In its `gate_up_proj` the even rows are the gate's and the odd rows the up projection's.
pub fn read_gpt_oss(file: &safetensors::File, name: &str) -> Result<TensorBuf> {
    let scales = RawInfo { dtype: "u8".into(), ..file.raw_info(&format!("{name}_scales"))? };
    let codes = RawInfo::new(format!("{name}_blocks"), "u8", &[&scales.shape[..], &[CODE_BYTES]].concat());
    let codes = file.raw(&codes)?;
    let mut shape = scales.shape.clone();
    if let Some(blocks) = shape.last_mut() {
        *blocks = blocks.saturating_mul(BLOCK);
    }
    import(name, &shape, Array::Plain(codes), Array::Plain(file.raw(&scales)?))
}

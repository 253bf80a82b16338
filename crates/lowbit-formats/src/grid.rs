//! Blocks for weights that another quantizer has put on an integer grid, as GPTQ and AWQ do.

use crate::Format;
use crate::codec::Codec;
use crate::codec::small::{Centred, Q8};
use crate::codec::zero_point::{Int8, ZeroPoint};
use crate::error::{Error, Result, ensure, expect_len};
use crate::search::{Block, round_scale};

/// Whether a scale is a finite f16, which is all that the formats other than `int8` hold.
pub fn is_f16(scale: f32) -> bool {
    scale.is_finite() && round_scale(scale) == scale
}

/// Stores the values `scale * (code - zero)` as one block of `q4_0`, `q5_0`, `q8_0`, `int4` or `int8`.
///
/// Nothing is rounded: it fails if the format has no such scale or no such code.
pub fn pack(format: Format, scale: f32, zero: u8, codes: &[u8], out: &mut [u8]) -> Result<()> {
    expect_len("codes", format.block_len(), codes.len())?;
    expect_len("bytes", format.block_bytes(), out.len())?;
    if format == Format::Int8 {
        return pack_int8(scale, zero, codes, out);
    }
    ensure!(is_f16(scale), "{format} cannot hold the scale {scale:e}, which is no finite f16");

    let mut block = Block { scale, ..Block::ZERO };
    block.offset_steps[0] = zero as i8;
    let (pack, range): (fn(&Block, &mut [u8]), _) = match format {
        Format::Q4_0 => (Centred::<4>::pack, -8..=7),
        Format::Q5_0 => (Centred::<5>::pack, -16..=15),
        Format::Q8_0 => (Q8::<false>::pack, -128..=127),
        Format::Int4 => (ZeroPoint::<4>::pack, 0..=15),
        _ => return Err(Error::Unsupported(format!("integer grid in {format}"))),
    };
    // A format without a zero point has it taken off its codes.
    let shift = if format.has_offset() { 0 } else { i16::from(zero) };
    let mut all_fit = true;
    for (stored, &code) in block.codes.iter_mut().zip(codes) {
        let shifted = i16::from(code) - shift;
        all_fit &= range.contains(&shifted);
        *stored = shifted as i8;
    }
    ensure!(all_fit, "{format} cannot hold these codes around the zero point {zero}");
    out.fill(0);
    pack(&block, out);
    Ok(())
}

fn pack_int8(scale: f32, zero: u8, codes: &[u8], out: &mut [u8]) -> Result<()> {
    const MIDDLE: u8 = 128;
    ensure!(scale.is_finite(), "int8 cannot hold the scale {scale}");
    // A GPU rounds the value of the middle code to 16 bits, so narrow codes must not lie far from it.
    let can_move = codes.iter().all(|&code| i8::try_from(i16::from(code) - i16::from(zero)).is_ok());
    let shift = if can_move { MIDDLE.wrapping_sub(zero) } else { 0 };
    let mut block = Block { scale, ..Block::ZERO };
    block.offset_steps[0] = zero.wrapping_add(shift) as i8;
    block.codes.iter_mut().zip(codes).for_each(|(stored, code)| *stored = code.wrapping_add(shift) as i8);
    Int8::pack(&block, out);
    Ok(())
}

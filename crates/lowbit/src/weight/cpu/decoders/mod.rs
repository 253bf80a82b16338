//! From an interleaved block to codes and scales in registers, one row to a lane.

pub(crate) mod fp8;
pub(crate) mod k;
pub(crate) mod lattice;
pub(crate) mod small;
pub(crate) mod wide;

use super::Fields;
use crate::cpu::simd::Simd;

/// Columns that are decoded at a time, and activations that share a scale.
pub(crate) const GROUP: usize = 32;

const NIBBLES: u32 = 0x0F0F_0F0F;
/// Turns signed bytes into unsigned ones with a zero of 128.
const SIGNS: u32 = 0x8080_8080;

/// 32 columns of some rows. A value is `factor * (code - zero) + offset`.
#[derive(Clone, Copy)]
pub(crate) struct Group<S: Simd> {
    /// Unsigned bytes, in the order of the columns.
    pub codes: [S::Words; 8],
    /// For the first 16 columns and the last.
    pub factors: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub fn scaled(simd: S, factor: S::Floats) -> Self {
        Self { codes: [simd.word(0); 8], factors: [factor; 2], offsets: [simd.float(0.0); 2] }
    }
}

/// A block format, as the matmuls see it.
pub(crate) trait Decoder {
    /// Bytes in one row's block.
    const BYTES: usize;
    /// Groups in a block.
    const GROUPS: usize = 1;
    /// Bits in a code.
    const BITS: u32;
    /// The code that stands for zero.
    const ZERO: i32 = 1 << (Self::BITS - 1);
    /// Whether the two halves of a group can differ in scale.
    const HALVES: bool = false;
    const HAS_OFFSET: bool = false;

    fn decode<S: Simd>(block: Fields<S>, group: usize) -> Group<S>;
}

/// The codes of signed values.
const fn biased(values: [i8; 16], zero: i32) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut i = 0;
    while i < 16 {
        codes[i] = (values[i] as i32 + zero) as u8;
        i += 1;
    }
    codes
}

//! `fp8`, whose codes are floats. It is decoded to values, and multiplied as the dense formats are.

use super::{Fields, GROUP};
use crate::Format;
use crate::cpu::simd::Simd;

pub(crate) const BYTES: usize = Format::Fp8.block_bytes();
pub(crate) const GROUPS: usize = Format::Fp8.block_len() / GROUP;

const SIGN: u32 = 1 << 31;
/// Where a code's exponent and fraction lie in an f32, and what that exponent then lacks.
const MAGNITUDE: u32 = 0x7F << 20;
const REBIAS: u32 = (127 - 7) << 23;
const LEAST_NORMAL: f32 = 1.0 / 64.0;

/// The values of a group's columns.
///
/// Read as a normal number n, a subnormal code is worth 2n − 2⁻⁶. So every code is worth 2n − max(n, 2⁻⁶), and no f32 is
/// subnormal on the way, which would be slow. n is made negative, so that one multiply-add gives that.
#[inline(always)]
pub(crate) fn decode<S: Simd>(block: Fields<S>, group: usize) -> [S::Floats; GROUP] {
    let simd = block.simd;
    let scale = block.word(0);
    let mut columns = [simd.float(0.0); GROUP];
    for (w, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let codes = block.word(4 + GROUP * group + 4 * w);
        for (byte, column) in columns.iter_mut().enumerate() {
            let code = codes << (24 - 8 * byte);
            let normal = (code >> 4 & simd.word(MAGNITUDE)) + simd.word(SIGN | REBIAS);
            let raised = simd.max(normal, simd.word((-LEAST_NORMAL).to_bits()));
            let magnitude = simd.mul_add(simd.as_floats(normal), simd.float(-2.0), simd.as_floats(raised));
            *column = magnitude * simd.as_floats(scale ^ (code & simd.word(SIGN)));
        }
    }
    columns
}

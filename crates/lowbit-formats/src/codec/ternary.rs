//! Blocks of 256 values that are −1, 0 or 1 times one f16 scale.

use std::ops::Range;

use super::bits::{Plane, biased, get_f16, put_f16, unbias};
use super::{Codec, Scale};
use crate::search::{Block, Target, levels, symmetric};

/// `tq1_0`: bytes that each hold up to five base-3 digits as a fraction of 256, then the scale.
pub(crate) struct Tq1;

impl Tq1 {
    /// Runs of bytes and their values. A run's first digits come first, then its second digits, and so on.
    const RUNS: [(Range<usize>, Range<usize>); 3] = [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)];
}

impl Codec for Tq1 {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.fill(Scale::of(get_f16(bytes, 52)));
        for (run, values) in Self::RUNS {
            for (codes, power) in codes[values].chunks_exact_mut(run.len()).zip([1, 3, 9, 27, 81]) {
                for (code, byte) in codes.iter_mut().zip(&bytes[run.clone()]) {
                    *code = ((3 * u16::from(byte.wrapping_mul(power))) >> 8) as i8 - 1;
                }
            }
        }
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        symmetric::one_scale::<levels::Ternary>(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 52, block.scale);
        for (run, values) in Self::RUNS {
            for (i, byte) in bytes[run.clone()].iter_mut().enumerate() {
                let digits = block.codes[values.clone()].iter().skip(i).step_by(run.len());
                let number: u32 = digits.zip([81, 27, 9, 3, 1]).map(|(code, power)| (code + 1) as u32 * power).sum();
                *byte = (number * 256).div_ceil(243) as u8;
            }
        }
    }
}

/// `tq2_0`: two-bit codes, then the scale.
pub(crate) struct Tq2;

impl Codec for Tq2 {
    const GROUP_LEN: usize = 32;

    #[inline(always)]
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
        scales.fill(Scale::of(get_f16(bytes, 64)));
        Plane::<2, 32>::read(&bytes[..64], 0, codes);
        unbias(codes, 1);
    }

    #[inline(always)]
    fn search(target: Target, block: &mut Block) {
        Tq1::search(target, block);
    }

    #[inline(always)]
    fn pack(block: &Block, bytes: &mut [u8]) {
        put_f16(bytes, 64, block.scale);
        Plane::<2, 32>::write(&biased::<256>(&block.codes, 1), 0, &mut bytes[..64]);
    }
}

//! What a format implements, and the loops over blocks that all formats share.

pub(crate) mod bits;
mod dense;
pub(crate) mod float4;
pub(crate) mod float8;
pub(crate) mod k;
pub(crate) mod lattice;
pub(crate) mod small;
pub(crate) mod ternary;
pub(crate) mod zero_point;

pub(crate) use dense::DenseCodec;

use crate::search::{Block, Target};

/// Values in the longest block; every block length divides it.
pub(crate) const MAX_BLOCK: usize = 256;

/// What a group of codes shares: a value is `factor * code - offset`, with each operation rounded to f32.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Scale {
    /// Multiplies each code.
    pub factor: f32,
    /// Subtracted from each product; zero unless [`Format::has_offset`](crate::Format::has_offset).
    pub offset: f32,
}

impl Scale {
    const fn of(factor: f32) -> Self {
        Self { factor, offset: 0.0 }
    }
}

/// One block format. Every slice holds exactly one block, and the methods are inlined into loops that know its size.
pub(crate) trait Codec {
    /// Values that share a [`Scale`].
    const GROUP_LEN: usize;
    /// Whether a [`Scale`] has an offset.
    const HAS_OFFSET: bool = false;
    /// Otherwise a code holds the bits of an E4M3.
    const HAS_INTEGER_CODES: bool = true;
    /// Gives a block's values, where its codes and scales would not give them exactly.
    const DECODE: Option<Decode> = None;

    /// Reads a block into `codes`, which arrive zeroed, and `scales`.
    fn unpack(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]);
    /// Chooses the fields that best stand for finite values.
    fn search(target: Target, block: &mut Block);
    /// Lays the fields out in `bytes`, which arrive zeroed.
    fn pack(block: &Block, bytes: &mut [u8]);
}

type Decode = fn(&[u8], &mut [f32]);
type Encode = fn(&[f32], Option<&[f32]>, &mut [u8]) -> Option<usize>;

/// A [`Codec`] applied to any number of blocks.
pub(crate) struct BlockCodec {
    pub group_len: usize,
    pub has_offset: bool,
    pub has_integer_codes: bool,
    pub unpack: fn(&[u8], &mut [i8], &mut [Scale]),
    pub scales: fn(&[u8], &mut [Scale]),
    /// For one block.
    pub decode: Option<Decode>,
    pub encode: Encode,
}

impl BlockCodec {
    pub const fn of<C: Codec, const LEN: usize, const BYTES: usize>() -> Self {
        assert!(MAX_BLOCK.is_multiple_of(LEN) && LEN.is_multiple_of(C::GROUP_LEN) && C::GROUP_LEN >= 16);
        Self {
            group_len: C::GROUP_LEN,
            has_offset: C::HAS_OFFSET,
            has_integer_codes: C::HAS_INTEGER_CODES,
            decode: C::DECODE,
            unpack: unpack::<C, LEN, BYTES>,
            scales: scales::<C, LEN, BYTES>,
            encode: encode::<C, LEN, BYTES>,
        }
    }
}

/// Runs `work`, compiled a second time for AVX2 where the processor has it. The results are the same bits.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor was just seen to have both features.
        return unsafe { with_avx2(work) };
    }
    work()
}

fn unpack<C: Codec, const LEN: usize, const BYTES: usize>(bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) {
    vectorised(
        #[inline(always)]
        || {
            let outputs = codes.as_chunks_mut::<LEN>().0.iter_mut().zip(scales.chunks_exact_mut(LEN / C::GROUP_LEN));
            for (bytes, (codes, scales)) in bytes.as_chunks::<BYTES>().0.iter().zip(outputs) {
                codes.fill(0);
                C::unpack(bytes, codes, scales);
            }
        },
    )
}

/// Nothing reads the codes, so the compiler leaves out the work for them.
fn scales<C: Codec, const LEN: usize, const BYTES: usize>(bytes: &[u8], out: &mut [Scale]) {
    vectorised(
        #[inline(always)]
        || {
            for (bytes, scales) in bytes.as_chunks::<BYTES>().0.iter().zip(out.chunks_exact_mut(LEN / C::GROUP_LEN)) {
                C::unpack(bytes, &mut [0; LEN], scales);
            }
        },
    )
}

fn encode<C: Codec, const LEN: usize, const BYTES: usize>(
    values: &[f32],
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Option<usize> {
    vectorised(
        #[inline(always)]
        || {
            let mut first_unfit = None;
            for (i, (values, bytes)) in
                values.as_chunks::<LEN>().0.iter().zip(out.as_chunks_mut::<BYTES>().0).enumerate()
            {
                let weights = importance.map_or(&[1.0; LEN][..], |importance| &importance[i * LEN..][..LEN]);
                let mut block = Block::ZERO;
                let finite = all_finite(values);
                if finite {
                    C::search(Target { values, weights }, &mut block);
                }
                if !(finite && block.scale.is_finite() && block.offset.is_finite()) {
                    block = Block { scale: f32::NAN, ..Block::ZERO };
                    first_unfit.get_or_insert(i);
                }
                bytes.fill(0);
                C::pack(&block, bytes);
            }
            first_unfit
        },
    )
}

/// Does not stop early, so that it vectorises.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// Turns codes and scales into values.
pub(crate) fn dequantize(codes: &[i8], scales: &[Scale], group_len: usize, out: &mut [f32]) {
    for ((out, codes), scale) in out.chunks_exact_mut(group_len).zip(codes.chunks_exact(group_len)).zip(scales) {
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = scale.factor * f32::from(code) - scale.offset;
        }
    }
}

//! NEON with the dot product: eight lanes in two registers, so that a decoded group takes half of the 32.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast, pod_read_unaligned};

use super::{Simd, both, operators};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

#[derive(Clone, Copy)]
pub(crate) struct Words([int32x4_t; 2]);

#[derive(Clone, Copy)]
pub(crate) struct Floats([float32x4_t; 2]);

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

operators! { Words:
    Add<Self>::add(a, b) => Self(both!(i => vaddq_s32(a.0[i], b.0[i])));
    Mul<Self>::mul(a, b) => Self(both!(i => vmulq_s32(a.0[i], b.0[i])));
    BitAnd<Self>::bitand(a, b) => Self(both!(i => vandq_s32(a.0[i], b.0[i])));
    BitOr<Self>::bitor(a, b) => Self(both!(i => vorrq_s32(a.0[i], b.0[i])));
    BitXor<Self>::bitxor(a, b) => Self(both!(i => veorq_s32(a.0[i], b.0[i])));
    Shl<usize>::shl(a, by) => Self(both!(i => vshlq_s32(a.0[i], vdupq_n_s32(by as i32))));
    Shr<usize>::shr(a, by) => Self(both!(i => vshlq_s32(a.0[i], vdupq_n_s32(-(by as i32)))));
}

operators! { Floats:
    Add<Self>::add(a, b) => Self(both!(i => vaddq_f32(a.0[i], b.0[i])));
    Mul<Self>::mul(a, b) => Self(both!(i => vmulq_f32(a.0[i], b.0[i])));
}

/// Adds each lane's dot product with one word of `x`. Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const WORD: usize>(mut sum: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) codes, in(vreg) x, const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Neon {
    const LANES: usize = 8;
    type Words = Words;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` saw this feature.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn word(self, value: u32) -> Words {
        Words(both!(_ => vdupq_n_s32(value as i32)))
    }

    #[inline(always)]
    fn float(self, value: f32) -> Floats {
        Floats(both!(_ => vdupq_n_f32(value)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words {
        Words(pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Words {
        let halves: [uint16x4_t; 2] = pod_read_unaligned(&bytes[..16]);
        Words(cast(both!(i => vmovl_u16(halves[i]))))
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8]) -> Words {
        let halves = pod_read_unaligned::<[u8; 8]>(&bytes[..8]).map(u16::from);
        self.load_u16(bytemuck::bytes_of(&halves))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Floats {
        Floats(pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats {
        let halves: [uint16x4_t; 2] = pod_read_unaligned(&bytes[..16]);
        Floats(both!(i => vcvt_f32_f16(vreinterpret_f16_u16(halves[i]))))
    }

    #[inline(always)]
    fn store(self, values: Floats, out: &mut [f32]) {
        *out.first_chunk_mut::<8>().expect("room for a vector") = cast(values.0);
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every AArch64 has the instruction, and it cannot fault.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn convert(self, words: Words) -> Floats {
        Floats(both!(i => vcvtq_f32_s32(words.0[i])))
    }

    #[inline(always)]
    fn as_floats(self, words: Words) -> Floats {
        Floats(cast(words.0))
    }

    #[inline(always)]
    fn max(self, a: Words, b: Words) -> Words {
        Words(both!(i => vmaxq_s32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], places: Words) -> Words {
        Words(cast(both!(i => vqtbl1q_u8(cast(table), cast(places.0[i])))))
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], places: Words) -> Words {
        Words(cast(cast::<_, [u32; 8]>(places.0).map(|place| table[place as usize % N])))
    }

    #[inline(always)]
    fn totals(self, vectors: [Floats; 8]) -> [f32; 8] {
        cast(both!(i => {
            let folded = |j: usize| vaddq_f32(vectors[4 * i + j].0[0], vectors[4 * i + j].0[1]);
            vpaddq_f32(vpaddq_f32(folded(0), folded(1)), vpaddq_f32(folded(2), folded(3)))
        }))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(both!(i => vfmaq_f32(c.0[i], a.0[i], b.0[i])))
    }

    /// The instruction takes signed bytes, which shorter codes are already.
    #[inline(always)]
    fn dot(self, bits: u32, codes: &[Words], x: &[[i8; 4]], correction: i32) -> Words {
        let (flip, start) = if bits == 8 { (0x8080_8080, 0) } else { (0, correction as u32) };
        let (flip, mut sum) = (self.word(flip), self.word(start));
        for (&[a, b, c, d], &x) in codes.as_chunks().0.iter().zip(x.as_chunks::<4>().0) {
            let [a, b, c, d] = [a ^ flip, b ^ flip, c ^ flip, d ^ flip];
            let x = cast(x);
            sum = Words(both!(i => {
                let half = sdot::<1>(sdot::<0>(sum.0[i], a.0[i], x), b.0[i], x);
                sdot::<3>(sdot::<2>(half, c.0[i], x), d.0[i], x)
            }));
        }
        sum
    }
}

//! AVX2 with FMA and F16C: eight lanes in one register.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{Simd, operators};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
pub(crate) struct Words(__m256i);

#[derive(Clone, Copy)]
pub(crate) struct Floats(__m256);

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Three rounds, each of which halves the number of vectors and the lanes that belong to one sum.
///
/// # Safety
/// The processor has AVX.
#[inline(always)]
pub(super) unsafe fn totals(mut v: [__m256; 8]) -> [f32; 8] {
    // SAFETY: the caller's promise.
    unsafe {
        for i in 0..4 {
            v[i] =
                _mm256_add_ps(_mm256_unpacklo_ps(v[2 * i], v[2 * i + 1]), _mm256_unpackhi_ps(v[2 * i], v[2 * i + 1]));
        }
        for i in 0..2 {
            let a = v[2 * i];
            let b = v[2 * i + 1];
            v[i] = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xEE>(a, b));
        }
        cast(_mm256_add_ps(_mm256_permute2f128_ps::<0x20>(v[0], v[1]), _mm256_permute2f128_ps::<0x31>(v[0], v[1])))
    }
}

/// Calls intrinsics that touch no memory.
macro_rules! avx2 {
    ($call:expr) => {
        // SAFETY: there is an `Avx2`, or a vector that one has made, so the processor has the instructions.
        unsafe { $call }
    };
}

operators! { Words:
    Add<Self>::add(a, b) => Self(avx2!(_mm256_add_epi32(a.0, b.0)));
    Mul<Self>::mul(a, b) => Self(avx2!(_mm256_mullo_epi32(a.0, b.0)));
    BitAnd<Self>::bitand(a, b) => Self(avx2!(_mm256_and_si256(a.0, b.0)));
    BitOr<Self>::bitor(a, b) => Self(avx2!(_mm256_or_si256(a.0, b.0)));
    BitXor<Self>::bitxor(a, b) => Self(avx2!(_mm256_xor_si256(a.0, b.0)));
    Shl<usize>::shl(a, by) => Self(avx2!(_mm256_sllv_epi32(a.0, _mm256_set1_epi32(by as i32))));
    Shr<usize>::shr(a, by) => Self(avx2!(_mm256_srav_epi32(a.0, _mm256_set1_epi32(by as i32))));
}

operators! { Floats:
    Add<Self>::add(a, b) => Self(avx2!(_mm256_add_ps(a.0, b.0)));
    Mul<Self>::mul(a, b) => Self(avx2!(_mm256_mul_ps(a.0, b.0)));
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type Words = Words;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` saw these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn word(self, value: u32) -> Words {
        Words(avx2!(_mm256_set1_epi32(value as i32)))
    }

    #[inline(always)]
    fn float(self, value: f32) -> Floats {
        Floats(avx2!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words {
        Words(pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Words {
        let halves = pod_read_unaligned(&bytes[..16]);
        Words(avx2!(_mm256_cvtepu16_epi32(halves)))
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8]) -> Words {
        let bytes = cast([pod_read_unaligned::<u64>(&bytes[..8]), 0]);
        Words(avx2!(_mm256_cvtepu8_epi32(bytes)))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Floats {
        Floats(pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats {
        let halves = pod_read_unaligned(&bytes[..16]);
        Floats(avx2!(_mm256_cvtph_ps(halves)))
    }

    #[inline(always)]
    fn store(self, values: Floats, out: &mut [f32]) {
        *out.first_chunk_mut::<8>().expect("room for a vector") = cast(values.0);
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx2!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }

    #[inline(always)]
    fn convert(self, words: Words) -> Floats {
        Floats(avx2!(_mm256_cvtepi32_ps(words.0)))
    }

    #[inline(always)]
    fn as_floats(self, words: Words) -> Floats {
        Floats(cast(words.0))
    }

    #[inline(always)]
    fn max(self, a: Words, b: Words) -> Words {
        Words(avx2!(_mm256_max_epi32(a.0, b.0)))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], places: Words) -> Words {
        Words(avx2!(_mm256_shuffle_epi8(cast([table; 2]), places.0)))
    }

    /// On Zen 3, taking the places out of their vector for plain loads costs more than the instruction does.
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], places: Words) -> Words {
        const { assert!(N.is_power_of_two()) };
        let places = places & self.word(N as u32 - 1);
        // SAFETY: there is an `Avx2`, and the places are masked to the table's length.
        Words(unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), places.0) })
    }

    /// With the places in memory, plain loads are faster.
    #[inline(always)]
    fn gather_by_byte(self, table: &[u32; 256], bytes: &[u8], byte: usize) -> Words {
        let bytes = &bytes[..32];
        let mut entries = [0; 8];
        for (lane, entry) in entries.iter_mut().enumerate() {
            *entry = table[usize::from(bytes[4 * lane + byte])];
        }
        let [a, b, c, d, e, f, g, h]: [i32; 8] = cast(entries);
        Words(avx2!(_mm256_setr_epi32(a, b, c, d, e, f, g, h)))
    }

    #[inline(always)]
    fn totals(self, vectors: [Floats; 8]) -> [f32; 8] {
        let mut registers = [vectors[0].0; 8];
        for (register, vector) in registers.iter_mut().zip(vectors) {
            *register = vector.0;
        }
        // SAFETY: there is an `Avx2`.
        unsafe { totals(registers) }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(avx2!(_mm256_fmadd_ps(a.0, b.0, c.0)))
    }

    /// The byte dot product adds neighbours into 16 bits, and saturates. Short codes leave room to add several such
    /// pairs before widening. Codes of eight bits leave none even for one, so they give their sign to x: then a pair
    /// is at most 2 · 128 · 127.
    #[inline(always)]
    fn dot(self, bits: u32, codes: &[Words], x: &[[i8; 4]], correction: i32) -> Words {
        let room = 1 << 7u32.saturating_sub(bits);
        let mut sum = self.word(if bits == 8 { 0 } else { correction as u32 }).0;
        let mut pairs = self.word(0).0;
        for i in 0..codes.len() {
            let mut code = codes[i].0;
            let mut x = self.word(cast(x[i])).0;
            if bits == 8 {
                let signed = (codes[i] ^ self.word(0x8080_8080)).0;
                (code, x) = avx2!((_mm256_abs_epi8(signed), _mm256_sign_epi8(x, signed)));
            }
            pairs = avx2!(_mm256_add_epi16(pairs, _mm256_maddubs_epi16(code, x)));
            if (i + 1) % room == 0 || i + 1 == codes.len() {
                sum = avx2!(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
                pairs = self.word(0).0;
            }
        }
        Words(sum)
    }
}

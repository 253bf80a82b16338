//! AVX-512 with VNNI: 32 lanes in two registers, so that each broadcast serves two independent chains of products.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{Simd, both, operators};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
pub(crate) struct Words([__m512i; 2]);

#[derive(Clone, Copy)]
pub(crate) struct Floats([__m512; 2]);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

operators! { Words:
    Add<Self>::add(a, b) => Self(both!(i => _mm512_add_epi32(a.0[i], b.0[i])));
    Mul<Self>::mul(a, b) => Self(both!(i => _mm512_mullo_epi32(a.0[i], b.0[i])));
    BitAnd<Self>::bitand(a, b) => Self(both!(i => _mm512_and_si512(a.0[i], b.0[i])));
    BitOr<Self>::bitor(a, b) => Self(both!(i => _mm512_or_si512(a.0[i], b.0[i])));
    BitXor<Self>::bitxor(a, b) => Self(both!(i => _mm512_xor_si512(a.0[i], b.0[i])));
    Shl<usize>::shl(a, by) => Self(both!(i => _mm512_sllv_epi32(a.0[i], _mm512_set1_epi32(by as i32))));
    Shr<usize>::shr(a, by) => Self(both!(i => _mm512_srav_epi32(a.0[i], _mm512_set1_epi32(by as i32))));
}

operators! { Floats:
    Add<Self>::add(a, b) => Self(both!(i => _mm512_add_ps(a.0[i], b.0[i])));
    Mul<Self>::mul(a, b) => Self(both!(i => _mm512_mul_ps(a.0[i], b.0[i])));
}

impl Simd for Avx512 {
    const LANES: usize = 32;
    const LOOKAHEAD: usize = 4096;
    type Words = Words;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` saw these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn word(self, value: u32) -> Words {
        Words(both!(_ => _mm512_set1_epi32(value as i32)))
    }

    #[inline(always)]
    fn float(self, value: f32) -> Floats {
        Floats(both!(_ => _mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words {
        let bytes = &bytes[..128];
        // SAFETY: those are as many bytes as two registers have, and any bits make a vector.
        Words(unsafe { bytes.as_ptr().cast::<[__m512i; 2]>().read_unaligned() })
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Words {
        let halves = load_halves(bytes);
        Words(both!(i => _mm512_cvtepu16_epi32(halves[i])))
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8]) -> Words {
        let bytes: [__m128i; 2] = pod_read_unaligned(&bytes[..32]);
        Words(both!(i => _mm512_cvtepu8_epi32(bytes[i])))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Floats {
        self.as_floats(self.load_words(bytes))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats {
        let halves = load_halves(bytes);
        Floats(both!(i => _mm512_cvtph_ps(halves[i])))
    }

    #[inline(always)]
    fn store(self, values: Floats, out: &mut [f32]) {
        let out = &mut out[..32];
        // SAFETY: those are as many floats as two registers have.
        unsafe { out.as_mut_ptr().cast::<[__m512; 2]>().write_unaligned(values.0) }
    }

    /// To the second level. On Zen 4, requests for the first one slow a stream down.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 has the instruction, and it cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn convert(self, words: Words) -> Floats {
        Floats(both!(i => _mm512_cvtepi32_ps(words.0[i])))
    }

    #[inline(always)]
    fn as_floats(self, words: Words) -> Floats {
        Floats(both!(i => _mm512_castsi512_ps(words.0[i])))
    }

    #[inline(always)]
    fn max(self, a: Words, b: Words) -> Words {
        Words(both!(i => _mm512_max_epi32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], places: Words) -> Words {
        Words(both!(i => _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), places.0[i])))
    }

    /// The loads stay in the table, because the places are masked to its length.
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], places: Words) -> Words {
        const { assert!(N.is_power_of_two()) };
        let places = places & self.word(N as u32 - 1);
        Words(both!(i => _mm512_i32gather_epi32::<4>(places.0[i], table.as_ptr().cast())))
    }

    /// A tree of choices among parts of the table that fit two registers. Zen's gathers take twice as long.
    #[inline(always)]
    fn gather_by_byte(self, table: &[u32; 256], bytes: &[u8], byte: usize) -> Words {
        let Words(places) = self.load_words(bytes) >> (8 * byte);
        let table = bytemuck::bytes_of(table);
        let mut parts = [self.word(0); 8];
        for (at, part) in parts.iter_mut().enumerate() {
            let Words([low, high]) = self.load_words(&table[128 * at..]);
            *part = Words(both!(i => _mm512_permutex2var_epi32(low, places[i], high)));
        }
        for (bit, half) in [(128, 4), (64, 2), (32, 1)] {
            let is_upper = both!(i => _mm512_test_epi32_mask(places[i], _mm512_set1_epi32(bit)));
            for at in 0..half {
                parts[at] =
                    Words(both!(i => _mm512_mask_blend_epi32(is_upper[i], parts[at].0[i], parts[at + half].0[i])));
            }
        }
        parts[0]
    }

    #[inline(always)]
    fn totals(self, vectors: [Floats; 8]) -> [f32; 8] {
        // SAFETY: there is an `Avx512`, whose instructions include those of AVX.
        unsafe {
            let mut folded = [_mm256_setzero_ps(); 8];
            for (folded, Floats([a, b])) in folded.iter_mut().zip(vectors) {
                let sum = _mm512_add_ps(a, b);
                let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(sum)));
                *folded = _mm256_add_ps(_mm512_castps512_ps256(sum), upper);
            }
            super::avx2::totals(folded)
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(both!(i => _mm512_fmadd_ps(a.0[i], b.0[i], c.0[i])))
    }

    #[inline(always)]
    fn dot(self, _bits: u32, codes: &[Words], x: &[[i8; 4]], correction: i32) -> Words {
        let mut sum = self.word(correction as u32);
        for word in 0..codes.len() {
            let codes = codes[word];
            let x = self.word(cast(x[word]));
            sum = Words(both!(i => _mm512_dpbusd_epi32(sum.0[i], codes.0[i], x.0[i])));
        }
        sum
    }
}

#[inline(always)]
fn load_halves(bytes: &[u8]) -> [__m256i; 2] {
    let (first, second) = bytes[..64].split_at(32);
    [pod_read_unaligned(first), pod_read_unaligned(second)]
}

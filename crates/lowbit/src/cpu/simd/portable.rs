//! Plain arrays, in loops that the compiler vectorises for whatever the target has.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};

use super::{Simd, operators};

const LANES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct Words([i32; LANES]);

#[derive(Clone, Copy)]
pub(crate) struct Floats([f32; LANES]);

operators! { Words:
    Add<Self>::add(a, b) => Self(from_fn(|i| a.0[i].wrapping_add(b.0[i])));
    Mul<Self>::mul(a, b) => Self(from_fn(|i| a.0[i].wrapping_mul(b.0[i])));
    BitAnd<Self>::bitand(a, b) => Self(from_fn(|i| a.0[i] & b.0[i]));
    BitOr<Self>::bitor(a, b) => Self(from_fn(|i| a.0[i] | b.0[i]));
    BitXor<Self>::bitxor(a, b) => Self(from_fn(|i| a.0[i] ^ b.0[i]));
    Shl<usize>::shl(a, by) => Self(from_fn(|i| a.0[i] << by));
    Shr<usize>::shr(a, by) => Self(from_fn(|i| a.0[i] >> by));
}

operators! { Floats:
    Add<Self>::add(a, b) => Self(from_fn(|i| a.0[i] + b.0[i]));
    Mul<Self>::mul(a, b) => Self(from_fn(|i| a.0[i] * b.0[i]));
}

impl Simd for Portable {
    const LANES: usize = LANES;
    type Words = Words;
    type Floats = Floats;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn word(self, value: u32) -> Words {
        Words([value as i32; LANES])
    }

    #[inline(always)]
    fn float(self, value: f32) -> Floats {
        Floats([value; LANES])
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words {
        Words(pod_read_unaligned(&bytes[..4 * LANES]))
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Words {
        Words(pod_read_unaligned::<[u16; LANES]>(&bytes[..2 * LANES]).map(i32::from))
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8]) -> Words {
        Words(pod_read_unaligned::<[u8; LANES]>(&bytes[..LANES]).map(i32::from))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Floats {
        Floats(pod_read_unaligned(&bytes[..4 * LANES]))
    }

    /// With its bits in an f32's places, any finite f16 is 2¹¹² times too small. This has no branch to stop vectors.
    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats {
        let halves: [u16; LANES] = pod_read_unaligned(&bytes[..2 * LANES]);
        Floats(from_fn(|i| {
            let sign = u32::from(halves[i] & 0x8000) << 16;
            let magnitude = u32::from(halves[i] & 0x7FFF) << 13;
            let not_finite = if magnitude >= 0x7C00 << 13 { f32::INFINITY.to_bits() } else { 0 };
            f32::from_bits(sign | magnitude | not_finite) * (1u128 << 112) as f32
        }))
    }

    #[inline(always)]
    fn store(self, values: Floats, out: &mut [f32]) {
        out[..LANES].copy_from_slice(&values.0);
    }

    #[inline(always)]
    fn convert(self, words: Words) -> Floats {
        Floats(from_fn(|i| words.0[i] as f32))
    }

    #[inline(always)]
    fn as_floats(self, words: Words) -> Floats {
        Floats(cast(words.0))
    }

    #[inline(always)]
    fn max(self, a: Words, b: Words) -> Words {
        Words(from_fn(|i| a.0[i].max(b.0[i])))
    }

    /// Sixteen scalar loads, which would cost more to compile into each decoder than they cost to call.
    #[inline(never)]
    fn look_up(self, table: [u8; 16], places: Words) -> Words {
        Words(cast(cast::<_, [u8; 4 * LANES]>(places.0).map(|place| table[usize::from(place & 15)])))
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], places: Words) -> Words {
        Words(places.0.map(|place| table[place as usize % N] as i32))
    }

    #[inline(always)]
    fn totals(self, vectors: [Floats; 8]) -> [f32; 8] {
        vectors.map(|Floats([a, b, c, d])| (a + c) + (b + d))
    }

    /// Where the target lacks a fused instruction, `f32::mul_add` is a slow call.
    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Floats(from_fn(|i| a.0[i].mul_add(b.0[i], c.0[i])))
        } else {
            a * b + c
        }
    }

    /// Takes the even and the odd bytes as 16-bit numbers, whose products every vector unit has.
    #[inline(always)]
    fn dot(self, _bits: u32, codes: &[Words], x: &[[i8; 4]], correction: i32) -> Words {
        let mut sums = [correction; LANES];
        for word in 0..codes.len() {
            let codes: [u16; 2 * LANES] = cast(codes[word].0);
            let x: [i16; 2 * LANES] = cast([x[word]; LANES]);
            let even: [i32; 2 * LANES] = from_fn(|i| i32::from(codes[i] & 255) * i32::from(x[i] << 8 >> 8));
            let odd: [i32; 2 * LANES] = from_fn(|i| i32::from(codes[i] >> 8) * i32::from(x[i] >> 8));
            for products in [even, odd] {
                sums = from_fn(|i| sums[i].wrapping_add(products[2 * i].wrapping_add(products[2 * i + 1])));
            }
        }
        Words(sums)
    }
}

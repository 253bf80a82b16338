//! The walk along one panel, shared by all block formats and both kinds of arithmetic.

use bytemuck::Pod;

use crate::Format;
use crate::cpu::simd::{Isa, Simd, with_simd};
use crate::weight::cpu::decoders::{Centred, Decoder, GROUP, Group, Q4K, Q6K, Q8_0, Wide};
use crate::weight::cpu::{Fields, MAX_BLOCK, PANEL, Packed};

/// How far ahead of the walk memory is asked for. The processor's own prefetcher stops at the end of each page.
const LOOKAHEAD: usize = 4096;

/// One token's sums for the rows of a panel.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Sums(pub [f32; PANEL]);

impl Sums {
    pub const ZERO: Self = Self([0.0; PANEL]);
}

/// A group of one token's activations, in the form that one kind of arithmetic takes.
pub(super) trait Arithmetic: Pod + Send + Sync {
    /// `zero` is the weight's [`Decoder::ZERO`].
    fn encode(values: &[f32; GROUP], zero: i32) -> Self;

    /// Adds each token's product with a group to its sums, for the rows from `row` on.
    fn accumulate<S: Simd, D: Decoder>(simd: S, group: &Group<S>, tokens: &[Self], row: usize, sums: &mut [Sums]);
}

/// The encoded tokens from `first` on.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a, A> {
    pub encoded: &'a [A],
    /// From one group to the next.
    pub stride: usize,
    pub first: usize,
}

impl<'a, A> Tokens<'a, A> {
    #[inline(always)]
    pub fn group(self, index: usize, count: usize) -> &'a [A] {
        &self.encoded[index * self.stride + self.first..][..count]
    }
}

/// The product for one format in one kind of arithmetic.
pub(super) struct Kernel<A> {
    /// Adds the products with the panel of the given index to the sums, of which there is one for each token.
    pub multiply: fn(Isa, &Packed, usize, Tokens<A>, &mut [Sums]),
    pub zero: i32,
}

impl<A: Arithmetic> Kernel<A> {
    pub fn of(format: Format) -> Self {
        match format {
            Format::Q4_0 => Self::interleaved::<Centred<4>>(),
            Format::Q5_0 => Self::interleaved::<Centred<5>>(),
            Format::Q8_0 => Self::interleaved::<Q8_0>(),
            Format::Q4K => Self::interleaved::<Q4K>(),
            Format::Q6K => Self::interleaved::<Q6K>(),
            _ => Self { multiply: widened, zero: Wide::ZERO },
        }
    }

    fn interleaved<D: Decoder>() -> Self {
        Self {
            multiply: |isa, weight, panel, tokens, sums| walk::<A, D>(isa, weight.panel(panel), 0, tokens, sums),
            zero: D::ZERO,
        }
    }
}

/// The route of every format that has no decoder of its own.
fn widened<A: Arithmetic>(isa: Isa, weight: &Packed, panel: usize, tokens: Tokens<A>, sums: &mut [Sums]) {
    let mut room = [0; Wide::ROOM];
    for start in (0..weight.columns).step_by(MAX_BLOCK) {
        let len = MAX_BLOCK.min(weight.columns - start);
        let blocks = Wide::widen(weight.format, weight.panel(panel), start, len, &mut room);
        walk::<A, Wide>(isa, blocks, start / GROUP, tokens, sums);
    }
}

fn walk<A: Arithmetic, D: Decoder>(isa: Isa, blocks: &[u8], first_group: usize, tokens: Tokens<A>, sums: &mut [Sums]) {
    with_simd!(isa, simd => walk_with::<_, A, D>(simd, blocks, first_group, tokens, sums));
}

#[inline(always)]
fn walk_with<S: Simd, A: Arithmetic, D: Decoder>(
    simd: S,
    blocks: &[u8],
    first_group: usize,
    tokens: Tokens<A>,
    sums: &mut [Sums],
) {
    let group_bytes = PANEL * D::BYTES / D::GROUPS;
    for (index, block) in blocks.chunks_exact(PANEL * D::BYTES).enumerate() {
        for group in 0..D::GROUPS {
            look_ahead(simd, &block[group * group_bytes..][..group_bytes]);
            let tokens = tokens.group(first_group + index * D::GROUPS + group, sums.len());
            for pass in 0..PANEL / S::LANES {
                let row = pass * S::LANES;
                A::accumulate::<S, D>(simd, &D::decode(Fields { simd, block, row }, group), tokens, row, sums);
            }
        }
    }
}

/// Asks for as much memory as `bytes` takes, further on.
#[inline(always)]
pub(super) fn look_ahead<S: Simd>(simd: S, bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(64) {
        simd.prefetch(bytes.as_ptr().wrapping_add(LOOKAHEAD + 64 * line));
    }
}

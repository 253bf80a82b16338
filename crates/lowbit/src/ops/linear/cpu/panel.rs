//! The walk along a few panels, shared by all block formats and both kinds of arithmetic.

use std::slice::from_mut;

use bytemuck::Pod;

use crate::cpu::simd::{Isa, Simd, with_simd};
use crate::tensor::host_bytes::CACHE_LINE;
use crate::weight::GATE_RUN;
use crate::weight::cpu::decoders::wide::Wide;
use crate::weight::cpu::decoders::{Decoder, GROUP, Group, k, lattice, small};
use crate::weight::cpu::{Fields, MAX_BLOCK, PANEL, Packed};
use crate::{Format, Gate};

/// A group of so many vectors of rows is decoded to memory before tokens pass it, so that they share each token's loads.
pub(super) const VECTORS: usize = 4;
/// The fewest tokens for which that pays. Fewer meet each vector in registers.
const MIN_SHARING_TOKENS: usize = 12;

/// One token's accumulators for the rows of a panel.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Accumulators(pub [f32; PANEL]);

impl Accumulators {
    pub const ZERO: Self = Self([0.0; PANEL]);

    pub fn add(&mut self, bias: &[f32; PANEL]) {
        self.0.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
    }

    /// For a gated weight, leaves the outputs in the first half.
    #[inline(always)]
    pub fn gate(&mut self, function: Gate) {
        let [[a, up_a], [b, up_b]]: [[[f32; GATE_RUN]; 2]; 2] = bytemuck::cast(self.0);
        let outputs = &mut self.0[..PANEL / 2];
        outputs.copy_from_slice([a, b].as_flattened());
        function.apply(outputs, [up_a, up_b].as_flattened());
    }
}

/// A group of one token's activations, in the form that one kind of arithmetic takes.
pub(super) trait Arithmetic: Pod + Send + Sync {
    /// `zero` is the weight's [`Decoder::ZERO`].
    fn encode(values: &[f32; GROUP], zero: i32) -> Self;

    /// Adds each token's dot product with a group to its accumulators, for the vectors of rows from `row` on.
    fn accumulate<S: Simd, D: Decoder>(
        simd: S,
        groups: &[Group<S>],
        tokens: Tokens<Self>,
        row: usize,
        acc: &mut [Accumulators],
    );
}

/// One group of each of some tokens.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a, A> {
    pub rows: &'a [&'a [A]],
    pub group: usize,
}

/// A panel, and the tokens that go along it with their accumulators.
pub(super) struct Walk<'a, A> {
    pub panel: &'a [u8],
    pub tokens: &'a [&'a [A]],
    pub acc: &'a mut [Accumulators],
}

/// The matmul for one format in one kind of arithmetic.
pub(super) struct Kernel<A> {
    /// Takes the walks in step, and adds their products to their accumulators.
    pub multiply: fn(Isa, &Packed, &mut [Walk<A>]),
    pub zero: i32,
}

impl<A: Arithmetic> Kernel<A> {
    pub fn of(format: Format) -> Self {
        match format {
            Format::Q4_0 => Self::interleaved::<small::Nibbles<4, false>>(),
            Format::Q4_1 => Self::interleaved::<small::Nibbles<4, true>>(),
            Format::Q5_0 => Self::interleaved::<small::Nibbles<5, false>>(),
            Format::Q5_1 => Self::interleaved::<small::Nibbles<5, true>>(),
            Format::Q8_0 => Self::interleaved::<small::Bytes<34>>(),
            Format::Q8_1 => Self::interleaved::<small::Bytes<36>>(),
            Format::Q2K => Self::interleaved::<k::Q2>(),
            Format::Q3K => Self::interleaved::<k::Q3>(),
            Format::Q4K => Self::interleaved::<k::Shifted<4>>(),
            Format::Q5K => Self::interleaved::<k::Shifted<5>>(),
            Format::Q6K => Self::interleaved::<k::Q6>(),
            Format::Iq1S => Self::interleaved::<lattice::Iq1S>(),
            Format::Iq1M => Self::interleaved::<lattice::Iq1M>(),
            Format::Iq2Xxs => Self::interleaved::<lattice::Iq2Xxs>(),
            Format::Iq2Xs => Self::interleaved::<lattice::Iq2Xs>(),
            Format::Iq2S => Self::interleaved::<lattice::Iq2S>(),
            Format::Iq3Xxs => Self::interleaved::<lattice::Iq3Xxs>(),
            Format::Iq3S => Self::interleaved::<lattice::Iq3S>(),
            Format::Iq4Nl => Self::interleaved::<small::Iq4Nl>(),
            Format::Iq4Xs => Self::interleaved::<k::Iq4Xs>(),
            Format::Tq1_0 => Self::interleaved::<small::Tq1_0>(),
            Format::Tq2_0 => Self::interleaved::<small::Tq2_0>(),
            Format::Mxfp4 => Self::interleaved::<small::Mxfp4>(),
            Format::Nvfp4 => Self::interleaved::<small::Nvfp4>(),
            Format::Q1_0 => Self::interleaved::<small::Q1_0>(),
            Format::Q2_0 => Self::interleaved::<small::Q2_0>(),
            Format::Int4 => Self::interleaved::<small::ZeroPoint<4>>(),
            Format::Int5 => Self::interleaved::<small::ZeroPoint<5>>(),
            Format::Int8 => Self::interleaved::<small::Int8>(),
            Format::Nvfp4Scaled => Self::interleaved::<small::Nvfp4Scaled>(),
            _ => Self { multiply: widened, zero: Wide::ZERO },
        }
    }

    fn interleaved<D: Decoder>() -> Self {
        Self { multiply: |isa, _, walks| walk::<A, D>(isa, 0, walks), zero: D::ZERO }
    }
}

/// The route of a new format, until it has a decoder of its own.
fn widened<A: Arithmetic>(isa: Isa, weight: &Packed, walks: &mut [Walk<A>]) {
    let mut room = [0; Wide::ROOM];
    for Walk { panel, tokens, acc } in walks {
        for start in (0..weight.columns).step_by(MAX_BLOCK) {
            let panel = Wide::widen(weight.format, panel, start, MAX_BLOCK.min(weight.columns - start), &mut room);
            walk::<A, Wide>(isa, start / GROUP, &mut [Walk { panel, tokens, acc }]);
        }
    }
}

fn walk<A: Arithmetic, D: Decoder>(isa: Isa, first_group: usize, walks: &mut [Walk<A>]) {
    with_simd!(isa, simd => walk_with::<_, A, D>(simd, first_group, walks));
}

#[inline(always)]
fn walk_with<S: Simd, A: Arithmetic, D: Decoder>(simd: S, first_group: usize, walks: &mut [Walk<A>]) {
    let block_bytes = PANEL * D::BYTES;
    let vectors = VECTORS.min(PANEL / S::LANES);
    let mut decoded = [Group::scaled(simd, simd.float(0.0)); VECTORS];
    for index in 0..walks[0].panel.len() / block_bytes * D::GROUPS {
        let start = index / D::GROUPS * block_bytes;
        let group = index % D::GROUPS;
        for walk in walks.iter_mut() {
            let block = &walk.panel[start..][..block_bytes];
            let tokens = Tokens { rows: walk.tokens, group: first_group + index };
            if vectors > 1
                && let ([token], [acc]) = (walk.tokens, &mut *walk.acc)
            {
                // No store can reach a copy, so it stays in registers from one vector to the next.
                let tokens = Tokens { rows: &[&[token[tokens.group]]], group: 0 };
                for row in (0..PANEL).step_by(S::LANES) {
                    A::accumulate::<S, D>(simd, &[fetch::<S, D>(simd, block, group, row)], tokens, row, from_mut(acc));
                }
                continue;
            }
            for vector in 0..PANEL / S::LANES {
                let row = vector * S::LANES;
                let one = fetch::<S, D>(simd, block, group, row);
                if vectors == 1 || tokens.rows.len() < MIN_SHARING_TOKENS {
                    A::accumulate::<S, D>(simd, &[one], tokens, row, walk.acc);
                    continue;
                }
                decoded[vector % vectors] = one;
                if vector % vectors == vectors - 1 {
                    let first = row - (vectors - 1) * S::LANES;
                    A::accumulate::<S, D>(simd, &decoded[..vectors], tokens, first, walk.acc);
                }
            }
        }
    }
}

/// Decodes a group for the vector of rows from `row` on, and prefetches as many bytes of what is to come.
#[inline(always)]
fn fetch<S: Simd, D: Decoder>(simd: S, block: &[u8], group: usize, row: usize) -> Group<S> {
    // A group's fields lie all over its block.
    let group_bytes = PANEL * D::BYTES / D::GROUPS;
    let vector_bytes = group_bytes * S::LANES / PANEL;
    prefetch_ahead(simd, block, group * group_bytes + row / S::LANES * vector_bytes, vector_bytes, PANEL * D::BYTES);
    D::decode(Fields { simd, block, row }, group)
}

/// Prefetches `len` bytes that lie at least `distance` past byte `at`. Long bursts of requests slow the core down, so
/// callers spread them out.
#[inline(always)]
pub(super) fn prefetch_ahead<S: Simd>(simd: S, bytes: &[u8], at: usize, len: usize, distance: usize) {
    for line in 0..len.div_ceil(CACHE_LINE) {
        simd.prefetch(bytes.as_ptr().wrapping_add(at + distance.max(S::LOOKAHEAD) + CACHE_LINE * line));
    }
}

#[cfg(test)]
mod tests {
    use super::super::int8::Int8;
    use super::super::native::Native;
    use super::*;
    use crate::cpu::Cpu;

    fn matmul<A: Arithmetic>(isa: Isa, kernel: Kernel<A>, weight: &Packed, panel: &[u8], x: &[f32]) -> Vec<f32> {
        let x = Vec::from_iter(x.as_chunks().0.iter().map(|x| A::encode(x, kernel.zero)));
        let tokens = Vec::from_iter(x.chunks(weight.columns / GROUP));
        let mut acc = vec![Accumulators::ZERO; tokens.len()];
        (kernel.multiply)(isa, weight, &mut [Walk { panel, tokens: &tokens, acc: &mut acc }]);
        acc.iter().flat_map(|acc| acc.0).collect()
    }

    fn widening_agrees<A: Arithmetic>(format: Format) {
        let columns = MAX_BLOCK + format.block_len();
        let values = Vec::from_iter((0..PANEL * columns).map(|i| (i as f32).powi(2).sin()));
        let mut blocks = vec![0; PANEL * format.row_bytes(columns).unwrap()];
        format.encode(&values, &mut blocks).unwrap();
        let rows = Vec::from_iter(blocks.chunks(blocks.len() / PANEL));
        let cpu = Cpu::new();
        let mut weight = Packed::zeros(&cpu, format, PANEL, columns).unwrap();
        weight.fill(&cpu, 0..PANEL, &|row| rows[row]);
        for (isa, tokens) in Isa::available().flat_map(|isa| [(isa, 1), (isa, MIN_SHARING_TOKENS + 1)]) {
            let x = &values[..tokens * columns];
            let want = matmul::<A>(isa, Kernel::of(format), &weight, weight.panel(0), x);
            let got = matmul::<A>(isa, Kernel { multiply: widened, zero: Wide::ZERO }, &weight, &blocks, x);
            assert!(want[0] > 50.0, "{format}: the first row meets itself, but gives {}", want[0]);
            assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-3), "{format} with {isa:?}");
        }
    }

    #[test]
    fn widening_agrees_with_each_decoder() {
        for &format in Format::ALL.iter().filter(|format| format.has_integer_codes()) {
            widening_agrees::<Int8>(format);
            widening_agrees::<Native>(format);
        }
    }
}

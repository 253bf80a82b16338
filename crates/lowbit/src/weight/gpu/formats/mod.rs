//! Each format's packing rule. Its decoder, in a .cuh file of this folder, reads the strings that the rule makes.

mod lattice;

use super::rule::{Bits, INTERLEAVED, Rule, bits, column, half};
use crate::Format;

pub(super) fn rule(format: Format) -> Option<Rule> {
    let rule = |decoder| Rule::new(format, decoder, 256);
    // Wider formats have shallower tiles, so that every tile is a few KiB and fits in registers.
    let dense = |decoder| Rule::new(format, decoder, 64).in_order(|_| bits(0, 0, 8 * format.block_bytes()));
    let bytes = |decoder, header| {
        Rule::new(format, decoder, 128).in_order(|e| bits(header + e, 0, 8)).per_block(bits(0, 0, 8 * header))
    };
    Some(match format {
        Format::F32 => dense("Dense<f32>"),
        Format::F16 => dense("Dense<f16>"),
        Format::Bf16 => dense("Dense<bf16>"),

        Format::Q4_0 => rule("Q4_0").plane(nibbles(2)).per_block(half(0)),
        Format::Q4_1 => rule("Q4_1").plane(nibbles(4)).per_block(bits(0, 0, 32)),
        Format::Q5_0 => rule("Q5_0").plane(nibbles(6)).plane(|e| bits(2, e, 1)).per_block(half(0)),
        Format::Q5_1 => rule("Q5_1").plane(nibbles(8)).plane(|e| bits(4, e, 1)).per_block(bits(0, 0, 32)),
        Format::Q8_0 => bytes("Q8<16>", 2),
        Format::Q8_1 => bytes("Q8<32>", 4),
        Format::Int4 => rule("Int4").plane(nibbles(3)).common([bits(0, 0, 24), bits(67, 0, 24)]),
        Format::Int5 => {
            rule("Int5").plane(nibbles(3)).plane(|e| bits(67, e, 1)).common([bits(0, 0, 24), bits(83, 0, 24)])
        }
        Format::Int8 => Rule::new(format, "Int8", 128)
            .in_order(|e| bits(5 + e, 0, 8))
            .per_block(bits(1, 0, 32))
            .per_block(bits(0, 0, 8)),
        Format::Fp8 => Rule::new(format, "ScaledFp8", 128)
            .in_order(|e| bits(4 + e, 0, 8))
            .common([bits(0, 0, 32), bits(68, 0, 32)]),
        Format::Q1_0 => rule("Q1_0").plane(|e| bits(2, e, 1)).common([half(0), half(18)]),
        Format::Q2_0 => rule("Q2_0").plane(|e| bits(2, 2 * e, 2)).per_block(half(0)),
        Format::Tq2_0 => rule("Tq2_0").plane(twos(0)).common([half(64)]),
        Format::Tq1_0 => rule("Tq1_0")
            .own(|quarter| (0..3).flat_map(move |step| INTERLEAVED.map(|i| bits(column(step, quarter, i), 0, 8))))
            .common([bits(48, 0, 48)]),

        Format::Q2K => rule("Q2K").plane(twos(16)).per_group(|j| [bits(j, 0, 8)]).common([bits(80, 0, 32)]),
        Format::Q3K => rule("Q3K")
            .plane(twos(32))
            .plane(ones(0))
            .per_group(|j| [bits(96 + j % 8, 4 * (j / 8), 4), bits(104 + j % 4, 2 * (j / 4), 2)])
            .common([half(108)]),
        Format::Q4K => rule("Q4K").plane(k_nibbles(16)).per_group(k_scales).common([bits(0, 0, 32)]),
        Format::Q5K => rule("Q5K").plane(k_nibbles(48)).plane(ones(16)).per_group(k_scales).common([bits(0, 0, 32)]),
        Format::Q6K => rule("Q6K")
            .plane(|e| bits(64 * (e / 128) + e % 64, 4 * (e / 64 % 2), 4))
            .plane(twos(128))
            .per_group(|j| [bits(192 + j, 0, 8)])
            .common([half(208)]),

        Format::Iq4Nl => rule("Iq4Nl").in_order(nibbles(2)).per_block(half(0)),
        Format::Iq4Xs => rule("Iq4Xs")
            .in_order(nibbles(8))
            .common([half(0)])
            .common((0..8).flat_map(|j| [bits(4, 4 * j, 4), bits(2, 2 * j, 2)])),
        Format::Mxfp4 => rule("Mxfp4").in_order(nibbles(1)).per_block(bits(0, 0, 8)),
        Format::Nvfp4 => rule("Nvfp4").in_order(nvfp4_nibbles).per_block(bits(0, 0, 32)),
        Format::Nvfp4Scaled => {
            rule("Nvfp4Scaled").in_order(nvfp4_nibbles).per_block(bits(0, 0, 32)).per_block(bits(36, 0, 32))
        }
        _ => return lattice::rule(format),
    })
}

/// In each run of 32 codes, the low nibbles are the first 16.
fn nibbles(start: usize) -> impl Fn(usize) -> Bits {
    move |e| bits(start + 16 * (e / 32) + e % 16, 4 * (e / 16 % 2), 4)
}

/// In each run of 64 codes, the low nibbles are the first 32.
fn k_nibbles(start: usize) -> impl Fn(usize) -> Bits {
    move |e| bits(start + 32 * (e / 64) + e % 32, 4 * (e / 32 % 2), 4)
}

/// In each run of 16 codes, the low nibbles are the first 8.
fn nvfp4_nibbles(e: usize) -> Bits {
    bits(4 + 8 * (e / 16) + e % 8, 4 * (e / 8 % 2), 4)
}

/// In each run of 128 codes, the lowest pairs of bits are the first 32.
fn twos(start: usize) -> impl Fn(usize) -> Bits {
    move |e| bits(start + 32 * (e / 128) + e % 32, 2 * (e / 32 % 4), 2)
}

/// The lowest bits are the first 32 codes.
fn ones(start: usize) -> impl Fn(usize) -> Bits {
    move |e| bits(start + e % 32, e / 32, 1)
}

/// A group's 6-bit scale and 6-bit minimum.
fn k_scales(j: usize) -> Vec<Bits> {
    match j {
        0..4 => vec![bits(4 + j, 0, 6), bits(8 + j, 0, 6)],
        _ => vec![bits(8 + j, 0, 4), bits(j, 6, 2), bits(8 + j, 4, 4), bits(4 + j, 6, 2)],
    }
}

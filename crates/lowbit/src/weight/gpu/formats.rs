//! Each format's packing rule. Its decoder in formats.cuh reads the same sections in the same order.

use super::tile::{Bits, TileLayout, bits};
use crate::Format;

pub(super) fn rule(format: Format) -> Option<TileLayout> {
    let tile = |decoder, depth| TileLayout::new(format, decoder, depth);
    Some(match format {
        Format::F32 => tile("Dense<f32>", 64).values(),
        Format::F16 => tile("Dense<f16>", 64).values(),
        Format::Bf16 => tile("Dense<bf16>", 64).values(),
        Format::Q4_0 => tile("Q4_0", 256).plane(|e| nibble(2, e)).per_block([half(0)]),
        Format::Q5_0 => tile("Q5_0", 256).plane(|e| nibble(6, e)).plane(|e| bits(2, e, 1)).per_block([half(0)]),
        Format::Q8_0 => tile("Q8_0", 128).plane(|e| bits(2 + e, 0, 8)).per_block([half(0)]),
        Format::Q4K => k_scales(tile("Q4K", 256).plane(|e| bits(16 + 32 * (e / 64) + e % 32, 4 * (e / 32 % 2), 4))),
        Format::Q6K => tile("Q6K", 256)
            .plane(|e| bits(64 * (e / 128) + e % 64, 4 * (e / 64 % 2), 4))
            .plane(|e| two(128, e))
            .per_strand(|quarter| [bits(192 + 4 * quarter, 0, 32)])
            .per_row([half(208)]),
        _ => return None,
    })
}

fn half(byte: usize) -> Bits {
    bits(byte, 0, 16)
}

/// In each run of 32 codes, the low nibbles are the first 16.
fn nibble(start: usize, e: usize) -> Bits {
    bits(start + 16 * (e / 32) + e % 16, 4 * (e / 16 % 2), 4)
}

/// In each run of 128 codes, each pair of bits of a byte is one quarter.
fn two(start: usize, e: usize) -> Bits {
    bits(start + 32 * (e / 128) + e % 32, 2 * (e / 32 % 4), 2)
}

/// The 6-bit scale and minimum of a strand's two groups, as 16 bits and 8, and then the block's two f16 factors.
fn k_scales(tile: TileLayout) -> TileLayout {
    let field = |group: usize, minimum: usize| match group {
        0..4 => [bits(4 + group + 4 * minimum, 0, 4), bits(4 + group + 4 * minimum, 4, 2)],
        _ => [bits(8 + group, 4 * minimum, 4), bits(group + 4 * minimum, 6, 2)],
    };
    let fields = |quarter: usize| (0..4).flat_map(move |i| field(2 * quarter + i / 2, i % 2));
    tile.per_strand(|quarter| fields(quarter).take(5))
        .per_strand(|quarter| fields(quarter).skip(5))
        .per_row([half(0), half(2)])
}

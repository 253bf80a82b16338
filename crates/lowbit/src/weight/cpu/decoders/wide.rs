//! The route of a format that has no decoder of its own.

use lowbit_formats::Scale;

use super::{Decoder, Fields, GROUP, Group, SIGNS};
use crate::Format;
use crate::cpu::simd::Simd;
use crate::weight::cpu::{MAX_BLOCK, PANEL};

/// What any block format can be widened to on its way to a matmul: 32 signed bytes, two factors and two offsets.
pub(crate) struct Wide;

impl Wide {
    /// Room for the longest block of a panel.
    pub const ROOM: usize = MAX_BLOCK / GROUP * PANEL * Self::BYTES;

    /// Widens `len` columns from `start` on, of a panel whose rows are as on disk.
    #[inline(always)]
    pub fn widen<'a>(format: Format, panel: &[u8], start: usize, len: usize, room: &'a mut [u8]) -> &'a [u8] {
        let bytes = |values: usize| values / format.block_len() * format.block_bytes();
        let from = bytes(start)..bytes(start + len);
        let per_group = GROUP / format.group_len();
        let mut codes = [0; MAX_BLOCK];
        let mut scales = [Scale::default(); MAX_BLOCK / 16];
        let codes = &mut codes[..len];
        let scales = &mut scales[..len / format.group_len()];
        let blocks: &mut [[[[u8; 4]; PANEL]; Self::BYTES / 4]] =
            bytemuck::cast_slice_mut(&mut room[..len / GROUP * PANEL * Self::BYTES]);
        for (row, stored) in (0..PANEL).zip(panel.chunks(panel.len() / PANEL)) {
            format.unpack(&stored[from.clone()], codes, scales).expect("the lengths are whole blocks");
            let groups = codes.as_chunks::<GROUP>().0.iter().zip(scales.chunks(per_group));
            for (block, (codes, scales)) in blocks.iter_mut().zip(groups) {
                let first = scales[0];
                let last = scales[per_group - 1];
                let scales = [first.factor, last.factor, -first.offset, -last.offset].map(f32::to_le_bytes);
                let codes: [[u8; 4]; 8] = bytemuck::cast(*codes);
                (0..8).for_each(|w| block[w][row] = codes[w]);
                (0..4).for_each(|i| block[8 + i][row] = scales[i]);
            }
        }
        bytemuck::cast_slice(blocks)
    }
}

impl Decoder for Wide {
    const BYTES: usize = 48;
    const BITS: u32 = 8;
    const HALVES: bool = true;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(block: Fields<S>, _: usize) -> Group<S> {
        let mut codes = [block.simd.word(SIGNS); 8];
        for (w, codes) in codes.iter_mut().enumerate() {
            *codes = *codes ^ block.word(4 * w);
        }
        Group { codes, factors: [block.f32(32), block.f32(36)], offsets: [block.f32(40), block.f32(44)] }
    }
}

//! How `GemmPortable` splits K among blocks.

use lowbit_gpu::Stream;

use crate::ops::linear::gpu::tiling::{PortableTiling, StreamK};
use crate::ops::linear::gpu::{Problem, Tiling};
use crate::weight::gpu::TILE_ROWS;

/// The kernel counts the rounds of all shared work tiles in 32 bits.
const MAX_ROUNDS: usize = 1 << 30;

/// `Tiling::SplitK` is worth timing up to so many tokens, and from so many rounds on.
const MAX_SLICED_TOKENS: usize = 64;
const MIN_SLICED_ROUNDS: usize = 8;

impl Problem {
    /// How the tiling deals the work tiles, unless it leaves them all whole.
    pub(in crate::ops::linear::gpu) fn stream_k(&self, tiling: Tiling) -> Option<StreamK> {
        let (portable, blocks) = match tiling {
            Tiling::GemmPortable(portable) => (portable, portable.streams * self.sms),
            Tiling::SplitK { slices } => (PortableTiling::SLICE, slices * self.portable_blocks(PortableTiling::SLICE)),
            Tiling::GemvTma(_) | Tiling::GemmWgmma(_) => return None,
        };
        let work_tiles = self.portable_blocks(portable);
        let rounds = self.steps.div_ceil(portable.k_split);
        if blocks == 0 || rounds == 0 {
            return None;
        }
        let shared_tiles = (work_tiles % blocks).min(Stream::COUNTERS / portable.waves()).min(MAX_ROUNDS / rounds);
        let share = (shared_tiles * rounds).div_ceil(blocks);
        if shared_tiles == 0 || share == rounds {
            return None;
        }
        let sharing_blocks = (shared_tiles * rounds).div_ceil(share);
        // A wave keeps whole matrix instructions, which are up to 16 tokens wide.
        let wave_tokens = portable.tokens.div_ceil(portable.k_split).next_multiple_of(TILE_ROWS);
        let part_bytes = portable.waves() * portable.tiles * TILE_ROWS * wave_tokens * size_of::<f32>();
        let partial_bytes = (sharing_blocks + shared_tiles) * part_bytes;
        Some(StreamK { whole_tiles: work_tiles - shared_tiles, shared_tiles, share, sharing_blocks, partial_bytes })
    }

    /// Even slices of K, if a dense weight would otherwise leave half the GPU idle.
    pub(super) fn split_k_candidate(&self) -> Option<Tiling> {
        // Only the dense formats have tiles of one chunk, and so many steps.
        let is_dense = self.chunks == 1;
        let rounds = self.steps / PortableTiling::SLICE.k_split;
        if !is_dense || self.routing.is_some() || self.m > MAX_SLICED_TOKENS || rounds < MIN_SLICED_ROUNDS {
            return None;
        }
        let slices = (self.sms / self.portable_blocks(PortableTiling::SLICE).max(1)).min(rounds);
        (slices >= 2).then_some(Tiling::SplitK { slices })
    }
}

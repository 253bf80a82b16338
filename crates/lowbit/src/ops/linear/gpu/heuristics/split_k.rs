//! When `GemmPortable` splits K among blocks.

use crate::ops::linear::gpu::tiling::PortableTiling;
use crate::ops::linear::gpu::{Problem, Tiling};

const MAX_TOKENS: usize = 64;
/// In a round, each of a block's waves takes a step along K and waits for memory. With fewer rounds than this, a second
/// launch would take longer than they do.
const MIN_ROUNDS: usize = 8;

impl Problem {
    /// Split-K, if a dense weight would otherwise leave half the GPU idle.
    pub(super) fn choose_split_k(&self) -> Option<Tiling> {
        // Only the dense formats have tiles of one chunk, and so many steps.
        let is_dense = self.chunks == 1;
        let rounds = self.steps / PortableTiling::SLICE.k_split;
        if !is_dense || self.routing.is_some() || self.m > MAX_TOKENS || rounds < MIN_ROUNDS {
            return None;
        }
        let slices = (self.sms / self.portable_blocks(PortableTiling::SLICE).max(1)).min(rounds);
        (slices >= 2).then_some(Tiling::SplitK { slices })
    }
}

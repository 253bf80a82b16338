//! Tilings for the experts of an MoE. A few routes are a work tile each, and many are first grouped by expert.

use crate::ops::linear::gpu::tiling::{PortableTiling, WgmmaTiling};
use crate::ops::linear::gpu::{Problem, Routing, Tiling};

/// With no more tiles than this for each SM, only splitting K makes enough waves.
const FEW_TILES_PER_SM: usize = 4;
/// Up to this K, a block for one route ends before its pipeline is full, so grouping pays a little earlier.
const SHORT_K: usize = 1024;

/// `GemmPortable` with a work tile for each route.
pub(super) fn ungrouped(waves: usize, k_split: usize) -> Tiling {
    Tiling::GemmPortable(PortableTiling::new(1, [1, waves / k_split, k_split]))
}

impl Problem {
    pub(super) fn choose_for_experts(&self, Routing { experts, top }: Routing) -> Tiling {
        // While few routes share an expert, grouping them costs more than it saves.
        let is_one_token = self.m <= top;
        let most_ungrouped = if self.padded_k() <= SHORT_K { experts.saturating_sub(1) / 2 } else { experts / 2 };
        if is_one_token || self.m <= most_ungrouped {
            return match self.choose_gemv() {
                Some(gemv) => Tiling::GemvTma(gemv),
                None if self.work_tiles(1, 1) <= FEW_TILES_PER_SM * self.sms => ungrouped(8, 8),
                None => ungrouped(4, 2),
            };
        }
        let mean_tokens = self.m.div_ceil(experts.max(1));
        if !self.can_use_wgmma() {
            return Tiling::GemmPortable(self.choose_portable(mean_tokens));
        }
        let (tokens, warpgroups) = match mean_tokens {
            ..=8 => (32, 3),
            9..=48 => (64, 3),
            49..=512 => (128, 3),
            _ => (256, 2),
        };
        Tiling::GemmWgmma(WgmmaTiling { tokens, warpgroups, cluster: 1 })
    }
}

//! The tilings that could be the best for a problem. Benchmarks time them all, and a saved tuning names one, so none
//! may leave these lists.

use super::gemv::{ACTIVATION_PIPELINE_BYTES, LONG_WEIGHT_PIPELINE_BYTES, PipelineBytes};
use super::moe::ungrouped;
use super::{KIB, wgmma};
use crate::DType;
use crate::ops::linear::gpu::tiling::{PortableTiling, WgmmaTiling};
use crate::ops::linear::gpu::{Problem, Routing, Tiling};
use crate::ops::linear::operand::Operand;

/// The tiles, the row waves and the K split of `GemmPortable`.
const PORTABLE_WAVES: [[usize; 3]; 10] =
    [[1, 1, 4], [1, 1, 8], [1, 2, 2], [1, 2, 4], [1, 4, 1], [1, 4, 2], [1, 8, 1], [2, 2, 2], [2, 4, 1], [2, 8, 1]];

const MAX_GEMV_TOKENS: usize = 32;
/// The most of the weight's tiles that a block of `GemvTma` multiplies at once.
const MAX_GEMV_TILES: usize = 16;
const GEMV_PIPELINES: [PipelineBytes; 3] = [
    PipelineBytes { weights: 44 * KIB, activations: 36 * KIB },
    PipelineBytes { weights: 70 * KIB, activations: 36 * KIB },
    PipelineBytes { weights: 44 * KIB, activations: 70 * KIB },
];

/// Up to here `GemvTma` is always chosen, and `GemmWgmma` is not worth timing.
const MAX_TOKENS_WITHOUT_WGMMA: usize = 8;
/// A tiling of `GemmWgmma` is timed if its estimate is within this factor of the best.
const WGMMA_TIME_FACTOR: f64 = 1.5;
/// Its shapes for experts, where a work tile may multiply only half its tokens.
const EXPERT_WGMMA_SHAPES: [wgmma::Shape; 8] =
    [(32, 2), (32, 3), (64, 2), (64, 3), (64, 4), (128, 2), (128, 3), (256, 2)];

impl Problem {
    /// They begin with the one that is chosen.
    pub fn candidates(&self) -> Vec<Tiling> {
        let others = match self.routing {
            Some(routing) => self.expert_candidates(routing),
            None if self.operand.is_8_bit_wgmma() => {
                self.wgmma_tilings(self.wgmma_shapes()).map(Tiling::GemmWgmma).collect()
            }
            None if self.can_use_wgmma() => [self.gemv_candidates(), self.wgmma_candidates()].concat(),
            None => [self.gemv_candidates(), self.portable_candidates()].concat(),
        };
        let mut all = vec![self.choose()];
        for tiling in others.into_iter().chain(self.split_k_candidate()) {
            if !all.contains(&tiling) {
                all.push(tiling);
            }
        }
        all
    }

    fn portable_candidates(&self) -> Vec<Tiling> {
        // This keeps the activations and the partial accumulators within 48 KiB, which every architecture allows a block.
        let max_lines = if self.operand == Operand::Float(DType::F32) { 64 } else { 128 };
        let mut all = Vec::from_iter(
            self.portable_tilings(self.m).flat_map(|tiling| self.with_streams(tiling)).map(Tiling::GemmPortable),
        );
        for tokens in [8, 16, 32, 64, 128] {
            let is_too_wide = tokens >= 2 * self.m.max(8);
            let is_too_narrow = 4 * tokens < self.m.min(256);
            if is_too_wide || is_too_narrow {
                continue;
            }
            for tiling in PORTABLE_WAVES.map(|waves| PortableTiling::new(tokens, waves)) {
                if tokens * tiling.tiles.max(tiling.k_split) <= max_lines {
                    all.push(Tiling::GemmPortable(tiling));
                }
            }
        }
        all
    }

    fn gemv_candidates(&self) -> Vec<Tiling> {
        let mut all = Vec::new();
        if self.m > MAX_GEMV_TOKENS || !self.can_use_tma() {
            return all;
        }
        let clusters: &[usize] = if self.arch.clusters { &[1, 2] } else { &[1] };
        for &cluster in clusters {
            for tiles in [1, 2] {
                let tiles_per_block = self.row_tiles.div_ceil((self.sms / cluster).max(1));
                let row_waves = tiles_per_block.div_ceil(tiles).min(8);
                let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves * tiles <= MAX_GEMV_TILES);
                for k_split in k_splits.take(2) {
                    let fit = |bytes| self.fit_gemv([tiles, row_waves, k_split, cluster], bytes);
                    all.extend(GEMV_PIPELINES.into_iter().filter_map(fit).map(Tiling::GemvTma));
                }
            }
        }
        all
    }

    fn wgmma_candidates(&self) -> Vec<Tiling> {
        if self.m <= MAX_TOKENS_WITHOUT_WGMMA {
            return Vec::new();
        }
        let limit = WGMMA_TIME_FACTOR * self.wgmma_time(self.choose_wgmma());
        let tilings = self.wgmma_tilings(&wgmma::SHAPES).chain(self.wgmma_tilings(&[(64, 4)]));
        tilings.filter(|&tiling| self.wgmma_time(tiling) < limit).map(Tiling::GemmWgmma).collect()
    }

    fn expert_candidates(&self, Routing { experts, top }: Routing) -> Vec<Tiling> {
        let mut all = Vec::new();
        let may_stay_ungrouped = self.m <= top.max(2 * experts);
        if may_stay_ungrouped {
            all.extend([ungrouped(4, 2), ungrouped(8, 4), ungrouped(8, 8)]);
        }
        if may_stay_ungrouped && self.can_use_tma() {
            let bytes = PipelineBytes { weights: LONG_WEIGHT_PIPELINE_BYTES, activations: ACTIVATION_PIPELINE_BYTES };
            for (row_waves, k_split) in [(1, 8), (2, 8), (3, 4), (4, 4), (6, 2), (8, 2)] {
                all.extend(self.fit_gemv([1, row_waves, k_split, 1], bytes).map(Tiling::GemvTma));
            }
        }
        let may_be_grouped = self.m > top;
        if may_be_grouped && self.can_use_wgmma() {
            let tiling = |(tokens, warpgroups)| Tiling::GemmWgmma(WgmmaTiling { tokens, warpgroups, cluster: 1 });
            all.extend(EXPERT_WGMMA_SHAPES.map(tiling));
        } else if may_be_grouped {
            all.extend(self.portable_tilings(self.m).map(Tiling::GemmPortable));
        }
        all
    }
}

//! The tilings that could be the best for a problem. Benchmarks time them all, and a tuning names one.

use crate::DType;
use crate::ops::linear::gpu::heuristics::{FOR_FP8, PORTABLE, PREFILLS, indexed, portable};
use crate::ops::linear::gpu::{Operand, Problem, Routing, Tiling};

/// The tokens and warpgroups of the prefill loop for experts, whose jobs may take half the tokens.
const ROUTED: [(usize, usize); 8] = [(32, 2), (32, 3), (64, 2), (64, 3), (64, 4), (128, 2), (128, 3), (256, 2)];

impl Problem {
    /// They begin with the one that is chosen.
    pub fn candidates(&self) -> Vec<Tiling> {
        let others = match self.routing {
            Some(routing) => self.routed(routing),
            None if self.operand == Operand::TokenFp8 => self.prefills(&FOR_FP8).collect(),
            None if self.has_wgmma() => self.decodes().chain(self.near_prefills()).collect(),
            None => self.decodes().chain(self.portables()).collect(),
        };
        let mut all = vec![self.choose()];
        for tiling in others.into_iter().chain(self.skinny()) {
            all.extend((!all.contains(&tiling)).then_some(tiling));
        }
        all
    }

    /// Each keeps its activations and its partial sums within 48 KiB, which every architecture allows a block.
    fn portables(&self) -> impl Iterator<Item = Tiling> {
        let most = if self.operand == Operand::Float(DType::F32) { 64 } else { 128 };
        let widths = [8, 16, 32, 64, 128]
            .into_iter()
            .filter(|&tokens| tokens < 2 * self.m.max(8) && 4 * tokens >= self.m.min(256));
        let waves = [
            [1, 1, 4],
            [1, 1, 8],
            [1, 2, 2],
            [1, 2, 4],
            [1, 4, 1],
            [1, 4, 2],
            [1, 8, 1],
            [2, 2, 2],
            [2, 4, 1],
            [2, 8, 1],
        ];
        let all = widths.flat_map(move |tokens| waves.map(|waves| (tokens, waves)));
        all.filter(move |&(tokens, [tiles, _, k_split])| tokens * tiles.max(k_split) <= most)
            .map(|(tokens, waves)| portable(tokens, waves))
    }

    fn decodes(&self) -> impl Iterator<Item = Tiling> {
        let shapes = [(1, 1), (1, 2), (2, 1), (2, 2)].into_iter().filter(|_| self.m <= 32 && self.has_tma());
        shapes.flat_map(move |(cluster, tiles)| {
            let row_waves = self.row_tiles.div_ceil((self.units / cluster).max(1)).div_ceil(tiles).min(8);
            let k_splits = [8, 4, 2, 1].into_iter().filter(move |k_split| k_split * row_waves * tiles <= 16).take(2);
            let all = k_splits.flat_map(|k_split| [[44, 36], [70, 36], [44, 70]].map(|kib| (k_split, kib)));
            all.filter_map(move |(k_split, kib)| {
                self.decode([tiles, row_waves, k_split, cluster], kib.map(|kib| kib << 10))
            })
        })
    }

    /// Those that the estimate puts within half as long again as the best.
    fn near_prefills(&self) -> impl Iterator<Item = Tiling> {
        let limit = 1.5 * self.prefill_time(self.choose_prefill());
        self.prefills(&PREFILLS)
            .chain(self.prefills(&[(64, 4)]))
            .filter(move |&tiling| self.m > 8 && self.prefill_time(tiling) < limit)
    }

    fn routed(&self, Routing { experts, top }: Routing) -> Vec<Tiling> {
        let mut all = Vec::new();
        if self.m <= top.max(2 * experts) {
            all.extend([(4, 2), (8, 4), (8, 8)].map(|(waves, k_split)| indexed(waves, k_split)));
            let waves = [(1, 8), (2, 8), (3, 4), (4, 4), (6, 2), (8, 2)].into_iter().filter(|_| self.has_tma());
            all.extend(waves.filter_map(|(waves, k_split)| self.decode([1, waves, k_split, 1], [72 << 10, 36 << 10])));
        }
        if self.m > top && self.has_wgmma() {
            all.extend(ROUTED.map(|(tokens, warpgroups)| Tiling::GemmWgmma { tokens, warpgroups, cluster: 1 }));
        } else if self.m > top {
            all.extend(PORTABLE);
        }
        all
    }
}

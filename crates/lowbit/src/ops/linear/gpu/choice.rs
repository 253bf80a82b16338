//! Choosing a tiling from the shape and the device's capabilities.

use super::{Operand, Problem, Routing, Tiling};
use crate::DType;

pub(super) const PORTABLE: [Tiling; 3] = [
    Tiling::Portable { tokens: 16, tiles: 1, row_waves: 1, k_split: 4 },
    Tiling::Portable { tokens: 32, tiles: 1, row_waves: 2, k_split: 2 },
    Tiling::Portable { tokens: 64, tiles: 2, row_waves: 4, k_split: 1 },
];

/// A job for each route.
pub(super) fn indexed(waves: usize, k_split: usize) -> Tiling {
    Tiling::Portable { tokens: 1, tiles: 1, row_waves: waves / k_split, k_split }
}

impl Problem {
    pub fn choose(&self) -> Tiling {
        if let Some(routing) = self.routing {
            return self.choose_routed(routing);
        }
        let decode = (self.m <= 16).then(|| self.choose_decode()).flatten();
        let prefill = || self.has_wgmma().then(|| self.choose_prefill());
        decode.or_else(prefill).unwrap_or_else(|| self.choose_portable(self.m))
    }

    fn has_wgmma(&self) -> bool {
        self.arch.hopper && self.steps > 0 && matches!(self.operand, Operand::Float(DType::F16 | DType::Bf16))
    }

    fn choose_routed(&self, Routing { experts, top }: Routing) -> Tiling {
        // While few routes share an expert, grouping them costs more than it saves.
        if self.m <= top || 2 * self.m <= experts {
            let k_split = if self.jobs(1, 1) <= 4 * self.units { 8 } else { 2 };
            return self.choose_decode().unwrap_or(indexed(k_split.max(4), k_split));
        }
        match self.m.div_ceil(experts.max(1)) {
            mean if !self.has_wgmma() => self.choose_portable(mean),
            ..=48 => Tiling::Prefill { tokens: 64, warpgroups: 3, cluster: 1 },
            49..=112 => Tiling::Prefill { tokens: 128, warpgroups: 2, cluster: 1 },
            _ => Tiling::Prefill { tokens: 256, warpgroups: 2, cluster: 1 },
        }
    }

    /// The widest tiling that the tokens fill and that still gives every unit a job.
    fn choose_portable(&self, tokens: usize) -> Tiling {
        match tokens {
            _ if self.operand == Operand::Float(DType::F32) => PORTABLE[0],
            // Its scales leave int8 no registers for the widest, and dot products would unroll past the code's cache.
            33.. if self.operand != Operand::Int8
                && self.arch.matrix_cores
                && self.blocks(PORTABLE[2]) >= self.units =>
            {
                PORTABLE[2]
            }
            17.. => PORTABLE[1],
            _ => PORTABLE[0],
        }
    }

    fn choose_decode(&self) -> Option<Tiling> {
        if !self.arch.hopper || self.steps == 0 || self.operand == Operand::Float(DType::F32) {
            return None;
        }
        // With few rows a block would read more activations than weights, so pairs of blocks halve K.
        let halves = self.routing.is_none() && self.m > 1 && self.row_tiles <= 2 * self.units && self.steps >= 8;
        let cluster = if halves { 2 } else { 1 };
        let matrices = if self.routing.is_some() { self.m } else { 1 };
        let row_waves = self.row_tiles.div_ceil((self.units / cluster / matrices).max(1)).min(7);
        // Each turn along K needs slots of its own, which are large with many tokens.
        let most_waves = if self.m <= 8 * matrices { 16 } else { 14 };
        let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= most_waves);
        k_splits.filter_map(|k_split| self.decode([1, row_waves, k_split, cluster], [72 << 10, 36 << 10])).next()
    }

    fn choose_prefill(&self) -> Tiling {
        let tilings = self.prefills(&[(32, 2), (64, 2), (64, 3), (128, 2), (256, 2)]);
        tilings.min_by(|&a, &b| self.prefill_time(a).total_cmp(&self.prefill_time(b))).expect("some have no cluster")
    }

    /// These tokens and warpgroups, with each size of cluster at which all blocks run at once.
    fn prefills(&self, shapes: &[(usize, usize)]) -> impl Iterator<Item = Tiling> {
        let all =
            shapes.iter().flat_map(|&(tokens, warpgroups)| (1..=4).map(move |cluster| (tokens, warpgroups, cluster)));
        all.filter_map(|(tokens, warpgroups, cluster)| {
            // A cluster lies within one of the chip's parts, whose units come in pairs but are otherwise uneven.
            let room = if cluster <= 2 { self.units } else { self.units * 7 / 8 };
            let fits = cluster == 1 || cluster <= self.steps && self.jobs(tokens, 4 * warpgroups) * cluster <= room;
            fits.then_some(Tiling::Prefill { tokens, warpgroups, cluster })
        })
    }

    /// Microseconds after the launch, fitted to q4_k on an H100. Only the order of two estimates matters.
    fn prefill_time(&self, tiling: Tiling) -> f64 {
        let Tiling::Prefill { tokens, warpgroups, cluster } = tiling else { return f64::INFINITY };
        let rounds = self.jobs(tokens, 4 * warpgroups).div_ceil(self.units) as f64;
        let depth = (self.steps.div_ceil(cluster) * self.chunks) as f64 / 4.0;
        let area = (tokens * warpgroups) as f64;
        let (decoding, multiplying) = (0.3 + 0.24 * warpgroups as f64 + 0.0015 * area, 0.1 + 0.005 * area);
        rounds * (depth * decoding.max(multiplying) + area * if cluster > 1 { 0.015 } else { 0.003 })
    }
}

#[cfg(feature = "diagnostics")]
impl Problem {
    /// Every tiling that could be the best, for benchmarks to try.
    pub fn candidates(&self) -> Vec<Tiling> {
        if let Some(routing) = self.routing {
            let few = self.m <= 2 * routing.experts;
            let mut all = Vec::from_iter([(4, 2), (8, 4), (8, 8)].map(|(waves, k_split)| indexed(waves, k_split)));
            let decodes = [(2, 8), (3, 2), (3, 4), (4, 2), (4, 4), (6, 2), (8, 1), (8, 2)]
                .into_iter()
                .filter(|_| self.arch.hopper);
            all.extend(
                decodes.filter_map(|(waves, k_split)| self.decode([1, waves, k_split, 1], [72 << 10, 36 << 10])),
            );
            all.retain(|_| few);
            all.extend(PORTABLE.into_iter().filter(|_| self.m > routing.top));
            let shapes = [(64, 2), (64, 3), (64, 4), (128, 2), (128, 3), (256, 2)]
                .into_iter()
                .filter(|_| self.m > routing.top && self.has_wgmma());
            all.extend(shapes.map(|(tokens, warpgroups)| Tiling::Prefill { tokens, warpgroups, cluster: 1 }));
            return all;
        }
        let mut all = vec![self.choose_portable(self.m)];
        if !self.arch.hopper {
            return PORTABLE.to_vec();
        }
        for (cluster, tiles) in [(1, 1), (1, 2), (2, 1), (2, 2), (4, 2)].into_iter().filter(|_| self.m <= 32) {
            let row_waves = (self.row_tiles.div_ceil(self.units / cluster)).div_ceil(tiles).min(8);
            let most_waves = if tiles == 1 { 16 } else { 8 };
            let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= most_waves).take(2);
            for (k_split, rings) in
                k_splits.flat_map(|k_split| [[44, 36], [70, 36], [100, 12], [44, 70]].map(|rings| (k_split, rings)))
            {
                let tiling = self.decode([tiles, row_waves, k_split, cluster], rings.map(|kib| kib << 10));
                all.extend(tiling.filter(|tiling| !all.contains(tiling)));
            }
        }
        let shapes = [(32, 2), (32, 3), (48, 2), (64, 2), (64, 3), (64, 4), (128, 2), (128, 3), (256, 2)];
        let limit = 1.5 * self.prefill_time(self.choose_prefill());
        let prefills = self.prefills(&shapes).filter(|_| self.m > 8 && self.has_wgmma());
        all.extend(prefills.filter(|&tiling| self.prefill_time(tiling) < limit));
        all
    }
}

//! Choosing a tiling from the shape and the device's capabilities.

use super::{Operand, Problem, Tiling};
use crate::DType;

pub(super) const PORTABLE: [Tiling; 3] = [
    Tiling::Portable { tokens: 16, tiles: 1, row_waves: 1, k_split: 4 },
    Tiling::Portable { tokens: 32, tiles: 1, row_waves: 2, k_split: 2 },
    Tiling::Portable { tokens: 64, tiles: 2, row_waves: 4, k_split: 1 },
];

impl Problem {
    pub fn choose(&self) -> Tiling {
        let sixteen_bits = matches!(self.operand, Operand::Float(DType::F16 | DType::Bf16));
        let hopper = match self.m {
            _ if !self.arch.hopper || self.steps == 0 || self.operand == Operand::Float(DType::F32) => None,
            ..=16 => self.choose_decode(),
            _ => None,
        };
        let prefill = || (self.arch.hopper && self.steps > 0 && sixteen_bits).then(|| self.choose_prefill());
        hopper.or_else(prefill).unwrap_or_else(|| self.choose_portable())
    }

    /// The widest tiling that the tokens fill and that still gives every unit a job.
    fn choose_portable(&self) -> Tiling {
        match self.m {
            _ if self.operand == Operand::Float(DType::F32) => PORTABLE[0],
            // Its scales leave int8 no registers for the widest.
            33.. if self.operand != Operand::Int8 && self.blocks(PORTABLE[2]) >= self.units => PORTABLE[2],
            17.. => PORTABLE[1],
            _ => PORTABLE[0],
        }
    }

    fn choose_decode(&self) -> Option<Tiling> {
        // With few rows a block would read more activations than weights, so pairs of blocks halve K.
        let cluster = if self.m > 1 && self.row_tiles <= 2 * self.units && self.steps >= 8 { 2 } else { 1 };
        let row_waves = (self.row_tiles * cluster).div_ceil(self.units).min(7);
        let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= 16);
        k_splits.filter_map(|k_split| self.decode([1, row_waves, k_split, cluster], [72 << 10, 36 << 10])).next()
    }

    fn choose_prefill(&self) -> Tiling {
        let tokens = match self.m {
            ..=32 => 32,
            33..=64 => 64,
            m if m <= 128 || self.jobs(128, 8) <= self.units => 128,
            _ => 256,
        };
        let cluster = if self.jobs(tokens, 8) * 2 <= self.units && self.steps >= 2 { 2 } else { 1 };
        Tiling::Prefill { tokens, warpgroups: 2, cluster }
    }
}

#[cfg(feature = "diagnostics")]
impl Problem {
    /// Every tiling that could be the best, for benchmarks to try.
    pub fn candidates(&self) -> Vec<Tiling> {
        let mut all = vec![self.choose_portable()];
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
        for (tokens, most_warpgroups) in [(32, 4), (48, 4), (64, 4), (128, 3), (256, 2)] {
            let suits = self.m > 8
                && self.operand != Operand::Int8
                && tokens < 2 * self.m.max(17)
                && 4 * tokens >= self.m.min(512);
            for (warpgroups, cluster) in (2..=most_warpgroups).flat_map(|g| [1, 2, 3, 4, 6, 8].map(|c| (g, c))) {
                let blocks = self.jobs(tokens, 4 * warpgroups) * cluster;
                if suits && 3 * blocks > self.units && (cluster == 1 || blocks <= self.units && cluster <= self.steps) {
                    all.push(Tiling::Prefill { tokens, warpgroups, cluster });
                }
            }
        }
        all
    }
}

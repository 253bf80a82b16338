//! Choosing a tiling from the shape and the device's capabilities.

mod candidates;
mod tuned;

pub(crate) use tuned::TunedTilings;

use super::{Operand, Problem, Routing, Tiling};
use crate::DType;

/// The defaults of the portable loop, from the fewest outputs a wave to the most. The last two do the same work
/// a wave, and the one with more waves is for units whose shared memory holds only one block.
pub(crate) const PORTABLE: [Tiling; 6] = [
    portable(8, [1, 1, 8]),
    portable(16, [1, 2, 4]),
    portable(32, [1, 2, 4]),
    portable(32, [1, 4, 2]),
    portable(64, [2, 8, 1]),
    portable(64, [2, 4, 1]),
];

/// The tokens and warpgroups of the prefill loop.
pub(crate) const PREFILLS: [(usize, usize); 10] =
    [(32, 2), (32, 3), (64, 2), (64, 3), (96, 2), (96, 3), (128, 2), (128, 3), (192, 2), (256, 2)];

/// Those for e4m3, whose sums come 64 tokens at a time.
pub(crate) const FOR_FP8: [(usize, usize); 3] = [(128, 2), (192, 2), (256, 2)];

pub(crate) const fn portable(tokens: usize, [tiles, row_waves, k_split]: [usize; 3]) -> Tiling {
    Tiling::GemmPortable { tokens, tiles, row_waves, k_split }
}

/// A job for each route.
pub(crate) fn indexed(waves: usize, k_split: usize) -> Tiling {
    portable(1, [1, waves / k_split, k_split])
}

impl Problem {
    pub fn choose(&self) -> Tiling {
        if let Some(routing) = self.routing {
            return self.choose_routed(routing);
        }
        if self.operand == Operand::TokenFp8 {
            return self.choose_prefill();
        }
        let decode = (self.m <= self.most_to_decode()).then(|| self.choose_decode()).flatten();
        let prefill = || self.has_wgmma().then(|| self.choose_prefill());
        decode.or_else(prefill).or_else(|| self.skinny()).unwrap_or_else(|| self.choose_portable(self.m))
    }

    /// The most tokens for the decode loop. The prefill loop overtakes it sooner where it fills the chip, with many
    /// rows or with clusters of four, unless it has a lattice's runs to deal.
    fn most_to_decode(&self) -> usize {
        match (4 * self.row_tiles).div_ceil(self.units) {
            _ if !self.has_wgmma() => 16,
            _ if self.codebook_bytes > 0 => 32,
            ..=7 if self.steps * self.chunks >= 32 => 24,
            ..=14 => 32,
            15..=56 => 24,
            57..=128 => 16,
            _ => 8,
        }
    }

    /// Whether the main loop should round activations to MXFP4 itself. The portable loop does so again for each tile of
    /// rows, which pays only while it takes a unit less time than a launch would, by a count of instructions.
    pub(crate) fn encodes_in_loop(&self, tiling: Tiling) -> bool {
        let groups = self.m.div_ceil(if self.operand == Operand::Mxfp4 { 16 } else { 8 });
        let blocks = self.row_tiles * groups * self.steps * self.chunks * 2;
        let is_small = self.m <= 32 && blocks <= self.units * if self.arch.pdl { 128 } else { 512 };
        match tiling {
            Tiling::GemmPortable { .. } => is_small && self.arch.matrix_cores,
            Tiling::GemvTma { cluster, slots: [_, x_slots], .. } => self.steps.div_ceil(cluster) <= x_slots,
            Tiling::SplitK { .. } | Tiling::GemmWgmma { .. } => false,
        }
    }

    pub(crate) fn has_tma(&self) -> bool {
        self.arch.tma && self.steps > 0 && self.operand != Operand::Float(DType::F32)
    }

    pub(crate) fn has_wgmma(&self) -> bool {
        self.arch.wgmma && self.has_tma() && matches!(self.operand, Operand::Float(_))
    }

    fn choose_routed(&self, Routing { experts, top }: Routing) -> Tiling {
        // While few routes share an expert, grouping them costs more than it saves.
        if self.m <= top || 2 * self.m <= experts {
            let k_split = if self.jobs(1, 1) <= 4 * self.units { 8 } else { 2 };
            return self.choose_decode().unwrap_or(indexed(k_split.max(4), k_split));
        }
        match self.m.div_ceil(experts.max(1)) {
            mean if !self.has_wgmma() => self.choose_portable(mean),
            ..=48 => Tiling::GemmWgmma { tokens: 64, warpgroups: 3, cluster: 1 },
            49..=512 => Tiling::GemmWgmma { tokens: 128, warpgroups: 3, cluster: 1 },
            _ => Tiling::GemmWgmma { tokens: 256, warpgroups: 2, cluster: 1 },
        }
    }

    /// The largest tiling that the tokens fill and that still gives about every unit a job, and eight waves to run.
    fn choose_portable(&self, tokens: usize) -> Tiling {
        // Scaling the sums leaves no registers for the widest, and dot products would unroll past the code's cache.
        let widest = match self.operand {
            Operand::Float(DType::F32) => 16,
            _ if !self.arch.matrix_cores => 16,
            Operand::Float(_) | Operand::Mxfp4 => 64,
            _ => 32,
        };
        let is_filled = |tiling: &Tiling| tiling.tokens() <= widest && tiling.tokens() < 2 * tokens;
        let is_busy = |&tiling: &Tiling| 8 * self.blocks(tiling) >= 7 * self.units && self.resident_waves(tiling) >= 8;
        self.default_portables().into_iter().filter(is_filled).rfind(is_busy).unwrap_or(PORTABLE[0])
    }

    /// A wave takes one tile of rows where it lacks the registers for two.
    fn default_portables(&self) -> [Tiling; 6] {
        let is_cramped = self.tile_bytes > self.arch.paired_tile_bytes;
        PORTABLE.map(|tiling| match tiling {
            Tiling::GemmPortable { tokens, tiles: 2.., row_waves, k_split } if is_cramped => {
                portable(tokens, [1, row_waves, k_split])
            }
            _ => tiling,
        })
    }

    /// How many waves of the portable loop a unit's registers and shared memory hold at once, by estimate.
    fn resident_waves(&self, tiling: Tiling) -> usize {
        let Tiling::GemmPortable { tokens, tiles, row_waves, k_split } = tiling else { return 0 };
        // A wave holds its sums and two rounds of tiles, and each lane about 64 other words.
        let registers = tiles * (16 * tokens + self.tile_bytes / 2) + 64 * self.arch.wave as usize;
        let slice = (self.chunks * self.operand.chunk_bytes() * k_split * tokens).min(18 << 10);
        let (shared, waves) = (2 * slice + self.codebook_bytes, row_waves * k_split);
        waves * (self.arch.registers_per_sm / (waves * registers)).min(self.arch.shared_per_sm / shared)
    }

    fn choose_decode(&self) -> Option<Tiling> {
        if !self.has_tma() {
            return None;
        }
        let cluster = if self.halves_k() { 2 } else { 1 };
        let (blocks, most_waves, weight_pipeline) = match self.routing {
            // Experts cannot be loaded ahead, so both halves of a unit go to this kernel, and to its weights.
            Some(_) => ((2 * self.units / self.m).min(self.row_tiles.div_ceil(3)), 16, 72 << 10),
            None => (self.units / cluster, self.most_decode_waves(), self.weight_ring_bytes()),
        };
        // Scaling the sums takes more registers than that many waves would leave.
        let most_waves = if self.has_wgmma() { most_waves } else { 6 };
        let each = self.row_tiles.div_ceil(blocks.max(1));
        let row_waves = each.div_ceil(each.div_ceil(most_waves.min(7)));
        let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= most_waves);
        k_splits.filter_map(|k_split| self.decode([1, row_waves, k_split, cluster], [weight_pipeline, 36 << 10])).next()
    }

    /// More tokens and larger tiles take more registers.
    fn most_decode_waves(&self) -> usize {
        match self.m {
            ..=8 => 16,
            9..=16 if self.tile_bytes < 4 << 10 => 14,
            _ => 8,
        }
    }

    /// Shallow tiles pass through the decode loop's ring faster, and many tokens wait longer behind a deep ring.
    fn weight_ring_bytes(&self) -> usize {
        match self.chunks {
            ..4 => 72 << 10,
            _ if self.m > 8 && self.tile_bytes < 3 << 10 => 44 << 10,
            _ => 54 << 10,
        }
    }

    /// Whether pairs of the decode loop's blocks share their rows. With few rows a block would otherwise read more
    /// activations than weights. For one token it pays only with a short K, or to give a unit a second block where
    /// the tiles are too large for one block's ring to keep the memory busy.
    fn halves_k(&self) -> bool {
        let pays = match (2 * self.row_tiles).div_ceil(self.units) {
            halves if self.m > 1 => halves <= 7,
            halves => halves <= 4 && self.steps <= 32 || (9..=14).contains(&halves) && self.tile_bytes >= 2 << 10,
        };
        pays && self.arch.clusters && self.routing.is_none() && self.steps >= 8
    }

    pub(crate) fn choose_prefill(&self) -> Tiling {
        let tilings = self.prefills(if self.operand == Operand::TokenFp8 { &FOR_FP8 } else { &PREFILLS });
        tilings.min_by(|&a, &b| self.prefill_time(a).total_cmp(&self.prefill_time(b))).expect("some have no cluster")
    }

    /// These tokens and warpgroups, with each size of cluster at which all blocks run at once.
    pub(crate) fn prefills(&self, shapes: &[(usize, usize)]) -> impl Iterator<Item = Tiling> {
        let all =
            shapes.iter().flat_map(|&(tokens, warpgroups)| (1..=4).map(move |cluster| (tokens, warpgroups, cluster)));
        all.filter_map(|(tokens, warpgroups, cluster)| {
            // A cluster lies within one of the chip's parts, whose units come in pairs but are otherwise uneven.
            let room = if cluster <= 2 { self.units } else { self.units * 7 / 8 };
            let splits = cluster <= self.steps && self.jobs(tokens, 4 * warpgroups) * cluster <= room;
            // The widest tile leaves no registers for sending its sums.
            let fits = cluster == 1 || splits && tokens < 256;
            fits.then_some(Tiling::GemmWgmma { tokens, warpgroups, cluster })
        })
    }

    /// Microseconds after the launch, fitted to q4_k in ten shapes on an H200. Only the order of two estimates matters.
    pub(crate) fn prefill_time(&self, tiling: Tiling) -> f64 {
        let Tiling::GemmWgmma { tokens, warpgroups, cluster } = tiling else { return f64::INFINITY };
        let rounds = self.jobs(tokens, 4 * warpgroups).div_ceil(self.units) as f64;
        let depth = (self.steps.div_ceil(cluster) * self.chunks) as f64 / 4.0;
        let area = (tokens * warpgroups) as f64;
        let (decoding, multiplying) = (0.29 + 0.24 * warpgroups as f64 + 0.002 * area, 0.2 + 0.0041 * area);
        rounds * (depth * decoding.max(multiplying) + area * if cluster > 1 { 0.016 } else { 0.0055 })
    }
}

#[cfg(all(test, feature = "diagnostics"))]
mod tests {
    use lowbit_gpu::Gpu;

    use crate::{Activations, DType, Device, Format, Linear, Tensor, Weight};

    /// A survey lists all that its architecture was ever asked for, so no two tests of this crate share one.
    fn kernels(arch: &str, format: Format, activations: Activations, [m, n, k]: [usize; 3]) -> Vec<&'static str> {
        let gpu = Gpu::survey(arch).unwrap();
        let stream = Device(Some(gpu.clone())).stream().unwrap();
        // SAFETY: a survey runs no kernel.
        let weight = unsafe { Weight::hollow(&stream, format, [n, k]) }.unwrap();
        let [x, mut y] = [k, n].map(|len| Tensor::zeros(&stream, DType::Bf16, [m, len]).unwrap());
        Linear::new(&weight).activations(activations).run(&stream, &x, &mut y).unwrap();
        gpu.instances().iter().map(|instance| instance.template.name).collect()
    }

    #[test]
    fn a_deep_dense_weight_of_few_rows_is_split_among_blocks() {
        for (arch, m) in [("sm_86", 1), ("sm_89", 64), ("gfx90a", 64)] {
            let of = |shape| kernels(arch, Format::Bf16, Activations::Native, shape);
            assert_eq!(of([m, 4096, 5120]), ["GemmPortable"], "{arch}");
            assert!(of([m, 32, 5120]).contains(&"GemmSplitK"), "{arch}");
        }
    }

    #[test]
    fn a_small_mxfp4_product_is_one_launch_and_a_large_one_encodes_once() {
        for arch in ["sm_100", "gfx950", "gfx1201"] {
            let of = |shape| kernels(arch, Format::Mxfp4, Activations::Mxfp4, shape);
            assert_eq!(of([16, 2880, 512]).len(), 1, "{arch}");
            assert!(of([256, 3072, 1536]).contains(&"Prologue"), "{arch}");
        }
    }
}

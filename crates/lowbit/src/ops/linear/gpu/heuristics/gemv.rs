//! Tilings for `GemvTma`, and the shared memory of its two pipelines.
//!
//! A block takes at most half an SM, so that with PDL the next kernel's weights load while this one still runs.

use lowbit_gpu::Arch;

use super::KIB;
use crate::ops::linear::gpu::tiling::{GemvTiling, Stages};
use crate::ops::linear::gpu::{Problem, Tiling};
use crate::ops::linear::operand::Operand;
use crate::weight::gpu::TILE_ROWS;

/// The bytes that each pipeline should have, if there is room.
#[derive(Clone, Copy)]
pub(super) struct PipelineBytes {
    pub weights: usize,
    pub activations: usize,
}

/// For shallow tiles, which pass through the pipeline faster, and for experts.
pub(super) const LONG_WEIGHT_PIPELINE_BYTES: usize = 72 * KIB;
const WEIGHT_PIPELINE_BYTES: usize = 54 * KIB;
/// For many tokens, which would wait longer behind more weights.
const SHORT_WEIGHT_PIPELINE_BYTES: usize = 44 * KIB;
pub(super) const ACTIVATION_PIPELINE_BYTES: usize = 36 * KIB;
const MAX_STAGES: usize = 16;

/// What the driver keeps of a block's shared memory, and the barriers.
const RESERVED_BYTES: usize = 2 * KIB;
/// The tokens of one matrix instruction, and the bytes of its accumulators.
const MMA_TOKENS: usize = 8;
const FRAGMENT_BYTES: usize = TILE_ROWS * MMA_TOKENS * size_of::<f32>();
/// TMA writes to shared memory at multiples of this.
const TMA_ALIGNMENT: usize = 128;
/// A codebook is spread over the banks in so many copies, where they take at most so many bytes.
const CODEBOOK_COPIES: usize = 16;
const MAX_CODEBOOK_COPIES_BYTES: usize = 32 * KIB;

/// The waves that multiply, in a block whose registers leave room for a second.
const MAX_WAVES: usize = 16;
/// The same where the accumulators are scaled, which takes more registers.
const MAX_SCALING_WAVES: usize = 6;
/// Those of them that have rows of their own, which leaves enough to split K in two.
const MAX_ROW_WAVES: usize = 7;
/// The fewest tiles of an expert's rows that are worth a block.
const MIN_EXPERT_TILES: usize = 3;
/// The fewest steps along K that are worth splitting in a cluster.
const MIN_CLUSTER_STEPS: usize = 8;
/// `MAX_COLUMNS` and `WAVES` of `NormedRow`, in gemv_norm.cuh.
const MAX_NORMED_COLUMNS: usize = 8192;
const NORM_WAVES: usize = 8;
/// A router of 256 experts, with a row for a shared expert's gate.
const MAX_NORMED_ROWS: usize = 272;

/// Every block reads all of a folded norm's operands. With a block on each SM, that takes longer than a launch.
pub(crate) fn gains_by_folding_a_norm(arch: &Arch, tokens: usize, rows: usize) -> bool {
    arch.tma && tokens == 1 && rows <= MAX_NORMED_ROWS
}

impl Problem {
    pub(in crate::ops::linear::gpu) fn can_fold_norm(&self, tiling: Tiling) -> bool {
        let Tiling::GemvTma(gemv) = tiling else { return false };
        let fits = self.padded_k() <= MAX_NORMED_COLUMNS && gemv.row_waves * gemv.k_split >= NORM_WAVES;
        fits && gains_by_folding_a_norm(self.arch, self.m, self.row_tiles * TILE_ROWS)
    }

    /// The largest M for the GEMV kernel. The GEMM kernel wins earlier where it fills the GPU, with a large N or with a K
    /// that clusters of four can split, except for the codebook formats, whose table lookups slow it more.
    pub(super) fn max_gemv_tokens(&self) -> usize {
        if !self.can_use_wgmma() {
            return 16;
        }
        if self.has_codebook() {
            return 32;
        }
        match self.rows_per_sm() {
            ..=28 if self.padded_k() >= 2048 => 24,
            ..=56 => 32,
            57..=224 => 24,
            225..=512 => 16,
            _ => 8,
        }
    }

    /// The weight's rows are dealt evenly to the blocks, and the waves that those leave over split K.
    pub(super) fn choose_gemv(&self) -> Option<GemvTiling> {
        // `GemmPortable` rounds one token to int8 within its loop, and needs fewer instructions to multiply it.
        let is_one_int8_token = self.operand == Operand::Int8 && (self.m == 1 || self.routing.is_some());
        if !self.can_use_tma() || is_one_int8_token {
            return None;
        }
        let cluster = if self.splits_k_in_a_cluster() { 2 } else { 1 };
        let blocks = match self.routing {
            None => self.sms / cluster,
            // Experts cannot be loaded ahead, so both halves of each SM go to this kernel.
            Some(_) => (2 * self.sms / self.m).min(self.row_tiles.div_ceil(MIN_EXPERT_TILES)),
        };
        let max_waves = self.max_gemv_waves();
        let tiles_per_block = self.row_tiles.div_ceil(blocks.max(1));
        // A second round of an expert's blocks would start with empty pipelines, which costs more than not splitting K.
        if self.routing.is_some() && (MAX_ROW_WAVES + 1..=max_waves).contains(&tiles_per_block) {
            let bytes = PipelineBytes { weights: self.arch.shared_per_sm / 2, activations: ACTIVATION_PIPELINE_BYTES };
            if let Some(tiling) = self.fit_gemv([1, tiles_per_block, max_waves / tiles_per_block, 1], bytes) {
                return Some(tiling);
            }
        }
        // More than one block can take are split evenly among several.
        let rounds = tiles_per_block.div_ceil(max_waves.min(MAX_ROW_WAVES));
        let row_waves = tiles_per_block.div_ceil(rounds);

        let bytes = PipelineBytes { weights: self.weight_pipeline_bytes(), activations: ACTIVATION_PIPELINE_BYTES };
        let mut k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= max_waves);
        k_splits.find_map(|k_split| self.fit_gemv([1, row_waves, k_split, cluster], bytes))
    }

    /// This tiling with pipelines of about the `wanted` bytes, if it can fit in half an SM.
    pub(super) fn fit_gemv(
        &self,
        [tiles, row_waves, k_split, cluster]: [usize; 4],
        wanted: PipelineBytes,
    ) -> Option<GemvTiling> {
        let tokens = if self.m == 1 || self.routing.is_some() { 1 } else { self.m.next_multiple_of(MMA_TOKENS) };
        let weight_stage = tiles * row_waves * self.tile_bytes;
        let activation_stage = (tokens * self.gemv_line_bytes()).next_multiple_of(TMA_ALIGNMENT);

        let fragments = tiles * row_waves * tokens.div_ceil(MMA_TOKENS);
        let partial_bytes = cluster * k_split * fragments.div_ceil(cluster) * FRAGMENT_BYTES;
        let fixed_bytes = RESERVED_BYTES + self.codebook_copies() * self.codebook_bytes + partial_bytes;
        let room = (self.arch.shared_per_sm / 2).checked_sub(fixed_bytes)?;

        // A stage belongs to one of the `k_split` sets of waves, so they come in multiples of that.
        let min_stages = k_split.max(2);
        let stages = |bytes: usize, stage: usize| {
            (bytes / stage / k_split * k_split).clamp(min_stages, MAX_STAGES.next_multiple_of(k_split))
        };
        let min_weight_bytes = min_stages * weight_stage;
        // With one stage of activations for each set, each would wait for its next.
        let activation_bytes = wanted.activations.max(2 * min_stages * activation_stage);
        let activations = stages(activation_bytes.min(room.checked_sub(min_weight_bytes)?), activation_stage);

        let weight_room = room.checked_sub(activations * activation_stage)?;
        if weight_room < min_weight_bytes {
            return None;
        }
        let weights = stages(wanted.weights.min(weight_room), weight_stage);
        Some(GemvTiling { tokens, tiles, row_waves, k_split, cluster, stages: Stages { weights, activations } })
    }

    /// A whole number of blocks for each SM, or one would get two while another has none.
    pub(in crate::ops::linear::gpu) fn gemv_blocks(&self, tiling: GemvTiling) -> usize {
        let fewest = self.row_tiles.div_ceil(tiling.tiles * tiling.row_waves);
        let clusters_at_once = self.sms / tiling.cluster;
        let clusters = match self.routing {
            None => fewest.next_multiple_of(clusters_at_once.max(1)).min(self.row_tiles),
            Some(_) => fewest.max(clusters_at_once / self.m).min(self.row_tiles) * self.m,
        };
        clusters * tiling.cluster
    }

    /// The bytes of one token in a stage of activations: `LINE` in gemv_tma.cu. The padding puts neighbouring tokens in
    /// different banks, and the codebook formats read wider runs.
    pub(in crate::ops::linear::gpu) fn gemv_line_bytes(&self) -> usize {
        let padding = if self.has_codebook() && self.rounds_weights() { 64 } else { 16 };
        self.step_bytes() + padding
    }

    pub(in crate::ops::linear::gpu) fn codebook_copies(&self) -> usize {
        let fits = CODEBOOK_COPIES * self.codebook_bytes <= MAX_CODEBOOK_COPIES_BYTES;
        if self.has_codebook() && fits { CODEBOOK_COPIES } else { 1 }
    }

    fn rows_per_sm(&self) -> usize {
        (self.row_tiles * TILE_ROWS).div_ceil(self.sms)
    }

    /// More tokens and larger tiles take more registers.
    fn max_gemv_waves(&self) -> usize {
        if !self.rounds_weights() {
            return MAX_SCALING_WAVES;
        }
        match self.m {
            // With experts a block has one token.
            _ if self.routing.is_some() => MAX_WAVES,
            ..=8 => MAX_WAVES,
            9..=16 if self.tile_bytes < 4 * KIB => 14,
            _ => 8,
        }
    }

    fn weight_pipeline_bytes(&self) -> usize {
        let has_shallow_tiles = self.chunks < 4;
        if self.routing.is_some() || has_shallow_tiles {
            LONG_WEIGHT_PIPELINE_BYTES
        } else if self.m > MMA_TOKENS && self.tile_bytes < 3 * KIB {
            SHORT_WEIGHT_PIPELINE_BYTES
        } else {
            WEIGHT_PIPELINE_BYTES
        }
    }

    /// Whether pairs of blocks share their rows, and each takes half of K.
    fn splits_k_in_a_cluster(&self) -> bool {
        if !self.arch.clusters || self.routing.is_some() || self.steps < MIN_CLUSTER_STEPS {
            return false;
        }
        let rows = self.rows_per_sm();
        if self.m > 1 {
            // With so few rows, a block would otherwise read more activations than weights.
            return rows <= 56;
        }
        let is_small = rows <= 32 && self.steps <= 32;
        // Such tiles are too large for one block's pipeline to keep the memory busy.
        let needs_a_second_block = (65..=112).contains(&rows) && self.tile_bytes >= 2 * KIB;
        is_small || needs_a_second_block
    }
}

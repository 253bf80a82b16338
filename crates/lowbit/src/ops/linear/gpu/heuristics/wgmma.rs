//! Tilings for `GemmWgmma`, by a small cost model, and the shared memory of its two pipelines.

use super::KIB;
use crate::ops::linear::gpu::Problem;
use crate::ops::linear::gpu::tiling::{Stages, WgmmaTiling};
use crate::ops::linear::operand::Operand;

/// The tokens and warpgroups of a block.
pub(super) type Shape = (usize, usize);

pub(super) const SHAPES: [Shape; 10] =
    [(32, 2), (32, 3), (64, 2), (64, 3), (96, 2), (96, 3), (128, 2), (128, 3), (192, 2), (256, 2)];
/// Those for e4m3, which is multiplied 64 tokens at a time.
const FP8_SHAPES: [Shape; 4] = [(64, 2), (128, 2), (192, 2), (256, 2)];
const HADAMARD_SHAPES: [Shape; 3] = [(128, 2), (192, 2), (256, 2)];

const MAX_CLUSTER: usize = 4;
/// With fewer tokens, blocks that share them lose as much by waiting for each other as they gain.
const MIN_SHARED_TOKENS: usize = 2048;
const MIN_SHARED_TOKENS_IN_8_BITS: usize = 768;
/// This tile leaves no registers for sending its accumulators to another block.
const WIDEST_TOKENS: usize = 256;

/// What the barriers and the alignment of the stages take of a block's shared memory.
const RESERVED_BYTES: usize = 4 * KIB;
/// What the barriers and the tokens' scales take, where a stage of weights is bytes and needs no padding.
const RESERVED_BYTES_IN_8_BITS: usize = 3 * KIB;
/// The bytes of a token in a stage of activations or a box of outputs, which is the width of TMA's swizzle.
const LINE_BYTES: usize = 128;
const MIN_STAGES: usize = 2;
const MAX_WEIGHT_STAGES: usize = 8;
const MAX_ACTIVATION_STAGES: usize = 12;

impl Problem {
    pub(super) fn choose_wgmma(&self) -> WgmmaTiling {
        let by_time = |a: &WgmmaTiling, b: &WgmmaTiling| self.wgmma_time(*a).total_cmp(&self.wgmma_time(*b));
        self.wgmma_tilings(self.wgmma_shapes()).min_by(by_time).expect("a cluster of one always fits")
    }

    pub(super) fn wgmma_shapes(&self) -> &'static [Shape] {
        match self.operand {
            Operand::TokenFp8 => &FP8_SHAPES,
            Operand::HadamardInt8 => &HADAMARD_SHAPES,
            _ => &SHAPES,
        }
    }

    /// These shapes, with each size of cluster that fits.
    pub(super) fn wgmma_tilings(&self, shapes: &[Shape]) -> impl Iterator<Item = WgmmaTiling> {
        let with_clusters = |&(tokens, warpgroups): &Shape| {
            (1..=MAX_CLUSTER).map(move |cluster| WgmmaTiling { tokens, warpgroups, cluster })
        };
        shapes.iter().flat_map(with_clusters).filter(|&tiling| tiling.cluster == 1 || self.cluster_fits(tiling))
    }

    /// A cluster splits the K of one work tile, and all its like must run at once.
    fn cluster_fits(&self, tiling: WgmmaTiling) -> bool {
        // A cluster lies within one GPC, whose SMs come in pairs but are otherwise uneven in number.
        let usable_sms = if tiling.cluster <= 2 { self.sms } else { self.sms * 7 / 8 };
        tiling.cluster <= self.steps && tiling.tokens < WIDEST_TOKENS && self.wgmma_blocks(tiling) <= usable_sms
    }

    /// Microseconds after the launch, fitted to q4_k in ten shapes on an H200, and to fp8 in three on an H100. Only the
    /// order of two estimates matters.
    pub(super) fn wgmma_time(&self, tiling: WgmmaTiling) -> f64 {
        let rounds = self.work_tiles(tiling.tokens, tiling.tiles()).div_ceil(self.sms) as f64;
        let area = (tiling.tokens * tiling.warpgroups) as f64;
        // These two are for 256 columns, and run side by side.
        let decoding = 0.29 + 0.24 * tiling.warpgroups as f64 + 0.002 * area;
        let multiplying = 0.2 + 0.0041 * area;
        let step = if self.operand.is_8_bit_wgmma() { 0.33 + 0.0025 * area } else { decoding.max(multiplying) };
        let depth = (self.steps.div_ceil(tiling.cluster) * self.chunks) as f64 / 4.0;
        let epilogue = area * if tiling.cluster > 1 { 0.016 } else { 0.0055 };
        rounds * (depth * step + epilogue)
    }

    /// Unless K is split, the grid is persistent.
    pub(in crate::ops::linear::gpu) fn wgmma_blocks(&self, tiling: WgmmaTiling) -> usize {
        let work_tiles = self.work_tiles(tiling.tokens, tiling.tiles());
        if tiling.cluster == 1 { work_tiles.min(self.sms) } else { work_tiles * tiling.cluster }
    }

    /// The blocks of a cluster that get their tokens from one TMA multicast, which relieves the L2 cache.
    pub(in crate::ops::linear::gpu) fn token_sharers(&self, tiling: WgmmaTiling) -> usize {
        let come_in_pairs = self.sms.is_multiple_of(2) && self.row_tiles.div_ceil(tiling.tiles()).is_multiple_of(2);
        let gains = if self.operand.is_8_bit_wgmma() {
            self.m >= MIN_SHARED_TOKENS_IN_8_BITS
        } else {
            self.m >= MIN_SHARED_TOKENS && tiling.tokens == WIDEST_TOKENS && self.routing.is_none()
        };
        if gains && tiling.cluster == 1 && come_in_pairs { 2 } else { 1 }
    }

    /// Whether the output leaves by TMA, through boxes in shared memory.
    pub(in crate::ops::linear::gpu) fn stores_by_tma(&self, tiling: WgmmaTiling) -> bool {
        self.y_suits_tma && tiling.cluster == 1
    }

    /// The pipelines share all the room that there is, so that they reach about equally far along K.
    pub(in crate::ops::linear::gpu) fn wgmma_stages(&self, tiling: WgmmaTiling) -> Stages {
        let boxed_tokens = if self.stores_by_tma(tiling) { tiling.tokens.min(2 * tiling.box_tokens()) } else { 0 };
        let box_bytes = tiling.warpgroups * boxed_tokens * LINE_BYTES;
        let weight_stage = tiling.tiles() * self.tile_bytes;
        let activation_stage = tiling.tokens * LINE_BYTES;
        let lines_per_step = self.step_bytes() / LINE_BYTES;
        if self.operand.is_8_bit_wgmma() && lines_per_step == 1 {
            // A step takes one stage of each. Boxes that are not used still have their alignment.
            let room = self.arch.shared_per_block - RESERVED_BYTES_IN_8_BITS - box_bytes.max(KIB);
            let weights = room / (weight_stage + activation_stage);
            return Stages { weights, activations: (room - weights * weight_stage) / activation_stage };
        }

        let room = self.arch.shared_per_block - RESERVED_BYTES - self.codebook_bytes - box_bytes;
        let balanced = room / (weight_stage + lines_per_step * activation_stage / 2);
        let most = (room - MIN_STAGES * activation_stage) / weight_stage;
        let weights = balanced.min(most).clamp(MIN_STAGES, MAX_WEIGHT_STAGES);

        let fitting = (room.saturating_sub(weights * weight_stage) / activation_stage).min(MAX_ACTIVATION_STAGES);
        // The loop has less to count in a pipeline of whole pairs or fours.
        let multiple = match fitting {
            ..4 => 1,
            4..8 => 2,
            8.. => 4,
        };
        Stages { weights, activations: fitting - fitting % multiple.min(lines_per_step) }
    }
}

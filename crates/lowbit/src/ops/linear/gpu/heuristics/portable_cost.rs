//! What a tiling of `GemmPortable` costs, in clocks of the busiest SM.
//!
//! The GPU's rates come from its `Arch`. The constants count instructions and latencies, which differ less between GPUs;
//! they were fitted to the times of `q4_k` on Hopper.

use crate::ops::linear::gpu::Problem;
use crate::ops::linear::gpu::problem::CHUNK_COLUMNS;
use crate::ops::linear::gpu::tiling::PortableTiling;
use crate::ops::linear::operand::Operand;
use crate::weight::gpu::TILE_ROWS;

/// With waves of 32, to decode a chunk of one tile, and to scale its accumulators for one token.
const DECODE_CLOCKS: f64 = 27.0;
const SCALE_CLOCKS: f64 = 1.1;
/// The bytes of activations whose loads from shared memory add a clock. Most of their time is hidden.
const SHARED_BYTES_PER_CLOCK: f64 = 512.0;
/// The L2 cache is about three times as fast as device memory, up to what an SM can take from it.
const L2_FACTOR: u32 = 3;
const MAX_L2_BYTES_PER_CLOCK: u32 = 24;
/// From a block's start to its first product, and from its last to its end.
const BLOCK_CLOCKS: f64 = 2500.0;
/// An SM with N waves stalls for about this share over N of its time.
const STALLS: f64 = 1.0;
/// A matrix instruction takes no less time for fewer tokens.
const MIN_TOKENS: usize = 8;

impl Problem {
    /// For work tiles with so many tokens to cover: M, or with experts the mean for one.
    pub(super) fn portable_clocks(&self, tiling: PortableTiling, tokens: usize) -> f64 {
        let weights = self.routing.map_or(1, |routing| routing.experts.min(self.m));
        let block_tiles = tiling.tiles * tiling.row_waves;
        let blocks =
            (weights * tokens.div_ceil(tiling.tokens) * self.row_tiles.div_ceil(block_tiles)).div_ceil(self.sms);
        let resident = self.resident_blocks(tiling).min(blocks).max(1);

        let wave_chunks = self.steps.div_ceil(tiling.k_split) * self.chunks * tiling.waves();
        let computing = wave_chunks as f64 * self.chunk_clocks(tiling);
        let step_bytes = tokens.min(tiling.tokens) * self.step_bytes() + block_tiles * self.tile_bytes;
        let l2_rate = (L2_FACTOR * self.arch.rates.bytes).min(MAX_L2_BYTES_PER_CLOCK);
        let loading = (self.steps * step_bytes) as f64 / f64::from(l2_rate);

        // The two overlap, but not entirely.
        let block = computing.hypot(loading) * (1.0 + STALLS / (resident * tiling.waves()) as f64);
        blocks as f64 * block + blocks.div_ceil(resident) as f64 * BLOCK_CLOCKS
    }

    /// Of one wave, for a chunk of its tiles.
    fn chunk_clocks(&self, tiling: PortableTiling) -> f64 {
        let rates = self.arch.rates;
        let (rate, scaling) = match self.operand {
            Operand::Float(_) => (rates.f16, 0.0),
            Operand::Exact(_) => (rates.f16, SCALE_CLOCKS),
            Operand::Int8 | Operand::CoarseInt8 | Operand::CoarseFp8 => (rates.int8, SCALE_CLOCKS),
            Operand::Mxfp4 | Operand::TokenFp8 | Operand::HadamardInt8 => (rates.int8, 0.0),
        };
        let tokens = tiling.tokens.max(MIN_TOKENS) as f64;
        // An SM with waves of 64 has half as many lanes for vector instructions.
        let vector = (DECODE_CLOCKS + tokens * scaling) * f64::from(self.arch.wave / 32);
        let tile = vector + tokens * (TILE_ROWS * CHUNK_COLUMNS) as f64 / f64::from(rate);
        tiling.tiles as f64 * tile + tokens * self.operand.chunk_bytes() as f64 / SHARED_BYTES_PER_CLOCK
    }
}

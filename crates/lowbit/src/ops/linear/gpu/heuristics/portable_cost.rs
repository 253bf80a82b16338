//! What a tiling of `GemmPortable` costs, in clocks of the busiest SM.
//!
//! The GPU's rates come from its `Arch`. The constants count instructions and latencies, which differ less between GPUs;
//! they were fitted to the times of seven formats on Hopper.

use crate::ops::linear::gpu::problem::CHUNK_COLUMNS;
use crate::ops::linear::gpu::tiling::PortableTiling;
use crate::ops::linear::gpu::{Problem, Tiling};
use crate::ops::linear::operand::Operand;
use crate::weight::gpu::TILE_ROWS;

/// With waves of 32, to decode a chunk of one tile, and to scale its accumulators for one token.
const DECODE_CLOCKS: f64 = 16.0;
const SCALE_CLOCKS: f64 = 0.5;
/// Where no time goes to loads from shared memory, none of the decoding hides behind them. This counts RDNA 4's.
const BARE_DECODE_CLOCKS: f64 = 19.0;
/// Scaling also waits for each token's loads and dot products, once for all of a wave's tiles.
const SCALE_WAIT_CLOCKS: f64 = 0.35;
/// The bytes of activations whose loads from shared memory add a clock. Most of their time is hidden.
const SHARED_BYTES_PER_CLOCK: f64 = 256.0;
/// The L2 cache is about three times as fast as device memory, up to what an SM can take from it.
const L2_FACTOR: u32 = 3;
const MAX_L2_BYTES_PER_CLOCK: u32 = 24;
/// From a block's start to its first product, and from its last to its end.
const BLOCK_CLOCKS: f64 = 2400.0;
/// With stream-K, the last part of a work tile writes its accumulators, counts itself and reads them all: three trips to
/// the L2 cache, and then their bytes.
const JOIN_CLOCKS: f64 = 3500.0;
/// An SM with N waves stalls for about this share over N of its time.
const STALLS: f64 = 1.2;
/// A block that has an SM to itself also idles it at its barriers, for about this share.
const LONE_STALLS: f64 = 0.125;
/// A matrix instruction takes no less time for fewer tokens.
pub(super) const MIN_TOKENS: usize = 8;

impl Problem {
    /// For work tiles with so many tokens to cover: M, or with experts the mean for one.
    pub(super) fn portable_clocks(&self, tiling: PortableTiling, tokens: usize) -> f64 {
        let weights = self.routing.map_or(1, |routing| routing.experts.min(self.m));
        let block_tiles = tiling.tiles * tiling.row_waves;
        let work_tiles = weights * tokens.div_ceil(tiling.tokens) * self.row_tiles.div_ceil(block_tiles);
        let stream_k = self.stream_k(Tiling::GemmPortable(tiling));
        let blocks = stream_k.map_or(work_tiles, |dealt| dealt.whole_tiles).div_ceil(self.sms);
        let resident = self.resident_blocks(tiling).min(blocks + tiling.streams).max(1);

        let computing = (self.chunks * tiling.waves()) as f64 * self.chunk_clocks(tiling);
        let step_bytes = tokens.min(tiling.tokens) * self.step_bytes() + block_tiles * self.tile_bytes;
        let l2_rate = f64::from((L2_FACTOR * self.arch.rates.bytes).min(MAX_L2_BYTES_PER_CLOCK));
        let loading = (tiling.k_split * step_bytes) as f64 / l2_rate;

        let stalls = STALLS / (resident * tiling.waves()) as f64 + if resident == 1 { LONE_STALLS } else { 0.0 };
        // The two overlap, but not entirely.
        let round = computing.hypot(loading) * (1.0 + stalls);
        let rounds = self.steps.div_ceil(tiling.k_split);
        let whole = (blocks * rounds) as f64 * round + blocks.div_ceil(resident) as f64 * BLOCK_CLOCKS;
        let Some(dealt) = stream_k else { return whole };
        let sharing = (dealt.sharing_blocks.div_ceil(self.sms) * dealt.share) as f64 * round + BLOCK_CLOCKS;
        let parts_bytes = rounds.div_ceil(dealt.share) * tiling.tokens * block_tiles * TILE_ROWS * size_of::<f32>();
        whole + sharing + JOIN_CLOCKS + parts_bytes as f64 / l2_rate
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
        let (decoding, loading) = if self.arch.hides_shared_loads {
            (BARE_DECODE_CLOCKS, 0.0)
        } else {
            (DECODE_CLOCKS, self.operand.chunk_bytes() as f64 / SHARED_BYTES_PER_CLOCK)
        };
        // An SM with waves of 64 has half as many lanes for vector instructions.
        let vector = (decoding + tokens * scaling) * f64::from(self.arch.wave / 32);
        let tile = vector + tokens * (TILE_ROWS * CHUNK_COLUMNS) as f64 / f64::from(rate);
        let waiting = if scaling > 0.0 { SCALE_WAIT_CLOCKS } else { 0.0 };
        tiling.tiles as f64 * tile + tokens * (waiting + loading)
    }
}

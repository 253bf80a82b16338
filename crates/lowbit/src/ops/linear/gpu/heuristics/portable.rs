//! Tilings for `GemmPortable`: those that a GPU's registers and shared memory allow, and the one of them to take.

use super::KIB;
use super::portable_cost::MIN_TOKENS;
use crate::DType;
use crate::ops::linear::gpu::tiling::{PortableFeed, PortableTiling};
use crate::ops::linear::gpu::{Problem, Tiling};
use crate::ops::linear::operand::Operand;
use crate::ops::quantize::grid::Grid;
use crate::weight::gpu::TILE_ROWS;

/// So many leave a lane all the registers that it can name.
const MAX_BLOCK_WAVES: usize = 8;
const TILINGS: [PortableTiling; 14] = [
    PortableTiling::new(1, [1, 1, 8]),
    PortableTiling::new(1, [1, 4, 2]),
    PortableTiling::new(8, [1, 1, 8]),
    PortableTiling::new(8, [1, 2, 4]),
    PortableTiling::new(8, [1, 4, 2]),
    PortableTiling::new(16, [1, 2, 4]),
    PortableTiling::new(16, [1, 4, 2]),
    PortableTiling::new(32, [1, 4, 2]),
    PortableTiling::new(32, [2, 4, 2]),
    PortableTiling::new(64, [2, 4, 1]),
    PortableTiling::new(64, [2, 4, 2]),
    PortableTiling::new(64, [2, 8, 1]),
    PortableTiling::new(128, [2, 4, 2]),
    PortableTiling::new(128, [2, 8, 1]),
];

/// For the logits of a batch, and the fewest tiles of rows that give each SM its fill of such blocks.
const OUTPUT_LAYER: PortableTiling = PortableTiling::new(64, [1, 4, 1]);
const OUTPUT_LAYER_TILES_PER_SM: usize = 12;

/// Two tiles by so many tokens are a wide pair.
const WIDE_TOKENS: usize = 128;
/// On NVIDIA that takes half of a lane's registers. The rest hold tiles of so many bytes, as those of q6_k.
const MAX_WIDE_PAIR_TILE_BYTES: usize = 3360;
/// The same with offsets or by int8, as those of q5_k.
const MAX_CROWDED_PAIR_TILE_BYTES: usize = 2816;
/// Below this rate of multiply-adds, 64 tokens already make the decoding a small part of the time.
const MIN_WIDE_PAIR_RATE: u32 = 1024;

const MAX_LANE_REGISTERS: usize = 256;
/// More waves than this on an SM hide no more latency.
const MAX_RESIDENT_WAVES: usize = 16;
/// A lane's registers besides its accumulators and its weights, and those that scaling the accumulators takes
/// where they are those of several matrix instructions.
const OTHER_REGISTERS: usize = 56;
const SCALING_REGISTERS: usize = 48;
/// As in gemm_portable.cu: without matrix cores, a round of more chunks, over all tokens, has one buffer of weights.
const MAX_SHORT_ROUND_CHUNKS: usize = 16;

const MAX_STREAMS: usize = 2;
const MAX_STAGES: usize = 3;
/// A slice has up to so many chunks over all of a work tile's tokens, between two barriers, unless they share padding.
const SLICE_CHUNKS: usize = 128;
/// Without asynchronous copies, a thread holds its share of a stage in registers.
const MAX_HELD_BYTES: usize = 64;
/// For blocks that share an SM. A larger pipeline is no faster.
const MAX_SHARING_BYTES: usize = 48 * KIB;
/// Without asynchronous copies, only other blocks hide a block's loads. RDNA has the registers for four such.
const MAX_SYNCHRONOUS_SHARING_BYTES: usize = 31 * KIB;
/// What a driver may keep of each block's shared memory.
const RESERVED_BYTES: usize = KIB;
/// `LINE` in portable_feed.cuh has up to so many bytes after a token's slice, and more where a codebook's runs are read.
const LINE_PADDING: usize = 16;
const RUN_PADDING: usize = 64;
/// From so many tokens of int8 on, a slice has only eight such lines.
const MIN_SHARED_PADDING_TOKENS: usize = 64;

/// The largest M for which the loop rounds activations to MXFP4 itself.
const MAX_ENCODING_TOKENS: usize = 32;
/// The blocks of MXFP4 that an SM encodes in the time of a launch, by a count of instructions. PDL hides most of that time.
const ENCODED_BLOCKS_PER_LAUNCH: usize = 512;
const ENCODED_BLOCKS_PER_PDL_LAUNCH: usize = 128;

impl Problem {
    /// For work tiles with so many tokens to cover: M, or with experts the mean for one.
    pub(super) fn choose_portable(&self, tokens: usize) -> PortableTiling {
        if self.is_large_output_layer(tokens) {
            return OUTPUT_LAYER;
        }
        let timed = self
            .portable_tilings(tokens)
            .flat_map(|tiling| self.with_streams(tiling))
            .map(|tiling| (self.portable_clocks(tiling, tokens), tiling));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(PortableTiling::SLICE, |(_, tiling)| tiling)
    }

    /// Those that fit the GPU, and that so many tokens more than half fill.
    pub(super) fn portable_tilings(&self, tokens: usize) -> impl Iterator<Item = PortableTiling> {
        let is_one_token = self.m == 1 && self.routing.is_none();
        let widths = if is_one_token { 1..=1 } else { 8..=(2 * tokens.max(8) - 1).min(self.max_portable_tokens()) };
        let tilings = TILINGS.into_iter().filter(move |tiling| widths.contains(&tiling.tokens));
        tilings
            .map(|tiling| if self.can_pair(tiling) { tiling } else { PortableTiling { tiles: 1, ..tiling } })
            .filter(|&tiling| self.portable_bytes(tiling, self.least_feed()) <= self.arch.shared_per_block)
    }

    /// The tiling itself, and with stream-K for each number of blocks that an SM holds.
    pub(super) fn with_streams(&self, tiling: PortableTiling) -> impl Iterator<Item = PortableTiling> {
        // Stream-K takes a few registers, which a wide pair lacks if it also copies its activations through them.
        let is_full = tiling.tiles > 1 && tiling.tokens >= WIDE_TOKENS && !self.arch.async_copies;
        let can_stream = self.routing.is_none() && !self.is_joined && !is_full;
        let most = if can_stream { self.resident_blocks(tiling).min(MAX_STREAMS) } else { 0 };
        let all = (0..=most).map(move |streams| PortableTiling { streams, ..tiling });
        all.filter(|&tiling| tiling.streams == 0 || self.stream_k(Tiling::GemmPortable(tiling)).is_some())
    }

    pub(in crate::ops::linear::gpu) fn portable_blocks(&self, tiling: PortableTiling) -> usize {
        self.work_tiles(tiling.tokens, tiling.tiles * tiling.row_waves)
    }

    /// The longest slices, and then the most stages, that cost an SM none of the blocks that its registers hold.
    pub(in crate::ops::linear::gpu) fn portable_feed(&self, tiling: PortableTiling) -> PortableFeed {
        // Of int8, only a whole step is whole cache lines, and shorter slices take up to a tenth longer.
        let (most_chunks, sharing) = match self.arch.async_copies {
            _ if self.shares_padding(tiling) => (self.chunks, usize::MAX),
            true => (SLICE_CHUNKS / tiling.tokens, MAX_SHARING_BYTES),
            false => (SLICE_CHUNKS / tiling.tokens, MAX_SYNCHRONOUS_SHARING_BYTES),
        };
        let room = match self.blocks_by_registers(tiling) {
            1 => self.arch.shared_per_block,
            blocks => (self.arch.shared_per_sm / blocks - RESERVED_BYTES).min(sharing),
        };
        let threads = tiling.waves() * self.arch.wave as usize;
        let fits = |&feed: &PortableFeed| {
            let held_bytes = tiling.k_split * tiling.tokens * feed.chunks * self.operand.chunk_bytes() / threads;
            let can_be_copied = self.arch.async_copies || feed.stages == 2 && held_bytes <= MAX_HELD_BYTES;
            can_be_copied && self.portable_bytes(tiling, feed) <= room
        };
        let slices = [4, 2, 1].into_iter().filter(|&chunks| chunks <= self.chunks.min(most_chunks));
        let mut feeds =
            slices.flat_map(|chunks| (2..=MAX_STAGES).rev().map(move |stages| PortableFeed { chunks, stages }));
        feeds.find(fits).unwrap_or(self.least_feed())
    }

    /// `SHARES_PADDING` in gemm_portable.cu.
    fn shares_padding(&self, tiling: PortableTiling) -> bool {
        self.operand == Operand::Int8 && self.arch.async_copies && tiling.tokens >= MIN_SHARED_PADDING_TOKENS
    }

    fn least_feed(&self) -> PortableFeed {
        PortableFeed { chunks: 1, stages: if self.arch.async_copies { 2 } else { 1 } }
    }

    /// The loop encodes the activations again for each tile of rows, which pays only while it takes less than a launch.
    pub(super) fn portable_encodes_in_loop(&self) -> bool {
        let instruction_tokens = if self.operand == Operand::Mxfp4 { 16 } else { 8 };
        let blocks = self.row_tiles * self.m.div_ceil(instruction_tokens) * (self.padded_k() / Grid::MXFP4_BLOCK);
        let per_sm = if self.arch.pdl { ENCODED_BLOCKS_PER_PDL_LAUNCH } else { ENCODED_BLOCKS_PER_LAUNCH };
        // A lane encodes whole blocks for the scaled instruction, and only a wave of 64 holds them so.
        let has_blocks = self.operand != Operand::Mxfp4 || self.arch.wave == 64;
        self.arch.matrix_cores && has_blocks && self.m <= MAX_ENCODING_TOKENS && blocks <= self.sms * per_sm
    }

    /// Exact weights, with enough rows and tokens that splitting K would only add work. This has been timed only where
    /// there is wgmma, which cannot multiply them.
    fn is_large_output_layer(&self, tokens: usize) -> bool {
        let is_exact = matches!(self.operand, Operand::Exact(_)) && self.routing.is_none();
        let has_rows = self.row_tiles >= OUTPUT_LAYER_TILES_PER_SM * self.sms;
        self.arch.wgmma && is_exact && has_rows && 2 * tokens > OUTPUT_LAYER.tokens
    }

    fn max_portable_tokens(&self) -> usize {
        match self.operand {
            // Without matrix instructions, a wider tile would unroll past the instruction cache.
            Operand::Float(DType::F32) => 16,
            _ if !self.arch.matrix_cores => 16,
            Operand::Float(_) | Operand::Int8 if self.routing.is_none() && self.arch.wave == 32 => 128,
            Operand::Float(_) if self.routing.is_none() => 128,
            Operand::Float(_) | Operand::Int8 | Operand::Mxfp4 => 64,
            // Scaling the accumulators leaves no registers for more.
            _ => 32,
        }
    }

    /// Whether a wave has the registers for two tiles by the tiling's tokens.
    fn can_pair(&self, tiling: PortableTiling) -> bool {
        let suits_arithmetic = match self.operand {
            Operand::Int8 => self.can_pair_by_int8(tiling),
            _ if self.rounds_weights() || self.operand == Operand::Mxfp4 => self.can_pair_unscaled(tiling.tokens),
            _ => false,
        };
        suits_arithmetic && self.tile_bytes <= self.arch.paired_tile_bytes
    }

    /// Scaling int8 takes the rest of a lane's registers, so none are left to copy the activations through.
    fn can_pair_by_int8(&self, PortableTiling { tokens, k_split, .. }: PortableTiling) -> bool {
        let is_plain = self.has_plain_scales && self.tile_bytes <= MAX_CROWDED_PAIR_TILE_BYTES;
        // With two sets of waves there is room for only half a step of 128 tokens, and its sums would wait in registers.
        let widest = if is_plain && !self.is_joined && k_split == 1 { WIDE_TOKENS } else { WIDE_TOKENS / 2 };
        self.arch.async_copies && (WIDE_TOKENS / 2..=widest).contains(&tokens)
    }

    /// Accumulators that are not scaled may take a quarter of a lane's registers, or in a wide pair half of them.
    fn can_pair_unscaled(&self, tokens: usize) -> bool {
        let wave = self.arch.wave as usize;
        let lane_registers = (self.arch.registers_per_sm / (MAX_BLOCK_WAVES * wave)).min(MAX_LANE_REGISTERS);
        let has_room = 2 * TILE_ROWS * tokens / wave <= lane_registers / 4;
        let most_bytes = if self.has_offsets { MAX_CROWDED_PAIR_TILE_BYTES } else { MAX_WIDE_PAIR_TILE_BYTES };
        let is_light = self.tile_bytes <= most_bytes && !self.has_codebook() && !self.times_gate;
        let suits_wide_pair = is_light && self.arch.async_copies && self.arch.rates.f16 >= MIN_WIDE_PAIR_RATE;
        // A wave of 64 has the room for a wide pair's accumulators, but copies its activations through registers.
        suits_wide_pair || has_room && (tokens < WIDE_TOKENS || is_light && self.has_plain_scales)
    }

    /// A block's shared memory. The partial sums of its sets of waves take the pipeline's place.
    fn portable_bytes(&self, tiling: PortableTiling, feed: PortableFeed) -> usize {
        let padding = if self.has_codebook() && tiling.tokens <= 32 { RUN_PADDING } else { LINE_PADDING };
        let lines = if self.shares_padding(tiling) { 8 } else { tiling.tokens };
        let slices = tiling.tokens * feed.chunks * self.operand.chunk_bytes() + lines * padding;
        let pipeline = feed.stages * tiling.k_split * slices;
        let partials =
            if tiling.k_split == 1 { 0 } else { tiling.waves() * TILE_ROWS * tiling.tokens * size_of::<f32>() };
        pipeline.max(partials) + self.codebook_bytes.max(LINE_PADDING)
    }

    /// How many blocks an SM holds at once, by estimate.
    pub(super) fn resident_blocks(&self, tiling: PortableTiling) -> usize {
        let bytes = self.portable_bytes(tiling, self.portable_feed(tiling)) + RESERVED_BYTES;
        self.blocks_by_registers(tiling).min(self.arch.shared_per_sm / bytes).max(1)
    }

    fn blocks_by_registers(&self, tiling: PortableTiling) -> usize {
        let PortableTiling { tokens, tiles, .. } = tiling;
        // `BUFFERS` in gemm_portable.cu.
        let is_short = self.arch.matrix_cores || tokens * self.chunks <= MAX_SHORT_ROUND_CHUNKS;
        let buffers = if tokens * tiles <= 32 && is_short { 2 } else { 1 };
        let tile_registers = TILE_ROWS * tokens + buffers * self.tile_bytes / size_of::<u32>();
        let others =
            OTHER_REGISTERS + if self.rounds_weights() || tokens <= MIN_TOKENS { 0 } else { SCALING_REGISTERS };
        let wave_registers = tiles * tile_registers + others * self.arch.wave as usize;
        let waves = (self.arch.registers_per_sm / wave_registers).min(MAX_RESIDENT_WAVES);
        (waves / tiling.waves()).max(1)
    }
}

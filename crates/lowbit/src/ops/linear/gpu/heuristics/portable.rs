//! Tilings for `GemmPortable`.

use super::KIB;
use crate::DType;
use crate::ops::linear::gpu::Problem;
use crate::ops::linear::gpu::tiling::PortableTiling;
use crate::ops::linear::operand::Operand;
use crate::ops::quantize::grid::Grid;
use crate::weight::gpu::TILE_ROWS;

/// From the fewest outputs a wave to the most. The last two do the same work a wave, and the one with more waves is for
/// an SM whose shared memory holds only one block.
pub(crate) const PORTABLE_DEFAULTS: [PortableTiling; 6] = [
    PortableTiling::new(8, [1, 1, 8]),
    PortableTiling::new(16, [1, 2, 4]),
    PortableTiling::new(32, [1, 2, 4]),
    PortableTiling::new(32, [1, 4, 2]),
    PortableTiling::new(64, [2, 8, 1]),
    PortableTiling::new(64, [2, 4, 1]),
];

/// For the logits of a batch, and the fewest tiles of rows that give each SM its fill of such blocks.
const OUTPUT_LAYER: PortableTiling = PortableTiling::new(64, [1, 4, 1]);
const OUTPUT_LAYER_TILES_PER_SM: usize = 12;

/// The waves that an SM needs to run one while others wait for memory.
const MIN_RESIDENT_WAVES: usize = 8;
/// A lane's registers besides its accumulators and its weights, by estimate.
const OTHER_REGISTERS: usize = 64;
/// One of the kernel's two buffers of activations. gemm_portable.cu has the same number.
const MAX_BUFFER_BYTES: usize = 18 * KIB;

/// The largest M for which the loop rounds activations to MXFP4 itself.
const MAX_ENCODING_TOKENS: usize = 32;
/// The blocks of MXFP4 that an SM encodes in the time of a launch, by a count of instructions. PDL hides most of that time.
const ENCODED_BLOCKS_PER_LAUNCH: usize = 512;
const ENCODED_BLOCKS_PER_PDL_LAUNCH: usize = 128;

impl Problem {
    /// The largest default that so many tokens more than half fill, and that keeps the GPU busy.
    pub(super) fn choose_portable(&self, tokens: usize) -> PortableTiling {
        if self.is_large_output_layer(tokens) {
            return OUTPUT_LAYER;
        }
        let mut defaults = PORTABLE_DEFAULTS;
        if self.tile_bytes > self.arch.paired_tile_bytes {
            // A wave lacks the registers for two tiles.
            defaults = defaults.map(|tiling| PortableTiling { tiles: 1, ..tiling });
        }
        let is_filled =
            |tiling: &PortableTiling| tiling.tokens <= self.max_portable_tokens() && tiling.tokens < 2 * tokens;
        defaults.into_iter().filter(is_filled).rfind(|&tiling| self.keeps_busy(tiling)).unwrap_or(PORTABLE_DEFAULTS[0])
    }

    pub(in crate::ops::linear::gpu) fn portable_blocks(&self, tiling: PortableTiling) -> usize {
        self.work_tiles(tiling.tokens, tiling.tiles * tiling.row_waves)
    }

    /// The loop encodes the activations again for each tile of rows, which pays only while it takes less than a launch.
    pub(super) fn portable_encodes_in_loop(&self) -> bool {
        let instruction_tokens = if self.operand == Operand::Mxfp4 { 16 } else { 8 };
        let blocks = self.row_tiles * self.m.div_ceil(instruction_tokens) * (self.padded_k() / Grid::MXFP4_BLOCK);
        let per_sm = if self.arch.pdl { ENCODED_BLOCKS_PER_PDL_LAUNCH } else { ENCODED_BLOCKS_PER_LAUNCH };
        self.arch.matrix_cores && self.m <= MAX_ENCODING_TOKENS && blocks <= self.sms * per_sm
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
            Operand::Float(_) | Operand::Mxfp4 => 64,
            // Scaling the accumulators leaves no registers for more.
            _ => 32,
        }
    }

    /// Whether seven SMs in eight get a block, and each has enough waves to run.
    fn keeps_busy(&self, tiling: PortableTiling) -> bool {
        8 * self.portable_blocks(tiling) >= 7 * self.sms && self.resident_waves(tiling) >= MIN_RESIDENT_WAVES
    }

    /// How many waves an SM's registers and shared memory hold at once, by estimate.
    fn resident_waves(&self, PortableTiling { tokens, tiles, row_waves, k_split }: PortableTiling) -> usize {
        let accumulators = tiles * TILE_ROWS * tokens;
        // The tiles that are being multiplied, and the next.
        let weight_words = 2 * tiles * self.tile_bytes / size_of::<u32>();
        let wave_registers = accumulators + weight_words + OTHER_REGISTERS * self.arch.wave as usize;
        let buffer_bytes = (self.step_bytes() * k_split * tokens).min(MAX_BUFFER_BYTES);
        let shared_bytes = 2 * buffer_bytes + self.codebook_bytes;

        let waves = row_waves * k_split;
        let blocks =
            (self.arch.registers_per_sm / (waves * wave_registers)).min(self.arch.shared_per_sm / shared_bytes);
        waves * blocks
    }
}

//! The shape of a matmul, as the heuristics see it.

use lowbit_gpu::{Arch, Gpu};

use crate::ops::linear::operand::Operand;
use crate::weight::gpu::{Packed, TILE_ROWS, TileLayout};

/// The columns of a chunk, in which the main loops go through a tile.
pub(super) const CHUNK_COLUMNS: usize = 64;
/// The columns of a tile in requantized.cuh.
const REQUANTIZED_DEPTH: usize = 128;
/// Those of a tile whose offsets int8.cuh leaves to the end of a step.
const DEFERRED_OFFSETS_DEPTH: usize = 256;

/// All that the plan of one matmul depends on. It holds no device and no memory.
#[derive(Clone, Copy)]
pub(crate) struct Problem {
    /// The tokens, or with experts the routes.
    pub m: usize,
    pub routing: Option<Routing>,
    /// Whether the outputs are multiplied by the SiLU of what they replace.
    pub times_gate: bool,
    /// Whether it stands for all the matmuls of one launch.
    pub is_joined: bool,
    /// Whether TMA can store the output: it is aligned and of 16 bits, and holds no gates.
    pub y_suits_tma: bool,
    /// The weight's tiles along N; with experts, those of one.
    pub row_tiles: usize,
    /// Its tiles along K. A main loop takes one in each step.
    pub steps: usize,
    pub operand: Operand,
    pub tile_bytes: usize,
    /// Zero unless the format's codes index a table.
    pub codebook_bytes: usize,
    /// Whether its values have one factor for each 32 and no offset that int8 applies with it, so that their scales take
    /// the fewest registers.
    pub has_plain_scales: bool,
    /// Whether its values have an offset besides their factor.
    pub has_offsets: bool,
    /// The chunks in a tile.
    pub chunks: usize,
    /// The GPU's SMs, or on AMD its CUs.
    pub sms: usize,
    pub arch: &'static Arch,
}

/// Each token goes to `top` of the experts.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    pub experts: usize,
    pub top: usize,
}

impl Problem {
    pub fn new(gpu: &Gpu, weight: &Packed, m: usize, operand: Operand) -> Self {
        Self::of_shape(gpu.arch(), gpu.sm_count() as usize, weight.layout, [m, weight.rows, weight.columns], operand)
    }

    pub fn of_shape(
        arch: &'static Arch,
        sms: usize,
        layout: &TileLayout,
        [m, n, k]: [usize; 3],
        operand: Operand,
    ) -> Self {
        let (depth, tile_bytes, codebook_bytes) = match operand {
            Operand::HadamardInt8 => (REQUANTIZED_DEPTH, TILE_ROWS * REQUANTIZED_DEPTH, 0),
            _ => (layout.depth, layout.bytes(), layout.codebook.len()),
        };
        Self {
            m,
            routing: None,
            times_gate: false,
            is_joined: false,
            y_suits_tma: false,
            row_tiles: n.div_ceil(TILE_ROWS),
            steps: k.div_ceil(depth),
            operand,
            tile_bytes,
            codebook_bytes,
            has_plain_scales: layout.format.group_len() == 32
                && (!layout.format.has_offset() || depth == DEFERRED_OFFSETS_DEPTH),
            has_offsets: layout.format.has_offset(),
            chunks: depth / CHUNK_COLUMNS,
            sms,
            arch,
        }
    }

    /// A problem whose tilings suit all the parts of one launch: it has all their outputs, and the largest of their tiles.
    pub(super) fn joined(parts: &[Problem]) -> Self {
        let mut whole = Self { is_joined: true, ..parts[0] };
        for part in &parts[1..] {
            // An up projection has the same outputs as its gate.
            if !part.times_gate {
                whole.row_tiles += part.row_tiles;
            }
            whole.times_gate = part.times_gate;
            whole.steps = whole.steps.min(part.steps);
            whole.tile_bytes = whole.tile_bytes.max(part.tile_bytes);
            whole.codebook_bytes = whole.codebook_bytes.max(part.codebook_bytes);
            whole.has_plain_scales &= part.has_plain_scales;
            whole.chunks = whole.chunks.max(part.chunks);
        }
        whole
    }

    /// K, rounded up to whole tiles.
    pub(super) fn padded_k(&self) -> usize {
        self.steps * self.chunks * CHUNK_COLUMNS
    }

    /// The bytes of one token's activations under a tile.
    pub(super) fn step_bytes(&self) -> usize {
        self.chunks * self.operand.chunk_bytes()
    }

    pub(super) fn has_codebook(&self) -> bool {
        self.codebook_bytes > 0
    }

    /// The most runs of up to `tokens` that M can fall into. Each expert may end with a short one.
    pub fn segments(&self, tokens: usize) -> usize {
        match self.routing {
            None => self.m.div_ceil(tokens),
            Some(Routing { experts, .. }) => (self.m / tokens + experts).min(self.m),
        }
    }

    /// How many work tiles, of so many tokens by so many of the weight's tiles, cover the output.
    pub(super) fn work_tiles(&self, tokens: usize, tiles: usize) -> usize {
        self.segments(tokens) * self.row_tiles.div_ceil(tiles)
    }
}

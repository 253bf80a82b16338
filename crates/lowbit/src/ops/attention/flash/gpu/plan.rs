//! Which kernel a call of attention takes, and how far it splits the keys: a pure function of its shape and the
//! architecture.

use lowbit_gpu::Arch;

use crate::DType;
use crate::kernel::strided::CHUNK;

/// The rows of one matrix instruction.
const WAVE_ROWS: usize = 16;
/// The rows of a block of `FlashWgmma`, and the keys of its tiles.
pub(super) const WGMMA_ROWS: usize = 128;
/// The rows of a block of the scalar kernel, times their slices.
const SCALAR_SLICES: usize = 4;
/// The most channels of a row that one wave accumulates, as in work.cuh.
pub(super) const SLICE: usize = 256;
/// The kernels' tiles are whole panels of this many channels.
const MIN_HEAD_SIZE: usize = 64;
/// For `FlashWgmma`, whose tiles fill the shared memory at this size, and for the large blocks of decoding.
const MAX_LARGE_BLOCK_HEAD_SIZE: usize = 128;
const LARGE_BLOCK_TEAMS: usize = 8;
/// The tiles of the usual blocks stay within the shared memory that most GPUs have, for each slice of a head.
const MAX_TILES_BYTES: usize = 64 << 10;
/// What a tile's line has beyond its channels, to spread neighbouring lines over the banks.
const LINE_PADDING_BYTES: usize = 16;
/// The usual blocks that run on an SM at once.
const BLOCKS_PER_SM: usize = 3;
/// With fewer keys than this, a split costs more to merge than it saves.
const MIN_SPLIT_KEYS: usize = 128;
/// The size of `Partial` in work.cuh.
const PARTIAL_BYTES: usize = 48;

/// All that a plan depends on. The valid length of the keys is no part of it, so a length on the host and one on the
/// device give the same bits.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The KV heads of all the sequences.
    pub kv_heads: usize,
    /// The rows of each of those: its queries, times the query heads that share it under GQA.
    pub rows: usize,
    pub head_size: usize,
    /// The most keys that the rows of a head can see.
    pub keys: usize,
    /// The 16-bit type in which matrix instructions could take the keys and values, if there is one.
    pub operand: Option<DType>,
    /// Whether the queries, keys and values are all aligned and of one type.
    pub is_uniform: bool,
    /// Whether there is a mask or a soft cap.
    pub is_adjusted: bool,
    /// Whether the sequences have lengths of their own, on the device.
    pub is_ragged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kernel {
    /// f32 arithmetic, on any types and strides.
    Scalar {
        rows: usize,
        slices: usize,
    },
    /// Matrix instructions. A team has a wave for each slice of the head. With `few_rows`, as in decoding, a block's
    /// teams share their rows and split the keys.
    Flash {
        operand: DType,
        head_size: usize,
        teams: usize,
        few_rows: bool,
    },
    FlashWgmma {
        operand: DType,
        head_size: usize,
    },
}

#[derive(Debug)]
pub(super) struct Plan {
    pub kernel: Kernel,
    /// The parts that the keys are split into. With more than one, a second launch merges their results.
    pub splits: usize,
    /// A work tile is a block's rows by one split of their keys.
    pub work_tiles: usize,
    pub blocks: usize,
    /// The scratch memory for the splits' results.
    pub partial_bytes: usize,
}

impl Plan {
    pub fn new(arch: &Arch, sms: usize, shape: Shape) -> Self {
        let kernel = Kernel::choose(arch, sms, shape);
        let unsplit = shape.kv_heads * shape.rows.div_ceil(kernel.rows());
        let splits = (kernel.blocks_per_sm() * sms / unsplit).min(shape.keys / MIN_SPLIT_KEYS).max(1);
        let work_tiles = unsplit * splits;
        // Only the GPU's own scheduler can balance sequences whose lengths the host does not know.
        let is_persistent = matches!(kernel, Kernel::FlashWgmma { .. }) && !shape.is_ragged;
        let blocks = if is_persistent { work_tiles.min(sms) } else { work_tiles };
        let partials = if splits > 1 { shape.kv_heads * shape.rows * splits * (shape.head_size / CHUNK) } else { 0 };
        Self { kernel, splits, work_tiles, blocks, partial_bytes: partials * PARTIAL_BYTES }
    }
}

impl Kernel {
    fn choose(arch: &Arch, sms: usize, shape: Shape) -> Self {
        // Made of dot products, the tiles would not fit in registers.
        let Some(operand) = shape.operand.filter(|_| arch.matrix_cores) else {
            let slices = shape.head_size.div_ceil(SLICE);
            return Self::Scalar { rows: SCALAR_SLICES / slices, slices };
        };
        let head_size = shape.head_size.next_power_of_two().max(MIN_HEAD_SIZE);
        let suits_large_blocks = head_size <= MAX_LARGE_BLOCK_HEAD_SIZE;
        let is_plain = shape.is_uniform && !shape.is_adjusted;
        if arch.wgmma && suits_large_blocks && is_plain && shape.rows > WGMMA_ROWS / 2 {
            return Self::FlashWgmma { operand, head_size };
        }

        let few_rows = shape.rows <= WAVE_ROWS;
        // A few long caches go fastest in one large block for each SM, which spreads evenly and leaves half as much to
        // merge. That has been measured only on the architecture that has wgmma.
        if arch.wgmma && suits_large_blocks && few_rows && shape.kv_heads <= sms {
            return Self::Flash { operand, head_size, teams: LARGE_BLOCK_TEAMS, few_rows };
        }
        // Each team adds its lines to three tiles: of queries, of keys and of values.
        let team_bytes = 3 * WAVE_ROWS * (head_size * operand.size() + LINE_PADDING_BYTES);
        let room = arch.shared_per_block.min(MAX_TILES_BYTES * head_size.div_ceil(SLICE));
        let teams = [4, 2].into_iter().find(|teams| teams * team_bytes < room).unwrap_or(1);
        Self::Flash { operand, head_size, teams, few_rows }
    }

    /// Those of a block.
    fn rows(self) -> usize {
        match self {
            Self::Scalar { rows, .. } => rows,
            Self::Flash { few_rows: true, .. } => WAVE_ROWS,
            Self::Flash { teams, .. } => teams * WAVE_ROWS,
            Self::FlashWgmma { .. } => WGMMA_ROWS,
        }
    }

    fn blocks_per_sm(self) -> usize {
        match self {
            Self::Flash { teams: LARGE_BLOCK_TEAMS, .. } | Self::FlashWgmma { .. } => 1,
            Self::Flash { head_size, .. } if head_size > SLICE => 2,
            Self::Flash { .. } | Self::Scalar { .. } => BLOCKS_PER_SM,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One sequence of Llama-3-8B.
    fn llama(queries: usize, keys: usize) -> Shape {
        let operand = Some(DType::Bf16);
        Shape {
            kv_heads: 8,
            rows: 4 * queries,
            head_size: 128,
            keys,
            operand,
            is_uniform: true,
            is_adjusted: false,
            is_ragged: false,
        }
    }

    fn on_h100(shape: Shape) -> Plan {
        Plan::new(Arch::named("sm_90a").unwrap(), 132, shape)
    }

    #[test]
    fn decoding_splits_a_long_cache_until_the_gpu_is_full() {
        let long = on_h100(llama(1, 32768));
        assert!(matches!(long.kernel, Kernel::Flash { teams: 8, few_rows: true, .. }), "{long:?}");
        assert_eq!((long.splits, long.blocks), (16, 128));
        let short = on_h100(llama(1, 200));
        assert_eq!((short.splits, short.partial_bytes), (1, 0));
    }

    #[test]
    fn prefill_is_persistent_unless_it_is_ragged() {
        let even = on_h100(llama(2048, 2048));
        assert!(matches!(even.kernel, Kernel::FlashWgmma { .. }), "{even:?}");
        assert_eq!((even.work_tiles, even.blocks), (512, 132));
        assert_eq!(on_h100(Shape { is_ragged: true, ..llama(2048, 2048) }).blocks, 512);
    }

    #[test]
    fn without_matrix_cores_it_is_scalar() {
        let plan = Plan::new(Arch::named("gfx1030").unwrap(), 40, llama(64, 64));
        assert!(matches!(plan.kernel, Kernel::Scalar { .. }), "{plan:?}");
    }
}

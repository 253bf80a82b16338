//! Which kernel a call of attention takes, and how far it splits the keys: a pure function of its shape and the
//! architecture.

use lowbit_gpu::Arch;

use crate::DType;
use crate::kernel::strided::CHUNK;

/// The rows of one matrix instruction, and the keys that its results span as the next one's operand.
const WAVE_ROWS: usize = 16;
/// The most channels of a row that one wave accumulates, as in work.cuh.
pub(super) const SLICE: usize = 256;
/// The rows of a block of `FlashWgmma` and of the scalar kernel, times their slices.
const WGMMA_SLICES: usize = 128;
const SCALAR_SLICES: usize = 4;
/// The most keys in a tile of `FlashWgmma`, and the most values.
const WGMMA_KEYS: usize = 128;
const WGMMA_TILE_VALUES: usize = 128 * 128;
/// The kernels' tiles are whole panels of this many channels.
const MIN_HEAD_SIZE: usize = 64;
/// The keys that staging.cuh copies from one page at a time.
pub(super) const STAGED_RUN: usize = 16;
const LARGE_BLOCK_WAVES: usize = 8;
/// The tiles of the usual blocks stay within the shared memory that most GPUs have, for each slice of a head.
const MAX_TILES_BYTES: usize = 64 << 10;
/// What a tile's line has beyond its channels, to spread neighbouring lines over the banks.
pub(super) const LINE_PADDING_BYTES: usize = 16;
/// The usual blocks that run on an SM at once.
const BLOCKS_PER_SM: usize = 3;
/// With fewer keys than this, a split costs more to merge than it saves.
const MIN_SPLIT_KEYS: usize = 128;
/// From so many rows on, an encoded cache is decoded once, if that takes no more scratch memory than this.
const MIN_COPY_ROWS: usize = 1024;
const MAX_COPY_BYTES: usize = 256 << 20;
/// The most query heads of a KV head that `FlashDecode` takes, and the keys in one of its tiles.
const DECODE_ROWS: usize = 16;
pub(super) const DECODE_KEYS: usize = 16;
/// The most blocks in one of its clusters.
const MAX_CLUSTER: usize = 16;
/// With fewer SMs, as in a small MIG instance, only clusters of half that size are sure to fit.
const MIN_SMS_FOR_MAX_CLUSTER: usize = 64;
/// It is planned for a power of two of keys, from this on, so that few kernels serve a growing cache.
const MIN_PLANNED_KEYS: usize = 1024;
/// The fewest keys that are worth a second block on an SM.
const MIN_SHARING_KEYS: usize = 256;
/// Clusters that are too few to spread evenly over the GPU take a head of at most so many values of the keys.
const MAX_LONE_CLUSTER_VALUES: usize = 8192 * 128;
/// The threads of a block of `FlashPrefill`, times the tiles of rows that a wave has.
const PREFILL_THREADS: usize = 256;
/// With fewer rows, the smaller blocks of `Flash` waste less.
const MIN_PREFILL_ROWS: usize = 65;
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
    /// The most that a sequence can have.
    pub capacity: usize,
    /// The 16-bit type in which matrix instructions could take the keys and values, if there is one.
    pub operand: Option<DType>,
    /// Whether the queries are aligned and of that type, and the keys and values share a type.
    pub is_uniform: bool,
    pub cache: Cache,
    /// Whether the keys are stored in fp8.
    pub has_fp8: bool,
    /// Whether TMA can follow the strides of both.
    pub suits_tma: bool,
    /// The keys in a page, if there is a table.
    pub page_len: Option<usize>,
    /// Whether there is a mask or a soft cap.
    pub is_adjusted: bool,
    /// Whether the sequences have lengths of their own, on the device.
    pub is_ragged: bool,
    /// Whether every sequence has exactly one query.
    pub has_one_query: bool,
}

/// How the keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cache {
    Floats,
    /// Both are encoded, in pages whose bytes can be copied as they lie.
    Packed,
    /// At least one is encoded, in any layout.
    Encoded,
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
        /// Those of a tile.
        keys: usize,
        few_rows: bool,
        /// Whether it keeps to so few registers that four blocks can run on an SM.
        is_lean: bool,
        /// Whether encoded bytes wait in shared memory to be decoded.
        is_staged: bool,
    },
    /// For one query and a cache of 16 bits. The blocks of a cluster merge their splits themselves.
    FlashDecode {
        operand: DType,
        head_size: usize,
        waves: usize,
        cluster: usize,
    },
    /// For many rows and a cache of 16 bits, on any matrix cores.
    FlashPrefill {
        operand: DType,
        head_size: usize,
        waves: usize,
        /// The tiles of 16 rows that a wave has.
        row_tiles: usize,
    },
    FlashWgmma {
        operand: DType,
        head_size: usize,
        keys: usize,
        is_staged: bool,
    },
}

/// A copy of an encoded cache in scratch memory: keys and values of `[sequences, KV heads, lines, head size]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct DecodedCopy {
    pub dtype: DType,
    pub lines: usize,
    /// Whether it holds only the keys in a window, each at its index modulo the lines.
    pub is_ring: bool,
    pub bytes: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// What the kernel reads in place of the cache, after a launch that fills it.
    pub copy: Option<DecodedCopy>,
    pub kernel: Kernel,
    /// The parts that the keys are split into.
    pub splits: usize,
    /// Whether a second launch merges their results.
    pub merges: bool,
    /// A work tile is a block's rows by one split of their keys.
    pub work_tiles: usize,
    pub blocks: usize,
    /// What the first key of a tile is a multiple of, wherever a window begins.
    pub tile_alignment: usize,
    /// The scratch memory for the splits' results.
    pub partial_bytes: usize,
}

impl Shape {
    /// A fourth block on each SM leaves fewer registers to dequantize a cache, so it pays only if it saves a round.
    fn gains_by_a_fourth_block(self, sms: usize) -> bool {
        let rounds = |blocks_per_sm| self.kv_heads.div_ceil(blocks_per_sm * sms);
        // fp8 waits in registers while it is dequantized.
        let fits = self.is_uniform && (!self.has_fp8 || self.head_size == MIN_HEAD_SIZE);
        fits && rounds(BLOCKS_PER_SM + 1) < rounds(BLOCKS_PER_SM)
    }
}

impl Plan {
    pub fn new(arch: &Arch, sms: usize, mut shape: Shape) -> Self {
        let copy = DecodedCopy::choose(arch, shape);
        if let Some(copy) = copy {
            shape = Shape { cache: Cache::Floats, page_len: copy.is_ring.then_some(copy.lines), ..shape };
        }
        let kernel = Kernel::choose(arch, sms, shape);
        let unsplit = shape.kv_heads * shape.rows.div_ceil(kernel.rows());
        let splits = (kernel.blocks_per_sm() * sms / unsplit).min(shape.keys / MIN_SPLIT_KEYS).max(1);
        let (splits, merges) = match kernel {
            Kernel::FlashDecode { cluster, .. } => (cluster, false),
            _ => (splits, splits > 1),
        };
        let work_tiles = unsplit * splits;
        // Only the GPU's own scheduler can balance sequences whose lengths the host does not know.
        let is_persistent = matches!(kernel, Kernel::FlashWgmma { .. }) && !shape.is_ragged;
        let blocks = if is_persistent { work_tiles.min(sms) } else { work_tiles };
        let partials = if merges { shape.kv_heads * shape.rows * splits * (shape.head_size / CHUNK) } else { 0 };
        let tile_alignment = kernel.tile_alignment(shape);
        Self {
            copy,
            kernel,
            splits,
            merges,
            work_tiles,
            blocks,
            tile_alignment,
            partial_bytes: partials * PARTIAL_BYTES,
        }
    }
}

impl DecodedCopy {
    fn choose(arch: &Arch, shape: Shape) -> Option<Self> {
        let dtype = shape.operand.filter(|_| arch.matrix_cores)?;
        let lines = shape.keys.next_power_of_two().min(shape.capacity);
        let bytes = (2 * lines * shape.head_size * dtype.size()).checked_mul(shape.kv_heads)?;
        let pays = shape.cache != Cache::Floats && shape.rows >= MIN_COPY_ROWS;
        (pays && (1..=MAX_COPY_BYTES).contains(&bytes)).then_some(Self {
            dtype,
            lines,
            is_ring: lines < shape.capacity,
            bytes,
        })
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
        let slices = head_size.div_ceil(SLICE);
        let is_staged = shape.cache == Cache::Packed && head_size == shape.head_size;
        let is_plain = shape.is_uniform && !shape.is_adjusted && (is_staged || shape.cache == Cache::Floats);
        if arch.wgmma && is_plain && shape.rows > WGMMA_SLICES / slices / 2 {
            return Self::FlashWgmma {
                operand,
                head_size,
                keys: WGMMA_KEYS.min(WGMMA_TILE_VALUES / head_size),
                is_staged,
            };
        }

        let is_simple = is_plain && shape.cache == Cache::Floats;
        if arch.wgmma
            && is_simple
            && slices == 1
            && let Some(kernel) = Self::for_one_query(sms, shape, operand, head_size)
        {
            return kernel;
        }
        // `FlashPrefill`'s weights may be above 1, which leaves no room to lift the small ones out of f16's subnormals.
        let keeps_weights = operand != DType::F16 || !arch.flushes_f16;
        if !arch.wgmma && is_simple && keeps_weights && head_size <= 128 && shape.rows >= MIN_PREFILL_ROWS {
            // The registers that hold two tiles of rows leave none for copies to wait in.
            let row_tiles = if arch.async_copies { 2 } else { 1 };
            let waves = PREFILL_THREADS / arch.wave as usize / row_tiles;
            return Self::FlashPrefill { operand, head_size, waves, row_tiles };
        }

        let few_rows = shape.rows <= WAVE_ROWS;
        // A few long caches go fastest in one large block for each SM, which spreads evenly and leaves half as much to
        // merge. That has been measured only on the architecture that has wgmma.
        let teams = if arch.wgmma && few_rows && shape.kv_heads <= sms {
            LARGE_BLOCK_WAVES / slices
        } else {
            // Each team adds its lines to three tiles: of queries, of keys and of values. Staging takes the place of one,
            // and in q8_0 a sixteenth more.
            let line_bytes = head_size * operand.size();
            let staging_bytes = if is_staged { line_bytes / 16 } else { 0 };
            let team_bytes = WAVE_ROWS * (3 * (line_bytes + LINE_PADDING_BYTES) + staging_bytes);
            let room = arch.shared_per_block.min(MAX_TILES_BYTES * slices);
            [4, 2].into_iter().find(|teams| teams * team_bytes < room).unwrap_or(1)
        };
        // Sixteen keys of the smallest heads are too few bytes to keep the memory busy.
        let is_doubled = few_rows && head_size == MIN_HEAD_SIZE && teams < LARGE_BLOCK_WAVES;
        let keys = teams * WAVE_ROWS * if is_doubled { 2 } else { 1 };
        // Decoding from many plain caches only waits for memory. This too has been measured on one architecture.
        let can_be_lean = arch.wgmma && few_rows && teams == 4 && head_size <= 128 && !shape.is_adjusted;
        let is_lean = can_be_lean && (shape.cache == Cache::Floats || is_staged && shape.gains_by_a_fourth_block(sms));
        Self::Flash { operand, head_size, teams, keys, few_rows, is_lean, is_staged }
    }

    /// `FlashDecode`, if the shape suits it.
    fn for_one_query(sms: usize, shape: Shape, operand: DType, head_size: usize) -> Option<Self> {
        let keys = shape.keys.next_power_of_two().max(MIN_PLANNED_KEYS);
        let sharing = (BLOCKS_PER_SM * sms / shape.kv_heads).min(keys / MIN_SHARING_KEYS);
        let largest = if sms >= MIN_SMS_FOR_MAX_CLUSTER { MAX_CLUSTER } else { MAX_CLUSTER / 2 };
        let cluster = 1 << (sms / shape.kv_heads).max(sharing).clamp(1, largest).ilog2();
        // Two blocks fit in an SM's shared memory. A small one leaves more room to the kernels before and after.
        let waves = if head_size <= 128 && keys > 4 * DECODE_KEYS * cluster { 8 } else { 4 };

        let has_tiles = shape.suits_tma && shape.page_len.unwrap_or(shape.capacity) >= DECODE_KEYS;
        // Of few large clusters, two may share a GPC's bandwidth while other GPCs are idle.
        let is_even = shape.kv_heads * MAX_CLUSTER > 2 * sms || keys * head_size <= MAX_LONE_CLUSTER_VALUES;
        let suits = shape.has_one_query && shape.rows <= DECODE_ROWS && has_tiles && is_even;
        suits.then_some(Self::FlashDecode { operand, head_size, waves, cluster })
    }

    /// Those of a block.
    fn rows(self) -> usize {
        match self {
            Self::Scalar { rows, .. } => rows,
            Self::FlashDecode { .. } => DECODE_ROWS,
            Self::FlashPrefill { waves, row_tiles, .. } => waves * row_tiles * WAVE_ROWS,
            Self::Flash { few_rows: true, .. } => WAVE_ROWS,
            Self::Flash { teams, .. } => teams * WAVE_ROWS,
            Self::FlashWgmma { head_size, .. } => WGMMA_SLICES / head_size.div_ceil(SLICE),
        }
    }

    fn blocks_per_sm(self) -> usize {
        match self {
            Self::FlashWgmma { .. } | Self::FlashDecode { .. } => 1,
            Self::FlashPrefill { .. } => 2,
            Self::Flash { teams, head_size, .. } if teams * head_size.div_ceil(SLICE) == LARGE_BLOCK_WAVES => 1,
            Self::Flash { head_size, .. } if head_size > SLICE => 2,
            Self::Flash { .. } | Self::Scalar { .. } => BLOCKS_PER_SM,
        }
    }

    /// What is copied at once must lie in one page.
    fn tile_alignment(self, shape: Shape) -> usize {
        match self {
            Self::Flash { is_staged: true, .. } | Self::FlashWgmma { is_staged: true, .. } => STAGED_RUN,
            Self::FlashDecode { .. } => DECODE_KEYS,
            Self::FlashWgmma { keys, .. } if shape.page_len.is_some_and(|len| len >= keys) => keys,
            _ => 1,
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
            capacity: keys,
            operand,
            is_uniform: true,
            cache: Cache::Floats,
            has_fp8: false,
            suits_tma: true,
            page_len: None,
            is_adjusted: false,
            is_ragged: false,
            has_one_query: queries == 1,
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
        let short = on_h100(Shape { cache: Cache::Packed, ..llama(1, 200) });
        assert_eq!((short.splits, short.partial_bytes), (1, 0));
    }

    #[test]
    fn a_cluster_merges_its_splits_unless_that_leaves_a_long_cache_to_few_sms() {
        let splits = |kv_heads, keys| {
            let plan = on_h100(Shape { kv_heads, ..llama(1, keys) });
            (plan.splits, plan.merges)
        };
        assert_eq!([8, 64, 512].map(|kv_heads| splits(kv_heads, 32768)), [(16, true), (4, false), (1, false)]);
        assert_eq!([8, 64, 136].map(|kv_heads| splits(kv_heads, 512)), [(16, false), (4, false), (2, false)]);
        assert_eq!([200, 8192, 32768].map(|keys| splits(1, keys)), [(16, false), (16, false), (132, true)]);
    }

    #[test]
    fn an_encoded_cache_takes_four_blocks_an_sm_where_that_saves_a_round() {
        let is_lean = |sequences: usize| {
            let plan = on_h100(Shape { kv_heads: 8 * sequences, cache: Cache::Packed, ..llama(1, 2048) });
            matches!(plan.kernel, Kernel::Flash { is_lean: true, .. })
        };
        assert_eq!([40, 50, 64, 96, 128].map(is_lean), [false, true, true, false, true]);
    }

    #[test]
    fn without_wgmma_a_plain_prompt_has_its_own_kernel() {
        let has = |arch, shape| {
            matches!(Plan::new(Arch::named(arch).unwrap(), 82, shape).kernel, Kernel::FlashPrefill { .. })
        };
        let prompt = llama(512, 512);
        assert!(["sm_75", "sm_86", "gfx1100", "gfx90a"].iter().all(|arch| has(arch, prompt)));
        assert!(!has("sm_86", Shape { is_adjusted: true, ..prompt }));
        assert!(!has("gfx90a", Shape { operand: Some(DType::F16), ..prompt }));
    }

    #[test]
    fn prefill_is_persistent_unless_it_is_ragged() {
        let even = on_h100(llama(2048, 2048));
        assert!(matches!(even.kernel, Kernel::FlashWgmma { .. }), "{even:?}");
        assert_eq!((even.work_tiles, even.blocks), (512, 132));
        assert_eq!(on_h100(Shape { is_ragged: true, ..llama(2048, 2048) }).blocks, 512);
    }

    #[test]
    fn a_tile_that_is_copied_at_once_lies_in_one_page() {
        let alignment =
            |cache, page_len, queries| on_h100(Shape { cache, page_len, ..llama(queries, 4096) }).tile_alignment;
        assert_eq!([None, Some(16), Some(128)].map(|page_len| alignment(Cache::Floats, page_len, 512)), [1, 1, 128]);
        assert_eq!([1, 128].map(|queries| alignment(Cache::Packed, Some(128), queries)), [STAGED_RUN; 2]);
    }

    #[test]
    fn a_decoded_copy_is_for_many_rows_and_is_bounded() {
        let copy = |queries, keys, capacity| {
            let plan = on_h100(Shape { cache: Cache::Packed, capacity, ..llama(queries, keys) });
            plan.copy.map(|copy| (copy.lines, copy.is_ring))
        };
        assert_eq!(copy(512, 5000, 5000), Some((5000, false)));
        assert_eq!(copy(512, 1535, 1 << 20), Some((2048, true)));
        assert_eq!([copy(128, 5000, 5000), copy(512, 1 << 20, 1 << 20)], [None; 2]);
    }

    #[test]
    fn without_matrix_cores_it_is_scalar() {
        let plan = Plan::new(Arch::named("gfx1030").unwrap(), 40, llama(64, 64));
        assert!(matches!(plan.kernel, Kernel::Scalar { .. }), "{plan:?}");
    }
}

//! Chooses a kernel, and how far to split the keys.

use std::f32::consts::LOG2_E;

use lowbit_gpu::{In, Kernel, Out, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use super::problem::{HIDING_BIAS, Outputs, Problem};
use crate::error::{Fault, require};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::attention::position::Bounded;
use crate::{DType, Position, Result, View};

kernel_args! {
    struct AttentionArgs {
        q: Strided,
        k: Strided,
        v: Strided,
        mask: Strided,
        sinks: Strided,
        out: Strided,
        log_sum_exp: Strided,
        key_len: Bounded,
        starts: Bounded,
        partials: Out,
        table: In,
        table_strides: [u64; 2],
        pages: u32,
        page_bits: u32,
        page_fault: u32,
        adds_queries: u32,
        kv_heads: u32,
        group: u32,
        queries: u32,
        d: u32,
        splits: u32,
        team_lanes: u32,
        before: i32,
        after: i32,
        /// These two make scores in base 2. A cap of zero is none.
        scale: f32,
        cap: f32,
        scale_over_cap: f32,
        hiding_bias: f32,
    }

    struct FlashWgmmaArgs { k_map: TensorMap, v_map: TensorMap, common: AttentionArgs, has_maps: u32, jobs: u32 }
}

static FLASH: Template = template("FlashAttention", "ops/attention/flash/gpu/flash.cu", AttentionArgs::DECL);
static WGMMA: Template = template("FlashWgmma", "ops/attention/flash/gpu/flash_wgmma.cu", FlashWgmmaArgs::DECL);
static SCALAR: Template = template("ScalarAttention", "ops/attention/flash/gpu/scalar.cu", AttentionArgs::DECL);
static MERGE: Template = template("Merge", "ops/attention/flash/gpu/merge.cu", AttentionArgs::DECL);

/// The rows of one matrix instruction.
const WAVE_ROWS: usize = 16;
const WGMMA_ROWS: usize = 128;
const SCALAR_ROWS: usize = 4;
/// The size of `Partial`.
const PARTIAL_BYTES: usize = 48;
/// Blocks of the portable kernels that run on a unit at once.
const BLOCKS_PER_SM: usize = 3;
/// With fewer keys than this, a split costs more to merge than it saves.
const SPLIT_KEYS: usize = 128;

/// The type of the matrix instructions' operands, if the keys and values suit them.
fn operand_type(stream: &Stream, Problem { q, k, v, .. }: &Problem) -> Option<DType> {
    let dtype = [k, v, q].into_iter().map(View::dtype).find(|dtype| dtype.is_float())?;
    let suits =
        |view: View| !view.dtype().is_float() || view.dtype() == dtype && Strided::input(stream, view).aligned != 0;
    (dtype != DType::F32 && suits(*k) && suits(*v)).then_some(dtype)
}

/// The kernel for the problem, the rows of one of its blocks, and the blocks that run on a unit at once.
fn choose(stream: &Stream, problem: &Problem) -> Result<(Kernel, usize, usize)> {
    let (gpu, &Problem { q, k, v, .. }) = (stream.gpu(), problem);
    // Made of dot products, the tiles would not fit in registers.
    let Some(dtype) = operand_type(stream, problem).filter(|_| gpu.arch().matrix_cores) else {
        return Ok((gpu.kernel(&SCALAR, &[SCALAR_ROWS.into()])?, SCALAR_ROWS, BLOCKS_PER_SM));
    };
    let (d, rows) = (problem.d.next_power_of_two().max(64), problem.queries * problem.group);
    let (few_rows, adjusted) = (rows <= WAVE_ROWS, problem.mask.is_some() || problem.cap.is_some());
    let alike = Strided::common_type(&[q, k, v].map(|view| Strided::input(stream, view))).is_some();
    if gpu.arch().wgmma && alike && !adjusted && d <= 128 && rows > WGMMA_ROWS / 2 {
        return Ok((gpu.kernel(&WGMMA, &[dtype.into(), d.into()])?, WGMMA_ROWS, 1));
    }
    // Each wave adds 16 lines to the tiles of queries, keys and values. They stay within what most cards have.
    let room = gpu.arch().shared_per_block.min(64 << 10);
    let waves = [4, 2].into_iter().find(|waves| 3 * 16 * waves * (2 * d + 16) < room).unwrap_or(1);
    // A few long caches go fastest in one large block a unit, which spreads evenly and leaves half as much to merge.
    let is_large =
        gpu.arch().tma && few_rows && d <= 128 && problem.batch * problem.kv_heads <= gpu.sm_count() as usize;
    let (waves, blocks_per_sm) = if is_large { (8, 1) } else { (waves, BLOCKS_PER_SM) };
    let [t, k, v] = [dtype, k.dtype(), v.dtype()].map(Into::into);
    let kernel = gpu.kernel(&FLASH, &[t, k, v, d.into(), waves.into(), few_rows.into(), adjusted.into()])?;
    Ok((kernel, if few_rows { WAVE_ROWS } else { waves * WAVE_ROWS }, blocks_per_sm))
}

/// Keys or values as Hopper's tensor copies take them, if their layout allows.
fn tensor_map(stream: &Stream, view: View) -> Result<Option<TensorMap>> {
    let dims = [3, 2, 1, 0].map(|dim| view.shape()[dim] as u64);
    let stride_bytes = [2, 1, 0].map(|dim| if view.shape()[dim] == 1 { 16 } else { 2 * view.strides()[dim] as u64 });
    if dims[1] < WGMMA_ROWS as u64 || stride_bytes.iter().any(|stride| !(1..1 << 40).contains(stride)) {
        return Ok(None);
    }
    let (address, tile, swizzle) = (view.input(stream).address(), [64, WGMMA_ROWS as u32], Swizzle::Bytes128);
    let spec = TensorMapSpec { address, element_bytes: 2, dims: &dims, stride_bytes: &stride_bytes, tile, swizzle };
    Ok(Some(stream.gpu().tensor_map(&spec)?))
}

/// # Safety
/// The arguments are those of the problem.
unsafe fn launch_wgmma(
    stream: &Stream,
    kernel: &Kernel,
    problem: &Problem,
    jobs: usize,
    common: AttentionArgs,
) -> Result<()> {
    let maps = match problem.table {
        Some(_) => None,
        None => tensor_map(stream, problem.k)?.zip(tensor_map(stream, problem.v)?),
    };
    let (k_map, v_map) = maps.unwrap_or((TensorMap::NULL, TensorMap::NULL));
    require!(jobs <= i32::MAX as usize, Shape, "attention", "q is {:?}, which is too large", problem.q.shape());
    let args = FlashWgmmaArgs { k_map, v_map, common, has_maps: maps.is_some().into(), jobs: jobs as u32 };
    // Only the card itself can deal evenly the jobs of sequences whose lengths it alone knows.
    let is_uneven = problem.starts.is_some() || problem.key_len.stride() != 0;
    let blocks = if is_uneven { jobs } else { jobs.min(stream.gpu().sm_count() as usize) };
    // SAFETY: the caller's promise, and the maps cover the keys and the values.
    Ok(unsafe { stream.launch(kernel, blocks as u64, &args) }?)
}

pub(super) fn run(stream: &Stream, problem: &Problem, Outputs { out, log_sum_exp }: Outputs) -> Result<()> {
    let (gpu, rows, chunks) = (stream.gpu(), problem.queries * problem.group, problem.d / CHUNK);
    let (kernel, rows_a_block, blocks_per_sm) = choose(stream, problem)?;
    let heads = problem.batch * problem.kv_heads;
    let blocks = heads * rows.div_ceil(rows_a_block);
    // The key length plays no part, so a length on the host and one on the device give the same bits.
    let keys = problem.capacity.min(problem.before + problem.queries);
    let splits = (blocks_per_sm * gpu.sm_count() as usize / blocks).min(keys / SPLIT_KEYS).max(1);
    let partials = (splits > 1).then(|| stream.scratch(heads * rows * splits * chunks * PARTIAL_BYTES)).transpose()?;

    let args = || {
        let starts = problem.starts.map_or(0.into(), Position::from);
        AttentionArgs {
            q: Strided::input(stream, problem.q),
            k: Strided::input(stream, problem.k),
            v: Strided::input(stream, problem.v),
            mask: Strided::optional(stream, problem.mask),
            sinks: Strided::optional(stream, problem.sinks),
            out: Strided::output(stream, &out),
            log_sum_exp: log_sum_exp.as_ref().map_or(Strided::ABSENT, |view| Strided::output(stream, view)),
            key_len: problem.key_len.bounded(stream, problem.capacity + 1, Fault::KeyLength),
            starts: starts.bounded(stream, problem.q.shape()[2] + 1, Fault::QueryStart),
            partials: partials.as_ref().map_or(Out::NULL, |partials| stream.output(partials, 0)),
            table: problem.table.map_or(In::NULL, |table| table.input(stream)),
            table_strides: [0, 1].map(|dim| problem.table.map_or(0, |table| table.strides()[dim] as u64)),
            pages: problem.k.shape()[0] as u32,
            page_bits: problem.page_bits,
            page_fault: Fault::Page as u32,
            adds_queries: problem.adds_queries.into(),
            kv_heads: problem.kv_heads as u32,
            group: problem.group as u32,
            queries: problem.queries as u32,
            d: problem.d as u32,
            splits: splits as u32,
            team_lanes: chunks.next_power_of_two() as u32,
            before: problem.before as i32,
            after: problem.after as i32,
            scale: problem.scale * LOG2_E,
            cap: problem.cap.map_or(0.0, |cap| cap * LOG2_E),
            scale_over_cap: problem.cap.map_or(0.0, |cap| problem.scale / cap),
            hiding_bias: HIDING_BIAS,
        }
    };
    // SAFETY: the kernels touch the views within their shapes, having held each key length, start of queries and page
    // against them, and one partial for each chunk of each split of each row.
    unsafe {
        if rows_a_block == WGMMA_ROWS {
            launch_wgmma(stream, &kernel, problem, blocks * splits, args())?;
        } else {
            stream.launch(&kernel, (blocks * splits) as u64, &args())?;
        }
        if splits > 1 {
            stream.launch(&gpu.kernel(&MERGE, &[])?, (heads * rows) as u64, &args())?;
        }
    }
    Ok(())
}

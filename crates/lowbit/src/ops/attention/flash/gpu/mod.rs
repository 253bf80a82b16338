//! Launching attention on a GPU.

mod decode_cache;
mod plan;

use std::f32::consts::LOG2_E;

use lowbit_gpu::{Gpu, In, Out, Param, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use self::plan::{Cache, DECODE_KEYS, Kernel, LINE_PADDING_BYTES, Plan, SLICE, STAGED_RUN, Shape};
use super::problem::{HIDING_BIAS, Outputs, Problem};
use crate::error::{Fault, require};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::{VECTOR_BYTES, template};
use crate::ops::attention::kv_append::gpu::{KvAppendArgs, THREAD_CHANNELS, VectorPass};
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
        tile_alignment: i32,
        before: i32,
        after: i32,
        /// These two make scores in base 2. A cap of zero is none.
        scale: f32,
        cap: f32,
        scale_over_cap: f32,
        hiding_bias: f32,
    }

    struct FlashDecodeArgs { k_map: TensorMap, v_map: TensorMap, common: AttentionArgs }

    struct AppendAndDecodeArgs { decode: FlashDecodeArgs, append: KvAppendArgs }

    struct FlashWgmmaArgs { k_map: TensorMap, v_map: TensorMap, common: AttentionArgs, has_maps: u32, work_tiles: u32 }
}

static FLASH: Template = template("FlashAttention", "ops/attention/flash/gpu/flash.cu", AttentionArgs::DECL);
static FLASH_DECODE: Template =
    template("FlashDecode", "ops/attention/flash/gpu/flash_decode.cu", FlashDecodeArgs::DECL);
static APPEND_AND_DECODE: Template =
    template("AppendAndDecode", "ops/attention/flash/gpu/append_and_decode.cu", AppendAndDecodeArgs::DECL);
static FLASH_PREFILL: Template =
    template("FlashPrefill", "ops/attention/flash/gpu/flash_prefill.cu", AttentionArgs::DECL);
static FLASH_WGMMA: Template = template("FlashWgmma", "ops/attention/flash/gpu/flash_wgmma.cu", FlashWgmmaArgs::DECL);
static SCALAR: Template = template("ScalarAttention", "ops/attention/flash/gpu/scalar.cu", AttentionArgs::DECL);
static MERGE: Template = template("Merge", "ops/attention/flash/gpu/merge.cu", AttentionArgs::DECL);

/// TMA takes strides from one byte up to this.
const TMA_STRIDE_LIMIT: u64 = 1 << 40;
/// A line of one of `FlashWgmma`'s swizzled panels.
const PANEL_BYTES: usize = 128;

/// The type of the matrix instructions' operands, if the keys and values suit them.
fn operand_type(stream: &Stream, Problem { q, k, v, .. }: &Problem) -> Option<DType> {
    let dtype = [k, v, q].into_iter().map(View::dtype).find(|dtype| dtype.is_float())?;
    let suits =
        |view: View| !view.dtype().is_float() || view.dtype() == dtype && Strided::input(stream, view).aligned != 0;
    (dtype != DType::F32 && suits(*k) && suits(*v)).then_some(dtype)
}

/// Whether a cache is encoded, and each head's page is one run of whole, aligned vectors.
fn is_packed(stream: &Stream, cache: View) -> bool {
    let Strided { data, strides: [page, head, line], step, .. } = Strided::input(stream, cache);
    let line_bytes = (cache.shape()[3] * cache.dtype().size()) as u64;
    let page_bytes = cache.shape()[2] as u64 * line_bytes;
    let is_aligned =
        [data.address(), page, head, page_bytes].iter().all(|bytes| bytes.is_multiple_of(VECTOR_BYTES as u64));
    !cache.dtype().is_float() && step == 1 && line == line_bytes && is_aligned
}

/// Whether TMA can follow a cache's strides, which it cannot if that is broadcast.
fn suits_tma(stream: &Stream, cache: View) -> bool {
    let strides = Strided::input(stream, cache).strides;
    strides.iter().zip(cache.shape()).all(|(stride, &size)| size == 1 || (1..TMA_STRIDE_LIMIT).contains(stride))
}

fn cache_of(stream: &Stream, &Problem { k, v, .. }: &Problem) -> Cache {
    if k.dtype().is_float() && v.dtype().is_float() {
        Cache::Floats
    } else if k.shape()[2] >= STAGED_RUN && is_packed(stream, k) && is_packed(stream, v) {
        Cache::Packed
    } else {
        Cache::Encoded
    }
}

fn shape_of(stream: &Stream, problem: &Problem) -> Shape {
    let Problem { q, k, v, .. } = *problem;
    let operand = operand_type(stream, problem);
    Shape {
        kv_heads: problem.batch * problem.kv_heads,
        rows: problem.queries * problem.group,
        head_size: problem.d,
        keys: problem.capacity.min(problem.before + problem.queries),
        capacity: problem.capacity,
        operand,
        is_uniform: Some(q.dtype()) == operand && Strided::input(stream, q).aligned != 0 && k.dtype() == v.dtype(),
        cache: cache_of(stream, problem),
        has_fp8: k.dtype() == DType::Fp8,
        suits_tma: suits_tma(stream, k) && suits_tma(stream, v),
        page_len: problem.table.map(|_| k.shape()[2]),
        is_adjusted: problem.mask.is_some() || problem.cap.is_some(),
        is_ragged: problem.starts.is_some() || problem.key_len.stride() != 0,
        has_one_query: problem.queries == 1 && problem.starts.is_none(),
    }
}

pub(super) fn run(stream: &Stream, problem: &Problem, outputs: Outputs) -> Result<()> {
    let gpu = stream.gpu();
    let shape = shape_of(stream, problem);
    let plan = Plan::new(gpu.arch(), gpu.sm_count() as usize, shape);
    let stored = plan.copy.map_or([problem.k.dtype(), problem.v.dtype()], |copy| [copy.dtype; 2]);
    let kernel = load(gpu, plan.kernel, stored, shape.is_adjusted)?;

    let copy_bytes = plan.copy.map_or(0, |copy| copy.bytes);
    let scratch_bytes = copy_bytes + plan.partial_bytes;
    let scratch = if scratch_bytes > 0 { Some(stream.scratch(scratch_bytes)?) } else { None };
    let scratch_at = |offset| scratch.as_ref().map_or(Out::NULL, |scratch| stream.output(scratch, offset));
    let mut args = arguments(stream, problem, &outputs, &plan, scratch_at(copy_bytes));
    let mut page_len = problem.k.shape()[2];
    // SAFETY: the kernels touch the views within their shapes, having held each key length, start of queries and page
    // against them, and one partial for each chunk of each split of each row. The maps cover the keys and the values.
    // Staging rounds the bytes of a page's valid keys up to whole vectors, which a packed page is made of.
    unsafe {
        if let Some(copy) = plan.copy {
            args = decode_cache::launch(stream, problem, args, copy, [0, copy_bytes / 2].map(scratch_at))?;
            page_len = copy.lines;
        }
        let blocks = plan.blocks as u64;
        match plan.kernel {
            Kernel::FlashWgmma { keys, is_staged, .. } => {
                let fits = plan.work_tiles <= i32::MAX as usize;
                require!(fits, Shape, "attention", "q is {:?}, which is too large", problem.q.shape());
                let has_maps = !is_staged && page_len >= keys && (plan.copy.is_some() || shape.suits_tma);
                let maps = has_maps.then(|| tensor_maps(gpu, &args, page_len, [PANEL_BYTES, keys], Swizzle::Bytes128));
                let [k_map, v_map] = maps.transpose()?.unwrap_or([TensorMap::NULL; 2]);
                let (has_maps, work_tiles) = (has_maps.into(), plan.work_tiles as u32);
                stream.launch(&kernel, blocks, &FlashWgmmaArgs { k_map, v_map, common: args, has_maps, work_tiles })?;
            }
            Kernel::FlashDecode { head_size, .. } => {
                stream.launch(&kernel, blocks, &decode_arguments(gpu, args, page_len, head_size)?)?;
            }
            _ => stream.launch(&kernel, blocks, &args)?,
        }
        if plan.merges {
            let merge = gpu.kernel(&MERGE, &[problem.d.next_multiple_of(SLICE).into()])?;
            stream.launch(&merge, (shape.kv_heads * shape.rows) as u64, &args)?;
        }
    }
    Ok(())
}

/// Runs the pass that makes the problem's queries and its newest keys and values, and attention, in one launch. It gives
/// false, and runs neither, if no kernel can.
pub(super) fn try_with_append(
    stream: &Stream,
    problem: &Problem,
    outputs: Outputs,
    append: VectorPass,
) -> Result<bool> {
    let gpu = stream.gpu();
    let plan = Plan::new(gpu.arch(), gpu.sm_count() as usize, shape_of(stream, problem));
    let Kernel::FlashDecode { operand, head_size, waves, cluster } = plan.kernel else { return Ok(false) };
    // The key and the value take a wave each.
    if problem.group * head_size / THREAD_CHANNELS > (waves - 2) * gpu.arch().wave as usize {
        return Ok(false);
    }
    let [_, weights] = append.types;
    let params = [operand.into(), head_size.into(), waves.into(), cluster.into(), weights, append.in_halves.into()];
    let kernel = gpu.kernel(&APPEND_AND_DECODE, &params)?;
    let common = arguments(stream, problem, &outputs, &plan, Out::NULL);
    let decode = decode_arguments(gpu, common, problem.k.shape()[2], head_size)?;
    // SAFETY: it touches what `FlashDecode` and `KvAppendVectors` would. The pass has a token for each sequence, and
    // its outputs are the problem's operands, so its heads have their type.
    unsafe { stream.launch(&kernel, plan.blocks as u64, &AppendAndDecodeArgs { decode, append: append.args }) }?;
    Ok(true)
}

/// The kernel, for keys and values that are `stored` in these types.
fn load(gpu: &Gpu, kernel: Kernel, stored: [DType; 2], is_adjusted: bool) -> Result<lowbit_gpu::Kernel> {
    let [k, v] = stored.map(Into::into);
    Ok(match kernel {
        Kernel::Scalar { rows, slices } => gpu.kernel(&SCALAR, &[rows.into(), slices.into()])?,
        Kernel::Flash { operand, head_size, teams, keys, few_rows, is_lean, is_staged } => {
            let [d, teams, keys] = [head_size, teams, keys].map(Into::into);
            let [few_rows, lean, adjusted] = [few_rows, is_lean, is_adjusted].map(Into::into);
            let tiles = Param::Name(if is_staged { "StagedTiles" } else { "DirectTiles" });
            gpu.kernel(&FLASH, &[operand.into(), k, v, d, teams, keys, few_rows, lean, adjusted, tiles])?
        }
        Kernel::FlashDecode { operand, head_size, waves, cluster } => {
            gpu.kernel(&FLASH_DECODE, &[operand.into(), head_size.into(), waves.into(), cluster.into()])?
        }
        Kernel::FlashPrefill { operand, head_size, waves, row_tiles } => {
            gpu.kernel(&FLASH_PREFILL, &[operand.into(), head_size.into(), waves.into(), row_tiles.into()])?
        }
        Kernel::FlashWgmma { operand, head_size, .. } => {
            gpu.kernel(&FLASH_WGMMA, &[operand.into(), k, head_size.into()])?
        }
    })
}

fn arguments(stream: &Stream, problem: &Problem, outputs: &Outputs, plan: &Plan, partials: Out) -> AttentionArgs {
    let starts = problem.starts.map_or(0.into(), Position::from);
    AttentionArgs {
        q: Strided::input(stream, problem.q),
        k: Strided::input(stream, problem.k),
        v: Strided::input(stream, problem.v),
        mask: Strided::optional(stream, problem.mask),
        sinks: Strided::optional(stream, problem.sinks),
        out: Strided::output(stream, &outputs.out),
        log_sum_exp: outputs.log_sum_exp.as_ref().map_or(Strided::ABSENT, |view| Strided::output(stream, view)),
        key_len: problem.key_len.bounded(stream, problem.capacity + 1, Fault::KeyLength),
        starts: starts.bounded(stream, problem.q.shape()[2] + 1, Fault::QueryStart),
        partials,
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
        splits: plan.splits as u32,
        team_lanes: (problem.d.min(SLICE) / CHUNK).next_power_of_two() as u32,
        tile_alignment: plan.tile_alignment as i32,
        before: problem.before as i32,
        after: problem.after as i32,
        scale: problem.scale * LOG2_E,
        cap: problem.cap.map_or(0.0, |cap| cap * LOG2_E),
        scale_over_cap: problem.cap.map_or(0.0, |cap| problem.scale / cap),
        hiding_bias: HIDING_BIAS,
    }
}

fn decode_arguments(gpu: &Gpu, common: AttentionArgs, page_len: usize, head_size: usize) -> Result<FlashDecodeArgs> {
    let tile = [head_size * size_of::<u16>() + LINE_PADDING_BYTES, DECODE_KEYS];
    let [k_map, v_map] = tensor_maps(gpu, &common, page_len, tile, Swizzle::None)?;
    Ok(FlashDecodeArgs { k_map, v_map, common })
}

/// Keys and values of 16 bits as TMA takes them, in tiles of so many bytes of so many keys.
fn tensor_maps(
    gpu: &Gpu,
    args: &AttentionArgs,
    page_len: usize,
    [line_bytes, keys]: [usize; 2],
    swizzle: Swizzle,
) -> Result<[TensorMap; 2]> {
    // A tile's line has at most 256 elements, so a longer one counts its channels in pairs.
    let element_bytes = if line_bytes > 512 { 4 } else { 2 };
    let dims = [(2 * args.d / element_bytes).into(), page_len as u64, args.kv_heads.into(), args.pages.into()];
    let map = |cache: Strided| {
        // The stride of a dimension of one means nothing, but must still be aligned.
        let stride_bytes = [1, 2, 3].map(|dim| if dims[dim] == 1 { 16 } else { cache.strides[3 - dim] });
        gpu.tensor_map(&TensorMapSpec {
            address: cache.data.address(),
            element_bytes,
            dims: &dims,
            stride_bytes: &stride_bytes,
            tile: [line_bytes as u32 / element_bytes, keys as u32],
            swizzle,
        })
    };
    Ok([map(args.k)?, map(args.v)?])
}

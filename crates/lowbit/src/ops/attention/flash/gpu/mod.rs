//! Launching attention on a GPU.

mod decode_cache;
mod plan;

use std::f32::consts::LOG2_E;

use lowbit_gpu::{Gpu, In, Out, Param, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use self::plan::{Cache, Kernel, Plan, SLICE, STAGED_RUN, Shape};
use super::problem::{HIDING_BIAS, Outputs, Problem};
use crate::error::{Fault, require};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::{VECTOR_BYTES, template};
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

    struct FlashWgmmaArgs { k_map: TensorMap, v_map: TensorMap, common: AttentionArgs, has_maps: u32, work_tiles: u32 }
}

static FLASH: Template = template("FlashAttention", "ops/attention/flash/gpu/flash.cu", AttentionArgs::DECL);
static FLASH_WGMMA: Template = template("FlashWgmma", "ops/attention/flash/gpu/flash_wgmma.cu", FlashWgmmaArgs::DECL);
static SCALAR: Template = template("ScalarAttention", "ops/attention/flash/gpu/scalar.cu", AttentionArgs::DECL);
static MERGE: Template = template("Merge", "ops/attention/flash/gpu/merge.cu", AttentionArgs::DECL);

/// TMA takes strides from one byte up to this.
const TMA_STRIDE_LIMIT: u64 = 1 << 40;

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
        page_len: problem.table.map(|_| k.shape()[2]),
        is_adjusted: problem.mask.is_some() || problem.cap.is_some(),
        is_ragged: problem.starts.is_some() || problem.key_len.stride() != 0,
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
        if let Kernel::FlashWgmma { keys, is_staged, .. } = plan.kernel {
            let fits = plan.work_tiles <= i32::MAX as usize;
            require!(fits, Shape, "attention", "q is {:?}, which is too large", problem.q.shape());
            let maps = if is_staged { None } else { tensor_maps(gpu, &args, page_len, keys)? };
            let (k_map, v_map) = maps.unwrap_or((TensorMap::NULL, TensorMap::NULL));
            let has_maps = maps.is_some().into();
            let args = FlashWgmmaArgs { k_map, v_map, common: args, has_maps, work_tiles: plan.work_tiles as u32 };
            stream.launch(&kernel, plan.blocks as u64, &args)?;
        } else {
            stream.launch(&kernel, plan.blocks as u64, &args)?;
        }
        if plan.splits > 1 {
            let merge = gpu.kernel(&MERGE, &[problem.d.next_multiple_of(SLICE).into()])?;
            stream.launch(&merge, (shape.kv_heads * shape.rows) as u64, &args)?;
        }
    }
    Ok(())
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

/// Keys and values of 16 bits as TMA takes them, in tiles of `keys`, if their layout allows.
fn tensor_maps(
    gpu: &Gpu,
    args: &AttentionArgs,
    page_len: usize,
    keys: usize,
) -> Result<Option<(TensorMap, TensorMap)>> {
    let dims = [args.d.into(), page_len as u64, args.kv_heads.into(), args.pages.into()];
    let map = |cache: Strided| {
        // The stride of a dimension of one means nothing, but must still be aligned.
        let stride_bytes = [1, 2, 3].map(|dim| if dims[dim] == 1 { 16 } else { cache.strides[3 - dim] });
        let fits = page_len >= keys && stride_bytes.iter().all(|stride| (1..TMA_STRIDE_LIMIT).contains(stride));
        let spec = TensorMapSpec {
            address: cache.data.address(),
            element_bytes: 2,
            dims: &dims,
            stride_bytes: &stride_bytes,
            tile: [64, keys as u32],
            swizzle: Swizzle::Bytes128,
        };
        fits.then(|| gpu.tensor_map(&spec)).transpose()
    };
    Ok(map(args.k)?.zip(map(args.v)?))
}

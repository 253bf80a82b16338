//! Launching attention on a GPU.

mod plan;

use std::f32::consts::LOG2_E;

use lowbit_gpu::{In, Out, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use self::plan::{Kernel, Plan, SLICE, Shape, WGMMA_ROWS};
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

fn shape_of(stream: &Stream, problem: &Problem) -> Shape {
    let operands = [problem.q, problem.k, problem.v].map(|view| Strided::input(stream, view));
    Shape {
        kv_heads: problem.batch * problem.kv_heads,
        rows: problem.queries * problem.group,
        head_size: problem.d,
        keys: problem.capacity.min(problem.before + problem.queries),
        operand: operand_type(stream, problem),
        is_uniform: Strided::common_type(&operands).is_some(),
        is_adjusted: problem.mask.is_some() || problem.cap.is_some(),
        is_ragged: problem.starts.is_some() || problem.key_len.stride() != 0,
    }
}

pub(super) fn run(stream: &Stream, problem: &Problem, outputs: Outputs) -> Result<()> {
    let gpu = stream.gpu();
    let shape = shape_of(stream, problem);
    let plan = Plan::new(gpu.arch(), gpu.sm_count() as usize, shape);
    let kernel = match plan.kernel {
        Kernel::Scalar { rows, slices } => gpu.kernel(&SCALAR, &[rows.into(), slices.into()])?,
        Kernel::Flash { operand, head_size, teams, few_rows } => {
            let [t, k, v] = [operand, problem.k.dtype(), problem.v.dtype()].map(Into::into);
            gpu.kernel(&FLASH, &[t, k, v, head_size.into(), teams.into(), few_rows.into(), shape.is_adjusted.into()])?
        }
        Kernel::FlashWgmma { operand, head_size } => gpu.kernel(&FLASH_WGMMA, &[operand.into(), head_size.into()])?,
    };
    let scratch = if plan.splits > 1 { Some(stream.scratch(plan.partial_bytes)?) } else { None };
    let partials = scratch.as_ref().map_or(Out::NULL, |scratch| stream.output(scratch, 0));
    let args = arguments(stream, problem, &outputs, plan.splits, partials);
    // SAFETY: the kernels touch the views within their shapes, having held each key length, start of queries and page
    // against them, and one partial for each chunk of each split of each row. The maps cover the keys and the values.
    unsafe {
        if matches!(plan.kernel, Kernel::FlashWgmma { .. }) {
            stream.launch(&kernel, plan.blocks as u64, &wgmma_arguments(stream, problem, &plan, args)?)?;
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

fn arguments(stream: &Stream, problem: &Problem, outputs: &Outputs, splits: usize, partials: Out) -> AttentionArgs {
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
        splits: splits as u32,
        team_lanes: (problem.d.min(SLICE) / CHUNK).next_power_of_two() as u32,
        before: problem.before as i32,
        after: problem.after as i32,
        scale: problem.scale * LOG2_E,
        cap: problem.cap.map_or(0.0, |cap| cap * LOG2_E),
        scale_over_cap: problem.cap.map_or(0.0, |cap| problem.scale / cap),
        hiding_bias: HIDING_BIAS,
    }
}

fn wgmma_arguments(stream: &Stream, problem: &Problem, plan: &Plan, common: AttentionArgs) -> Result<FlashWgmmaArgs> {
    let fits = plan.work_tiles <= i32::MAX as usize;
    require!(fits, Shape, "attention", "q is {:?}, which is too large", problem.q.shape());
    // Tiles start at multiples of their length, and so lie in one page, unless a window moves the first.
    let tiles_span_pages = problem.table.is_some() && problem.before < problem.capacity;
    let maps = if tiles_span_pages { None } else { tensor_map(stream, problem.k)?.zip(tensor_map(stream, problem.v)?) };
    let (k_map, v_map) = maps.unwrap_or((TensorMap::NULL, TensorMap::NULL));
    Ok(FlashWgmmaArgs { k_map, v_map, common, has_maps: maps.is_some().into(), work_tiles: plan.work_tiles as u32 })
}

/// Keys or values of 16 bits as TMA takes them, if their layout allows.
fn tensor_map(stream: &Stream, view: View) -> Result<Option<TensorMap>> {
    let dims = [3, 2, 1, 0].map(|dim| view.shape()[dim] as u64);
    // The stride of a dimension of one means nothing, but must still be aligned.
    let stride_bytes = [2, 1, 0].map(|dim| if view.shape()[dim] == 1 { 16 } else { 2 * view.strides()[dim] as u64 });
    let keys = dims[1];
    if keys < WGMMA_ROWS as u64 || stride_bytes.iter().any(|stride| !(1..TMA_STRIDE_LIMIT).contains(stride)) {
        return Ok(None);
    }
    let spec = TensorMapSpec {
        address: view.input(stream).address(),
        element_bytes: 2,
        dims: &dims,
        stride_bytes: &stride_bytes,
        tile: [64, WGMMA_ROWS as u32],
        swizzle: Swizzle::Bytes128,
    };
    Ok(Some(stream.gpu().tensor_map(&spec)?))
}

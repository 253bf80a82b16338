//! Launching the delta rule on a GPU.
//!
//! `DeltaDecode` takes one token of each sequence, and `DeltaSteps` any call token by token, both in f32. For prompts in
//! 16 bits, `DeltaPrepare` first solves every chunk of tokens by itself, all at once, and `DeltaScan` or `DeltaScanWgmma`
//! then takes the state through the chunks in order.

use lowbit_gpu::{Arch, Out, Param, Stream, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args};

use super::{MAX_KEY_SIZE, Problem};
use crate::kernel::strided::Strided;
use crate::kernel::template;
use crate::ops::attention::slots::BatchArgs;
use crate::{DType, Result, ViewMut};

kernel_args! {
    struct DeltaArgs {
        batch: BatchArgs,
        q: Strided,
        k: Strided,
        v: Strided,
        g: Strided,
        beta: Strided,
        /// These two are absent unless `g` and `beta` are raw.
        a: Strided,
        dt_bias: Strided,
        state: Strided,
        out: Strided,
        /// What `DeltaPrepare` leaves for each chunk of each head. chunk.cuh describes them.
        solutions: Out,
        factors: Out,
        key_heads: u32,
        heads: u32,
        tiled_heads: u32,
        dk: u32,
        dv: u32,
        normalizes: u32,
        epsilon: f32,
        scale: f32,
    }

    struct DeltaWgmmaArgs {
        q_map: TensorMap,
        k_map: TensorMap,
        v_map: TensorMap,
        solution_map: TensorMap,
        common: DeltaArgs,
    }
}

static DECODE: Template = template("DeltaDecode", "ops/attention/delta/gpu/decode.cu", DeltaArgs::DECL);
static STEPS: Template = template("DeltaSteps", "ops/attention/delta/gpu/steps.cu", DeltaArgs::DECL);
static PREPARE: Template = template("DeltaPrepare", "ops/attention/delta/gpu/prepare.cu", DeltaArgs::DECL);
static SCAN: Template = template("DeltaScan", "ops/attention/delta/gpu/scan.cu", DeltaArgs::DECL);
static SCAN_WGMMA: Template = template("DeltaScanWgmma", "ops/attention/delta/gpu/scan_wgmma.cu", DeltaWgmmaArgs::DECL);

/// With fewer tokens in the longest sequence, one launch of steps is faster than two of chunks.
const MIN_CHUNKED_TOKENS: usize = 16;
/// The rows of a state that a block takes.
const DECODE_ROWS: usize = 16;
const STEP_ROWS: usize = 32;

// These are as in chunk.cuh.
const CHUNK_TOKENS: usize = 32;
const SCAN_ROWS: usize = 64;
const SOLUTION_COLUMNS: usize = MAX_KEY_SIZE + CHUNK_TOKENS;
const SOLUTION_BYTES: usize = CHUNK_TOKENS * SOLUTION_COLUMNS * 2;
const FACTORS_BYTES: usize = (4 * CHUNK_TOKENS + 4) * size_of::<f32>();
const VALUE_LINE: u32 = SCAN_ROWS as u32 + 8;

/// TMA takes strides from one byte up to this.
const TMA_STRIDE_LIMIT: u64 = 1 << 40;

pub(super) fn run(stream: &Stream, problem: &Problem, state: &ViewMut, out: &ViewMut) -> Result<()> {
    let gpu = stream.gpu();
    let args = arguments(stream, problem, state, out);
    let common_type = Strided::common_type(&[args.q, args.k, args.v, args.out]).filter(|_| args.state.aligned != 0);
    let (template, rows) = match common_type {
        Some(dtype) if suits_chunks(gpu.arch(), problem) => return run_chunks(stream, problem, args, dtype),
        Some(_) if problem.batch.is_decode_step() => (&DECODE, DECODE_ROWS),
        _ => (&STEPS, STEP_ROWS),
    };
    let kernel = gpu.kernel(template, &[common_type.unwrap_or("Any".into()), rows.into()])?;
    // SAFETY: the kernel touches the views within their shapes, having held each slot and start against them.
    Ok(unsafe { stream.launch(&kernel, blocks(problem, rows), &args) }?)
}

/// For a kernel whose blocks take so many rows of a state.
fn blocks(problem: &Problem, rows: usize) -> u64 {
    (problem.batch.sequences * problem.heads * problem.dv.div_ceil(rows)) as u64
}

fn run_chunks(stream: &Stream, problem: &Problem, mut args: DeltaArgs, dtype: Param) -> Result<()> {
    let gpu = stream.gpu();
    let &Problem { ref batch, key_heads, heads, .. } = problem;
    // Each sequence may end in a chunk that is not full.
    let chunks = (batch.tokens / CHUNK_TOKENS + batch.sequences) * heads;
    let scratch = stream.scratch(chunks * (SOLUTION_BYTES + FACTORS_BYTES))?;
    args.solutions = stream.output(&scratch, 0);
    args.factors = stream.output(&scratch, chunks * SOLUTION_BYTES);
    let wgmma_args = if gpu.arch().wgmma { wgmma_arguments(stream, problem, args, chunks)? } else { None };
    let prepare = gpu.kernel(&PREPARE, &[dtype])?;
    let scan = gpu.kernel(if wgmma_args.is_some() { &SCAN_WGMMA } else { &SCAN }, &[dtype])?;
    let prepare_blocks =
        ((batch.sequences * batch.longest.div_ceil(CHUNK_TOKENS)) as u64).saturating_mul(key_heads as u64);
    // SAFETY: the kernels touch the views within their shapes, having held each slot and start against them. A sequence
    // that ends within the tokens numbers its chunks below `chunks`. The maps cover the views and the solutions.
    unsafe {
        stream.launch(&prepare, prepare_blocks, &args)?;
        match wgmma_args {
            Some(args) => stream.launch(&scan, blocks(problem, SCAN_ROWS), &args)?,
            None => stream.launch(&scan, blocks(problem, SCAN_ROWS), &args)?,
        }
    }
    Ok(())
}

fn suits_chunks(arch: &Arch, problem: &Problem) -> bool {
    let has_instruction = match problem.q.dtype() {
        // A real model's state has many values that are subnormal in f16.
        DType::F16 => arch.matrix_cores && !arch.flushes_f16,
        DType::Bf16 => arch.matrix_cores,
        _ => false,
    };
    has_instruction && problem.batch.longest >= MIN_CHUNKED_TOKENS
}

fn arguments(stream: &Stream, problem: &Problem, state: &ViewMut, out: &ViewMut) -> DeltaArgs {
    let op = problem.op;
    DeltaArgs {
        batch: problem.batch.args(stream),
        q: Strided::input(stream, problem.q),
        k: Strided::input(stream, problem.k),
        v: Strided::input(stream, problem.v),
        g: Strided::input(stream, problem.g),
        beta: Strided::input(stream, problem.beta),
        a: Strided::optional(stream, op.gates.map(|[a, _]| a)),
        dt_bias: Strided::optional(stream, op.gates.map(|[_, dt_bias]| dt_bias)),
        state: Strided::output(stream, state),
        out: Strided::output(stream, out),
        solutions: Out::NULL,
        factors: Out::NULL,
        key_heads: problem.key_heads as u32,
        heads: problem.heads as u32,
        tiled_heads: op.tiled_heads.into(),
        dk: problem.dk as u32,
        dv: problem.dv as u32,
        normalizes: op.epsilon.is_some().into(),
        epsilon: op.epsilon.unwrap_or(0.0),
        scale: problem.scale,
    }
}

/// There are none if TMA cannot follow an operand, as when it is broadcast.
fn wgmma_arguments(
    stream: &Stream,
    problem: &Problem,
    common: DeltaArgs,
    chunks: usize,
) -> Result<Option<DeltaWgmmaArgs>> {
    // Each map is of `[tokens, heads, columns]`, and a tile is one head of a chunk.
    let map = |address: u64, shape: &[usize], strides: &[usize], columns: u32, swizzle| -> Result<_> {
        // The stride of a dimension of one means nothing, but must still be aligned.
        let [token_bytes, head_bytes] = [0, 1].map(|dim| if shape[dim] == 1 { 16 } else { 2 * strides[dim] as u64 });
        let stride_bytes = [token_bytes, head_bytes, 16];
        if stride_bytes.iter().any(|stride| !(1..TMA_STRIDE_LIMIT).contains(stride)) {
            return Ok(None);
        }
        let dims = [shape[2], shape[0], shape[1], 1].map(|size| size as u64);
        let tile = [columns, CHUNK_TOKENS as u32];
        let spec = TensorMapSpec { address, element_bytes: 2, dims: &dims, stride_bytes: &stride_bytes, tile, swizzle };
        Ok(Some(stream.gpu().tensor_map(&spec)?))
    };
    let Problem { q, k, v, .. } = problem;
    let solution_shape = [CHUNK_TOKENS, chunks, SOLUTION_COLUMNS];
    let solution_strides = [SOLUTION_COLUMNS, CHUNK_TOKENS * SOLUTION_COLUMNS];
    let maps = [
        map(common.q.data.address(), q.shape(), q.strides(), 64, Swizzle::Bytes128)?,
        map(common.k.data.address(), k.shape(), k.strides(), 64, Swizzle::Bytes128)?,
        map(common.v.data.address(), v.shape(), v.strides(), VALUE_LINE, Swizzle::None)?,
        map(common.solutions.address(), &solution_shape, &solution_strides, 64, Swizzle::Bytes128)?,
    ];
    let [Some(q_map), Some(k_map), Some(v_map), Some(solution_map)] = maps else { return Ok(None) };
    Ok(Some(DeltaWgmmaArgs { q_map, k_map, v_map, solution_map, common }))
}

//! A pass takes a head's tokens in order, adding keys to its state, answering queries from it, or both.
//!
//! With too few heads to fill the GPU, the tokens are cut into segments. One pass sums each segment alone, `Scan`
//! turns those sums into the states that the segments start from, and a second pass answers the queries.

use lowbit_gpu::{Kernel, Out, Stream, Template, kernel_args};

use super::Problem;
use crate::kernel::strided::Strided;
use crate::kernel::template;
use crate::{DType, Result};

kernel_args! {
    /// A head's state for each segment.
    struct States { first: Strided, segment_stride: u64 }

    /// Whatever is absent is left out of the pass, and absent states start as zeros.
    struct PassArgs {
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        from: States,
        to: States,
        heads: u32,
        d: u32,
        e: u32,
        len: u32,
        segments: u32,
        segment_len: u32,
    }

    struct ScanArgs { state: Strided, sums: Out, count: u64, heads: u32, d: u32, e: u32, segments: u32, causal: u32 }
}

static CHUNKED: Template = template("ChunkedPass", "ops/attention/linear/gpu/chunked.cu", PassArgs::DECL);
static SCALAR: Template = template("ScalarPass", "ops/attention/linear/gpu/scalar.cu", PassArgs::DECL);
static SCAN: Template = template("Scan", "ops/attention/linear/gpu/scan.cu", ScanArgs::DECL);

/// Segments are multiples of this many tokens: with fewer, moving their states would cost more than they save.
const GRAIN: usize = 128;

/// The smallest that the kernels are compiled for.
const MIN_HEAD_SIZE: usize = 64;

const NO_STATES: States = States { first: Strided::ABSENT, segment_stride: 0 };

#[derive(Clone, Copy, PartialEq)]
enum Role {
    AddsKeys,
    AnswersQueries,
    Both,
}

fn choose(stream: &Stream, Problem { q, k, v, .. }: &Problem) -> Result<Kernel> {
    let gpu = stream.gpu();
    let head_size = q.shape()[3].max(v.shape()[3]).next_power_of_two().max(MIN_HEAD_SIZE);
    let common_type = Strided::common_type(&[q, k, v].map(|&view| Strided::input(stream, view)));
    // Made of dot products, the tiles would not fit in registers.
    let has_instruction = gpu.arch().matrix_cores && q.dtype() != DType::F32;
    let kernel = match common_type {
        Some(dtype) if has_instruction => gpu.kernel(&CHUNKED, &[dtype, head_size.into()])?,
        _ => gpu.kernel(&SCALAR, &[head_size.into()])?,
    };
    Ok(kernel)
}

pub(super) fn run(stream: &Stream, problem: Problem) -> Result<()> {
    let kernel = choose(stream, &problem)?;
    let Problem { q, k, v, state, out, causal } = problem;
    let [batch, heads, queries, d] = std::array::from_fn(|dim| q.shape()[dim]);
    let keys = k.shape()[2];
    let e = v.shape()[3];
    let max_segments = (stream.gpu().sm_count() as usize / (batch * heads)).max(1);
    let segment_len = |len: usize| len.div_ceil(max_segments).next_multiple_of(GRAIN).max(GRAIN);
    let input = |view, used: bool| Strided::optional(stream, used.then_some(view));
    let callers_state = || state.as_ref().map_or(Strided::ABSENT, |state| Strided::output(stream, state));

    let pass = |role: Role, from: States, to: States| {
        let adds = role != Role::AnswersQueries;
        let answers = role != Role::AddsKeys;
        let len = if answers { queries } else { keys };
        let segments = len.div_ceil(segment_len(len));
        let args = PassArgs {
            q: input(q, answers),
            k: input(k, adds),
            v: input(v, adds),
            out: Strided::output(stream, &out),
            from,
            to,
            heads: heads as u32,
            d: d as u32,
            e: e as u32,
            len: len as u32,
            segments: segments as u32,
            segment_len: segment_len(len) as u32,
        };
        // SAFETY: the kernel touches `len` tokens of the views that it is given, and a state for each segment of each
        // head. The caller's state is given only when there is one segment.
        unsafe { stream.launch(&kernel, (batch * heads * segments) as u64, &args) }
    };
    let segments = keys.div_ceil(segment_len(keys));
    if causal && segments == 1 {
        let states = States { first: callers_state(), segment_stride: 0 };
        return Ok(pass(Role::Both, states, states)?);
    }

    let count = batch * heads * (e + 1) * d;
    let sums = stream.scratch(segments.max(1) * count * size_of::<f32>())?;
    let states = |apart: bool| States {
        first: Strided::packed_f32(stream.output(&sums, 0), [heads, e + 1, d]),
        segment_stride: if apart { (count * size_of::<f32>()) as u64 } else { 0 },
    };
    pass(Role::AddsKeys, NO_STATES, states(true))?;
    let scan = stream.gpu().kernel(&SCAN, &[])?;
    let args = ScanArgs {
        state: callers_state(),
        sums: stream.output(&sums, 0),
        count: count as u64,
        heads: heads as u32,
        d: d as u32,
        e: e as u32,
        segments: segments as u32,
        causal: causal.into(),
    };
    // SAFETY: a thread touches one of the state's `count` values, and the same value of each segment and of the first.
    unsafe { stream.launch(&scan, args.count.div_ceil(scan.threads().into()), &args) }?;
    let role = if causal { Role::Both } else { Role::AnswersQueries };
    Ok(pass(role, states(causal), NO_STATES)?)
}

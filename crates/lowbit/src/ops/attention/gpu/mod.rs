//! Chooses a kernel, and how far to split the keys.

use lowbit_gpu::{Gpu, Kernel, Out, Source, Stream, Template, kernel_args, source};

use super::Problem;
use crate::error::Fault;
use crate::ops::position::{Bounded, POSITION};
use crate::ops::strided::{CHUNK, STRIDED, Strided};
use crate::{DType, Result, ViewMut};

kernel_args! {
    struct AttentionArgs {
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        key_len: Bounded,
        partials: Out,
        kv_heads: u32,
        group: u32,
        rows: u32,
        d: u32,
        splits: u32,
        team_lanes: u32,
        causal: u32,
        /// Makes scores in base 2.
        scale: f32,
    }
}

const JOB: Source = source!("job.cuh");
const TEAMS: &[Source] = &[STRIDED, POSITION, JOB, source!("teams.cu")];

static FLASH: Template = Template {
    name: "FlashAttention",
    sources: &[STRIDED, POSITION, JOB, source!("flash.cu")],
    args: AttentionArgs::DECL,
};
static SCALAR: Template = Template { name: "ScalarAttention", sources: TEAMS, args: AttentionArgs::DECL };
static MERGE: Template = Template { name: "Merge", sources: TEAMS, args: AttentionArgs::DECL };

/// The rows of one matrix instruction.
const WAVE_ROWS: usize = 16;
const SCALAR_ROWS: usize = 4;
/// The size of `Partial`.
const PARTIAL_BYTES: usize = 48;
/// Blocks that run on a unit at once.
const BLOCKS_A_UNIT: usize = 3;
/// With fewer keys than this, a split costs more to merge than it saves.
const SPLIT_KEYS: usize = 128;

/// The kernel for the problem, and the rows of one of its blocks.
fn choose(gpu: &Gpu, problem: &Problem, aligned: bool) -> Result<(Kernel, usize)> {
    let dtype = problem.k.dtype();
    if !aligned || dtype != problem.v.dtype() || !matches!(dtype, DType::F16 | DType::Bf16) {
        return Ok((gpu.kernel(&SCALAR, &[SCALAR_ROWS.into()])?, SCALAR_ROWS));
    }
    let (d, few_rows) = (problem.d.next_power_of_two().max(64), problem.rows() <= WAVE_ROWS);
    // The tiles of the largest heads would not fit every card's shared memory with four waves.
    let waves: usize = if d > 128 { 2 } else { 4 };
    let kernel = gpu.kernel(&FLASH, &[dtype.into(), d.into(), waves.into(), few_rows.into()])?;
    Ok((kernel, if few_rows { WAVE_ROWS } else { waves * WAVE_ROWS }))
}

pub(super) fn run(stream: &Stream, problem: &Problem, out: ViewMut) -> Result<()> {
    let (gpu, rows, chunks) = (stream.gpu(), problem.rows(), problem.d / CHUNK);
    let aligned = [problem.k, problem.v].into_iter().all(|view| Strided::input(stream, view).aligned != 0);
    let (kernel, rows_a_block) = choose(gpu, problem, aligned)?;
    let heads = problem.batch * problem.kv_heads;
    let blocks = heads * rows.div_ceil(rows_a_block);
    // The key length plays no part, so a length on the host and one on the device give the same bits.
    let splits = (BLOCKS_A_UNIT * gpu.units() as usize / blocks).min(problem.capacity / SPLIT_KEYS).max(1);
    let partials = (splits > 1).then(|| stream.scratch(heads * rows * splits * chunks * PARTIAL_BYTES)).transpose()?;

    let launch = |kernel: &Kernel, blocks: usize| {
        let args = AttentionArgs {
            q: Strided::input(stream, problem.q),
            k: Strided::input(stream, problem.k),
            v: Strided::input(stream, problem.v),
            out: Strided::output(stream, &out),
            key_len: problem.key_len.bounded(stream, problem.capacity + 1, Fault::KeyLength),
            partials: partials.as_ref().map_or(Out::NULL, |partials| stream.output(partials, 0)),
            kv_heads: problem.kv_heads as u32,
            group: problem.group as u32,
            rows: rows as u32,
            d: problem.d as u32,
            splits: splits as u32,
            team_lanes: chunks.next_power_of_two() as u32,
            causal: problem.causal.into(),
            scale: problem.scale * std::f32::consts::LOG2_E,
        };
        // SAFETY: the kernels touch the views within their shapes, keys only below a length that they hold against
        // the capacity, and one partial for each chunk of each split of each row.
        unsafe { stream.launch(kernel, blocks as u64, &args) }
    };
    launch(&kernel, blocks * splits)?;
    if splits > 1 {
        launch(&gpu.kernel(&MERGE, &[])?, heads * rows)?;
    }
    Ok(())
}

//! A product whose K is split among blocks. skinny.cu is the kernels' side.

use lowbit_gpu::{Stream, Template};

use super::heuristics::PORTABLE;
use super::{Call, LinearArgs, Problem, Tiling};
use crate::kernel::template;
use crate::{Result, ViewMut};

static GEMM_SPLIT_K: Template = template("GemmSplitK", "ops/linear/gpu/split_k.cu", LinearArgs::DECL);
static REDUCE_SPLIT_K: Template = template("ReduceSplitK", "ops/linear/gpu/split_k.cu", LinearArgs::DECL);

/// The tiling of each slice.
pub(super) const SLICE: Tiling = PORTABLE[0];
const MOST_TOKENS: usize = 64;
/// The tiles along K that a block of that tiling takes at once.
const ROUND: usize = 8;
/// Each round waits for memory. With fewer than this, a second launch would take longer than they do.
const LEAST_ROUNDS: usize = 8;

impl Problem {
    /// The tiling that splits K among blocks, if a dense weight would otherwise leave most of the chip idle.
    pub(super) fn skinny(&self) -> Option<Tiling> {
        let (is_dense, rounds) = (self.chunks == 1, self.steps / ROUND);
        let slices = (self.units / self.blocks(SLICE).max(1)).min(rounds);
        let is_skinny = is_dense && self.routing.is_none() && self.m <= MOST_TOKENS && rounds >= LEAST_ROUNDS;
        (is_skinny && slices >= 2).then_some(Tiling::SplitK { slices })
    }

    /// The scratch memory that a tiling needs for its slices' sums.
    pub(super) fn partial_bytes(&self, tiling: Tiling) -> usize {
        let Tiling::SplitK { slices } = tiling else { return 0 };
        slices * self.m * self.row_tiles * 16 * size_of::<f32>()
    }
}

/// # Safety
/// As for [`super::launch`], and the arguments' `partials` have room for `partial_bytes`.
pub(super) unsafe fn launch(stream: &Stream, call: Call, y: &ViewMut, slices: usize) -> Result<()> {
    let (gpu, Call { weight, problem, args, .. }) = (stream.gpu(), call);
    let (jobs, params) =
        (problem.blocks(SLICE), [&[problem.decoder(weight), problem.arithmetic()], &problem.numbers(SLICE)[..]]);
    let (product, sum) =
        (gpu.kernel(&GEMM_SPLIT_K, &params.concat())?, gpu.kernel(&REDUCE_SPLIT_K, &[y.dtype().into()])?);
    let args = LinearArgs { jobs: jobs as u32, slices: slices as u32, ..args };
    // SAFETY: each slice reads its part of what the whole product would, and writes `m` by `n` sums. The second kernel
    // reads those and the bias, and writes `y` within its shape.
    unsafe {
        stream.launch(&product, (jobs * slices) as u64, &args)?;
        Ok(stream.launch(&sum, y.layout.count().div_ceil(sum.threads() as usize) as u64, &args)?)
    }
}

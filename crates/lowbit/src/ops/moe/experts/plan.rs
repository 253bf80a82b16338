//! What the experts' GEMM launches on a GPU, as a pure function of its shapes and the architecture.

use crate::ops::linear::gpu::{Launch, Problem, Tiling};
use crate::ops::linear::prologue::prepare::SCRATCH_ALIGNMENT;

/// The size of `Segment` in routes.cuh.
const SEGMENT_BYTES: usize = 16;

#[derive(Debug)]
pub(super) struct Plan {
    /// Without it, each route is a work tile of its own.
    pub grouping: Option<Grouping>,
    pub gemm: Launch,
}

/// The launch that sorts the routes by expert. Its scratch memory holds the segments after their count, then the sorted
/// routes, and then their rows of x.
#[derive(Debug)]
pub(super) struct Grouping {
    pub routes_offset: usize,
    pub rows_offset: usize,
    pub scratch_bytes: usize,
    pub routes_per_block: usize,
    pub blocks: usize,
}

impl Plan {
    /// For experts of `k` columns. A tiling that is `forced` takes the place of the heuristics'.
    pub fn new(problem: &Problem, k: usize, forced: Option<Tiling>) -> Self {
        let tiling = forced.unwrap_or_else(|| problem.choose());
        let grouping = (tiling.tokens() > 1).then(|| Grouping::new(problem, k, tiling.tokens()));
        Self { grouping, gemm: Launch::new(problem, tiling) }
    }
}

impl Grouping {
    fn new(problem: &Problem, k: usize, segment_tokens: usize) -> Self {
        let routes = problem.m;
        let routes_offset = (1 + problem.segments(segment_tokens)) * SEGMENT_BYTES;
        let rows_offset = (routes_offset + routes * size_of::<u32>()).next_multiple_of(SCRATCH_ALIGNMENT);
        let scratch_bytes = rows_offset + routes * problem.operand.row_bytes(k);
        // Every block counts all the routes, so there is at most one for each SM.
        let routes_per_block = routes.div_ceil(problem.sms);
        Self { routes_offset, rows_offset, scratch_bytes, routes_per_block, blocks: routes.div_ceil(routes_per_block) }
    }
}

#[cfg(test)]
mod tests {
    use lowbit_gpu::Arch;

    use super::*;
    use crate::ops::linear::gpu::Routing;
    use crate::ops::linear::operand::Operand;
    use crate::weight::gpu::TileLayout;
    use crate::{DType, Format};

    /// For the experts of Qwen3-30B-A3B.
    fn plan(arch: &str, sms: usize, tokens: usize) -> Plan {
        let arch = Arch::named(arch).unwrap();
        let layout = TileLayout::of(Format::Q4K).unwrap();
        let dense = Problem::of_shape(arch, sms, layout, [8 * tokens, 768, 2048], Operand::Float(DType::Bf16));
        Plan::new(&Problem { routing: Some(Routing { experts: 128, top: 8 }), ..dense }, 2048, None)
    }

    #[test]
    fn routes_are_grouped_once_experts_share_enough_of_them() {
        for (arch, sms) in [("sm_90a", 132), ("sm_86", 82), ("gfx942", 304)] {
            assert!(plan(arch, sms, 8).grouping.is_none(), "{arch}");
            let grouping = plan(arch, sms, 9).grouping.unwrap();
            assert!(grouping.blocks <= sms && grouping.blocks * grouping.routes_per_block >= 72, "{arch}");
            assert_eq!(grouping.scratch_bytes - grouping.rows_offset, 72 * 2048 * 2);
        }
        assert!(matches!(plan("sm_90a", 132, 1).gemm.tiling, Tiling::GemvTma(_)));
        assert!(matches!(plan("sm_90a", 132, 512).gemm.tiling, Tiling::GemmWgmma(_)));
    }
}

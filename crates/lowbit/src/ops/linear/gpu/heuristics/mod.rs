//! Every threshold and shared-memory size behind a [`Plan`](super::plan::Plan), in a file for each main loop.
//!
//! All of it is a pure function of a [`Problem`]. The thresholds for `GemvTma` and `GemmWgmma` were found by timing.
//! `GemmPortable` serves GPUs that have not been timed, so it has a cost model, which `lowbit tune` can overrule.

mod candidates;
mod gemv;
mod merged;
mod moe;
mod portable;
mod portable_cost;
mod stream_k;
mod tuned;
mod wgmma;

pub(crate) use gemv::gains_by_folding_a_norm;
pub(super) use merged::{choose_for_all, work_tiles_of_each};
pub(crate) use tuned::TunedTilings;

use super::{Problem, Tiling};
use crate::DType;
use crate::ops::linear::operand::Operand;

const KIB: usize = 1024;

impl Problem {
    /// The tiling that is used unless a better one has been timed.
    pub fn choose(&self) -> Tiling {
        if let Some(routing) = self.routing {
            return self.choose_for_experts(routing);
        }
        if self.operand.is_8_bit_wgmma() {
            return Tiling::GemmWgmma(self.choose_wgmma());
        }
        if self.m <= self.max_gemv_tokens()
            && let Some(gemv) = self.choose_gemv()
        {
            return Tiling::GemvTma(gemv);
        }
        if self.can_use_wgmma() {
            return Tiling::GemmWgmma(self.choose_wgmma());
        }
        Tiling::GemmPortable(self.choose_portable(self.m))
    }

    /// Whether the main loop should round the activations to int8 or MXFP4 itself, in place of a prologue's launch.
    pub(crate) fn encodes_in_loop(&self, tiling: Tiling) -> bool {
        match tiling {
            _ if self.operand == Operand::Int8 => matches!(tiling, Tiling::GemmPortable(tiling) if tiling.tokens == 1),
            Tiling::GemmPortable(_) => self.portable_encodes_in_loop(),
            // They must fit in its pipeline all at once.
            Tiling::GemvTma(gemv) => self.steps.div_ceil(gemv.cluster) <= gemv.stages.activations,
            Tiling::SplitK { .. } | Tiling::GemmWgmma(_) => false,
        }
    }

    fn can_use_tma(&self) -> bool {
        self.arch.tma && self.steps > 0 && !matches!(self.operand, Operand::Float(DType::F32) | Operand::Mxfp4)
    }

    fn can_use_wgmma(&self) -> bool {
        self.arch.wgmma && self.can_use_tma() && self.rounds_weights()
    }

    /// Whether the weights become floats like the activations. Otherwise the accumulators are scaled for each group of
    /// columns, which takes more registers.
    fn rounds_weights(&self) -> bool {
        matches!(self.operand, Operand::Float(_))
    }
}

//! Choosing a tiling from the shape and the device's capabilities.

use super::{Operand, Problem, Tiling};
use crate::DType;

pub(super) const PORTABLE: [Tiling; 3] = [
    Tiling::Portable { tokens: 16, tiles: 1, row_waves: 1, k_split: 4 },
    Tiling::Portable { tokens: 32, tiles: 1, row_waves: 2, k_split: 2 },
    Tiling::Portable { tokens: 64, tiles: 2, row_waves: 4, k_split: 1 },
];

impl Problem {
    pub fn choose(&self) -> Tiling {
        let sixteen_bits = matches!(self.operand, Operand::Float(DType::F16 | DType::Bf16));
        let hopper = match self.m {
            _ if !self.arch.hopper || self.steps == 0 || self.operand == Operand::Float(DType::F32) => None,
            ..=16 => self.choose_decode(),
            _ => None,
        };
        let prefill = || (self.arch.hopper && self.steps > 0 && sixteen_bits).then(|| self.choose_prefill());
        hopper.or_else(prefill).unwrap_or_else(|| self.choose_portable())
    }

    /// The widest tiling that the tokens fill and that still gives every unit a job.
    fn choose_portable(&self) -> Tiling {
        match self.m {
            _ if self.operand == Operand::Float(DType::F32) => PORTABLE[0],
            33.. if self.blocks(PORTABLE[2]) >= self.units => PORTABLE[2],
            17.. => PORTABLE[1],
            _ => PORTABLE[0],
        }
    }

    fn choose_decode(&self) -> Option<Tiling> {
        // With few rows a block would read more activations than weights, so pairs of blocks halve K.
        let cluster = if self.m > 1 && self.row_tiles <= 2 * self.units && self.steps >= 8 { 2 } else { 1 };
        let row_waves = (self.row_tiles * cluster).div_ceil(self.units).min(7);
        let k_splits = [8, 4, 2, 1].into_iter().filter(|k_split| k_split * row_waves <= 16);
        k_splits.filter_map(|k_split| self.decode([1, row_waves, k_split, cluster], [72 << 10, 36 << 10])).next()
    }

    fn choose_prefill(&self) -> Tiling {
        let tokens = match self.m {
            ..=32 => 32,
            ..=64 => 64,
            m if m <= 128 || self.jobs(128, 8) <= self.units => 128,
            _ => 256,
        };
        let cluster = if self.jobs(tokens, 8) * 2 <= self.units && self.steps >= 2 { 2 } else { 1 };
        Tiling::Prefill { tokens, warpgroups: 2, cluster }
    }
}

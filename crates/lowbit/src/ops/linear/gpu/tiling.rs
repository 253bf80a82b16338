//! The shapes that the main loops can take, and what each needs of a device.

use std::fmt;

use arrayvec::ArrayVec;
use lowbit_gpu::{Gpu, Param};

use super::Operand;
use super::split_k::SLICE;
use crate::weight::gpu::Packed;

/// A main loop with its template arguments. The kernels' opening comments explain them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tiling {
    GemmPortable {
        tokens: usize,
        tiles: usize,
        row_waves: usize,
        k_split: usize,
    },
    SplitK {
        slices: usize,
    },
    /// `slots` are the depths of the rings of weights and of activations.
    GemvTma {
        tokens: usize,
        tiles: usize,
        row_waves: usize,
        k_split: usize,
        cluster: usize,
        slots: [usize; 2],
    },
    GemmWgmma {
        tokens: usize,
        warpgroups: usize,
        cluster: usize,
    },
}

/// All that the choice of a tiling depends on.
#[derive(Clone, Copy)]
pub(crate) struct Problem {
    /// The tokens, or with experts the routes.
    pub m: usize,
    pub routing: Option<Routing>,
    /// Whether the outputs are multiplied by the SiLU of what they replace.
    pub times_gate: bool,
    /// The tiles along N, with experts of one of them.
    pub row_tiles: usize,
    pub steps: usize,
    pub operand: Operand,
    /// What takes the operand's place if the main loop encodes the activations.
    pub encoding: Option<Param>,
    pub tile_bytes: usize,
    pub codebook_bytes: usize,
    /// The chunks of 64 columns in a tile.
    pub chunks: usize,
    pub units: usize,
    pub arch: &'static lowbit_gpu::Arch,
}

/// Each token goes to `top` of the experts.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    pub experts: usize,
    pub top: usize,
}

impl Problem {
    pub fn new(gpu: &Gpu, weight: &Packed, m: usize, operand: Operand) -> Self {
        Self {
            m,
            routing: None,
            times_gate: false,
            row_tiles: weight.row_tiles(),
            steps: weight.steps(),
            operand,
            encoding: None,
            tile_bytes: weight.layout.bytes(),
            codebook_bytes: weight.layout.codebook.len(),
            chunks: weight.layout.depth / 64,
            units: gpu.sm_count() as usize,
            arch: gpu.arch(),
        }
    }

    /// The most runs of up to `tokens` that the tokens can fall into. Each expert may end with a short one.
    pub fn segments(&self, tokens: usize) -> usize {
        self.routing.map_or(self.m.div_ceil(tokens), |routing| (self.m / tokens + routing.experts).min(self.m))
    }

    pub fn jobs(&self, tokens: usize, tiles: usize) -> usize {
        self.segments(tokens) * self.row_tiles.div_ceil(tiles)
    }

    pub fn blocks(&self, tiling: Tiling) -> usize {
        match tiling {
            Tiling::GemmPortable { tokens, tiles, row_waves, .. } => self.jobs(tokens, tiles * row_waves),
            Tiling::SplitK { slices } => slices * self.blocks(SLICE),
            // A whole number of blocks for each multiprocessor, or one would get two while another has none.
            Tiling::GemvTma { tiles, row_waves, cluster, .. } => {
                let fewest = self.row_tiles.div_ceil(tiles * row_waves);
                let dealt = match self.routing {
                    None => fewest.next_multiple_of((self.units / cluster).max(1)).min(self.row_tiles),
                    Some(_) => fewest.max(self.units / cluster / self.m).min(self.row_tiles) * self.m,
                };
                dealt * cluster
            }
            Tiling::GemmWgmma { tokens, warpgroups, cluster: 1 } => self.jobs(tokens, 4 * warpgroups).min(self.units),
            Tiling::GemmWgmma { tokens, warpgroups, cluster } => self.jobs(tokens, 4 * warpgroups) * cluster,
        }
    }

    /// The weight's decoder, in device code.
    pub fn decoder(&self, weight: &Packed) -> Param {
        if self.operand == Operand::Mxfp4 { "Mxfp4Blocks" } else { weight.layout.decoder }.into()
    }

    pub fn arithmetic(&self) -> Param {
        self.encoding.unwrap_or(self.operand.into())
    }

    /// The template arguments that follow from the tiling alone.
    pub fn numbers(&self, tiling: Tiling) -> ArrayVec<Param, 8> {
        let numbers: &[usize] = match tiling {
            Tiling::GemmPortable { tokens, tiles, row_waves, k_split } => &[tokens, tiles, row_waves, k_split],
            Tiling::SplitK { .. } => return self.numbers(SLICE),
            Tiling::GemvTma { tokens, tiles, row_waves, k_split, cluster, slots: [w_slots, x_slots] } => {
                &[tokens, tiles, row_waves, k_split, cluster, w_slots, x_slots, self.codebook_copies()]
            }
            Tiling::GemmWgmma { tokens, warpgroups, cluster } => &[tokens, warpgroups, cluster],
        };
        numbers.iter().copied().map(Param::from).collect()
    }

    /// The bytes of one token in a slot of the decode loop's ring.
    pub fn decode_line(&self) -> usize {
        let is_in_runs = self.codebook_bytes > 0 && matches!(self.operand, Operand::Float(_));
        self.chunks * self.operand.chunk_bytes() + if is_in_runs { 64 } else { 16 }
    }

    /// The decode loop spreads a codebook over the banks where that takes at most 32 KiB.
    pub fn codebook_copies(&self) -> usize {
        if (1..=2048).contains(&self.codebook_bytes) { 16 } else { 1 }
    }

    /// A decode tiling, if it can fit in half a multiprocessor. Its rings hold about these many bytes, or what its
    /// turns need.
    pub fn decode(&self, [tiles, row_waves, k_split, cluster]: [usize; 4], ring_bytes: [usize; 2]) -> Option<Tiling> {
        let tokens = if self.m == 1 || self.routing.is_some() { 1 } else { self.m.next_multiple_of(8) };
        let slot_bytes = [tiles * row_waves * self.tile_bytes, (tokens * self.decode_line()).next_multiple_of(128)];
        let parts = cluster * k_split * (tiles * row_waves * tokens.div_ceil(8)).div_ceil(cluster) * 512;
        let room =
            (self.arch.shared_per_sm / 2).checked_sub(2048 + self.codebook_copies() * self.codebook_bytes + parts)?;
        let (fewest, most) = (k_split.max(2), 16usize.next_multiple_of(k_split));
        let slots = |bytes: usize, slot: usize| (bytes / slot / k_split * k_split).clamp(fewest, most);
        // With one slot of activations a turn, each would wait for its next.
        let x_bytes = ring_bytes[1].max(2 * k_split.max(2) * slot_bytes[1]);
        let x_slots = slots(x_bytes.min(room.checked_sub(fewest * slot_bytes[0])?), slot_bytes[1]);
        let room = room.checked_sub(x_slots * slot_bytes[1]).filter(|&room| room >= fewest * slot_bytes[0])?;
        let slots = [slots(ring_bytes[0].min(room), slot_bytes[0]), x_slots];
        Some(Tiling::GemvTma { tokens, tiles, row_waves, k_split, cluster, slots })
    }

    /// The depths of the prefill loop's rings, which share all the room that there is about equally along K.
    pub fn prefill_slots(&self, tokens: usize, warpgroups: usize, staged: bool) -> [usize; 2] {
        let boxes = if staged { warpgroups * tokens.min(2 * Tiling::box_tokens(tokens)) * 128 } else { 0 };
        let room = self.arch.shared_per_block - 4096 - self.codebook_bytes - boxes;
        let (w_slot, x_slot) = (4 * warpgroups * self.tile_bytes, 128 * tokens);
        let chunks = self.chunks * self.operand.chunk_bytes() / 128;
        let w_slots = (room / (w_slot + chunks * x_slot / 2)).min((room - 2 * x_slot) / w_slot).clamp(2, 8);
        let x_slots = (room.saturating_sub(w_slots * w_slot) / x_slot).min(12);
        // The loop has less to count in a ring of whole pairs or fours.
        [w_slots, x_slots - x_slots % [1, 2, 4][x_slots.min(8) / 4].min(chunks)]
    }
}

impl Tiling {
    /// The tokens of a box in which the prefill loop stages its output.
    pub fn box_tokens(tokens: usize) -> usize {
        if tokens.is_multiple_of(64) { 64 } else { 32 }
    }

    /// The tokens of a job.
    pub fn tokens(self) -> usize {
        match self {
            Self::GemmPortable { tokens, .. } | Self::GemvTma { tokens, .. } | Self::GemmWgmma { tokens, .. } => tokens,
            Self::SplitK { .. } => SLICE.tokens(),
        }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::GemmPortable { tokens, tiles, row_waves, k_split } => {
                write!(f, "portable-m{tokens}-t{tiles}x{row_waves}-k{k_split}")
            }
            Self::SplitK { slices } => write!(f, "skinny-s{slices}"),
            Self::GemvTma { tokens, tiles, row_waves, k_split, cluster, slots: [w, x] } => {
                write!(f, "decode-m{tokens}-t{tiles}x{row_waves}-k{k_split}-c{cluster}-w{w}-x{x}")
            }
            Self::GemmWgmma { tokens, warpgroups, cluster } => write!(f, "prefill-m{tokens}-g{warpgroups}-c{cluster}"),
        }
    }
}

#[cfg(feature = "diagnostics")]
impl Tiling {
    /// What a wave without the registers for two tiles takes for many tokens.
    const ONE_WIDE_TILE: Self = super::heuristics::portable(64, [1, 4, 1]);

    /// Tilings that between them take every branch of the main loops, on any block format.
    pub fn samples() -> Vec<Self> {
        let decode = |tokens, [tiles, row_waves, k_split, cluster]: [usize; 4]| Self::GemvTma {
            tokens,
            tiles,
            row_waves,
            k_split,
            cluster,
            slots: [k_split.max(2), 2 * k_split],
        };
        let prefill = |(tokens, warpgroups, cluster)| Self::GemmWgmma { tokens, warpgroups, cluster };
        let decodes =
            [decode(1, [1, 7, 2, 1]), decode(8, [1, 2, 4, 2]), decode(16, [2, 2, 1, 1]), decode(32, [1, 3, 2, 3])];
        let prefills =
            [(32, 4, 1), (64, 3, 3), (64, 2, 4), (96, 2, 1), (128, 2, 1), (128, 2, 2), (192, 2, 1), (256, 2, 1)]
                .map(prefill);
        [&super::heuristics::PORTABLE[..], &[Self::ONE_WIDE_TILE, Self::SplitK { slices: 3 }], &decodes, &prefills]
            .concat()
    }

    /// The same for experts.
    pub fn routed_samples() -> Vec<Self> {
        let indexed = [2, 8].map(|k_split| super::heuristics::indexed(8, k_split));
        let decode = Self::GemvTma { tokens: 1, tiles: 1, row_waves: 3, k_split: 2, cluster: 1, slots: [2, 4] };
        let prefill = |(tokens, warpgroups)| Self::GemmWgmma { tokens, warpgroups, cluster: 1 };
        let prefills = [(64, 3), (128, 3), (256, 2)].map(prefill);
        [&indexed[..], &super::heuristics::PORTABLE, &[Self::ONE_WIDE_TILE, decode], &prefills].concat()
    }

    pub fn needs_tma(self) -> bool {
        matches!(self, Self::GemvTma { .. } | Self::GemmWgmma { .. })
    }

    /// The most tokens that a call may have.
    pub fn limit(self) -> usize {
        if let Self::GemvTma { tokens, .. } = self { tokens } else { usize::MAX }
    }
}

//! The shapes that the main loops can take.

use std::fmt;

#[cfg(feature = "diagnostics")]
use crate::testing::Needs;

/// A main loop with its template arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tiling {
    GemmPortable(PortableTiling),
    /// `GemmPortable` in [`PortableTiling::SLICE`], with so many blocks for each work tile.
    SplitK {
        slices: usize,
    },
    GemvTma(GemvTiling),
    GemmWgmma(WgmmaTiling),
}

/// A block takes `tokens` by `row_waves * tiles` of the weight's tiles, with `row_waves * k_split` waves. With one token
/// it serves only M = 1, or experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PortableTiling {
    pub tokens: usize,
    /// Those of one wave.
    pub tiles: usize,
    pub row_waves: usize,
    /// The sets of waves that share K.
    pub k_split: usize,
    /// With stream-K, the blocks of each SM that share the last work tiles. Otherwise zero.
    pub streams: usize,
}

/// How stream-K deals the work tiles. stream_k.cuh explains it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StreamK {
    pub whole_tiles: usize,
    pub shared_tiles: usize,
    /// The rounds that each of the `sharing_blocks` takes.
    pub share: usize,
    pub sharing_blocks: usize,
    /// The scratch memory for their accumulators.
    pub partial_bytes: usize,
}

/// How activations pass through `GemmPortable`'s shared memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PortableFeed {
    /// Those of a slice, if a tile has so many.
    pub chunks: usize,
    pub stages: usize,
}

/// As [`PortableTiling`], but a block takes all the tokens, of which there are at most `tokens`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GemvTiling {
    pub tokens: usize,
    pub tiles: usize,
    pub row_waves: usize,
    pub k_split: usize,
    /// The blocks that split K further.
    pub cluster: usize,
    pub stages: Stages,
}

/// A block takes `tokens` by 64 rows for each warpgroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WgmmaTiling {
    pub tokens: usize,
    pub warpgroups: usize,
    /// The blocks that split K.
    pub cluster: usize,
}

/// The depths of a kernel's two pipelines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stages {
    pub weights: usize,
    pub activations: usize,
}

impl PortableTiling {
    pub const fn new(tokens: usize, [tiles, row_waves, k_split]: [usize; 3]) -> Self {
        Self { tokens, tiles, row_waves, k_split, streams: 0 }
    }

    /// The tiling of each slice of [`Tiling::SplitK`].
    pub const SLICE: Self = Self::new(8, [1, 1, 8]);

    pub fn waves(self) -> usize {
        self.row_waves * self.k_split
    }
}

impl WgmmaTiling {
    /// The weight's tiles in a block: each of a warpgroup's four warps has one.
    pub fn tiles(self) -> usize {
        4 * self.warpgroups
    }

    /// The tokens of a box, in which TMA stores the output.
    pub fn box_tokens(self) -> usize {
        if self.tokens.is_multiple_of(64) { 64 } else { 32 }
    }
}

impl Tiling {
    /// The tokens of a work tile.
    pub fn tokens(self) -> usize {
        match self {
            Self::GemmPortable(tiling) => tiling.tokens,
            Self::SplitK { .. } => PortableTiling::SLICE.tokens,
            Self::GemvTma(tiling) => tiling.tokens,
            Self::GemmWgmma(tiling) => tiling.tokens,
        }
    }
}

/// Saved tunings and the names of conformance cases hold these spellings, so they do not change.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::GemmPortable(PortableTiling { tokens, tiles, row_waves, k_split, streams }) => {
                write!(f, "portable-m{tokens}-t{tiles}x{row_waves}-k{k_split}")?;
                if streams > 0 { write!(f, "-s{streams}") } else { Ok(()) }
            }
            Self::SplitK { slices } => write!(f, "skinny-s{slices}"),
            Self::GemvTma(GemvTiling { tokens, tiles, row_waves, k_split, cluster, stages }) => {
                let Stages { weights, activations } = stages;
                write!(f, "decode-m{tokens}-t{tiles}x{row_waves}-k{k_split}-c{cluster}-w{weights}-x{activations}")
            }
            Self::GemmWgmma(WgmmaTiling { tokens, warpgroups, cluster }) => {
                write!(f, "prefill-m{tokens}-g{warpgroups}-c{cluster}")
            }
        }
    }
}

#[cfg(feature = "diagnostics")]
impl Tiling {
    /// Tilings that between them take every branch of the main loops, on any block format.
    pub fn samples() -> Vec<Self> {
        let gemv = |tokens, [tiles, row_waves, k_split, cluster]: [usize; 4]| {
            let stages = Stages { weights: k_split.max(2), activations: 2 * k_split };
            Self::GemvTma(GemvTiling { tokens, tiles, row_waves, k_split, cluster, stages })
        };
        let wgmmas =
            [(32, 4, 1), (64, 3, 3), (64, 2, 4), (96, 2, 1), (128, 2, 1), (128, 2, 2), (192, 2, 1), (256, 2, 1)];

        let mut all = Self::portable_samples();
        all.push(Self::SplitK { slices: 3 });
        for (tokens, waves, streams) in [(16, [1, 4, 2], 2), (64, [2, 4, 1], 1)] {
            all.push(Self::GemmPortable(PortableTiling { streams, ..PortableTiling::new(tokens, waves) }));
        }
        all.extend([gemv(1, [1, 7, 2, 1]), gemv(8, [1, 2, 4, 2]), gemv(16, [2, 2, 1, 1]), gemv(32, [1, 3, 2, 3])]);
        all.extend(wgmmas.map(|(tokens, warpgroups, cluster)| Self::wgmma(tokens, warpgroups, cluster)));
        all
    }

    /// The same for experts.
    pub fn routed_samples() -> Vec<Self> {
        let stages = Stages { weights: 2, activations: 4 };
        let mut all = Vec::from([[1, 4, 2], [1, 1, 8]].map(|waves| Self::GemmPortable(PortableTiling::new(1, waves))));
        all.extend(Self::portable_samples());
        all.push(Self::GemvTma(GemvTiling { tokens: 1, tiles: 1, row_waves: 3, k_split: 2, cluster: 1, stages }));
        all.extend([Self::wgmma(64, 3, 1), Self::wgmma(128, 3, 1), Self::wgmma(256, 2, 1)]);
        all
    }

    /// Each fits in the least shared memory of any GPU.
    fn portable_samples() -> Vec<Self> {
        let narrow = [(8, [1, 1, 8]), (16, [1, 2, 4]), (32, [1, 2, 4]), (32, [1, 4, 2])];
        let wide = [(32, [2, 4, 2]), (64, [2, 8, 1]), (64, [1, 4, 1])];
        let tiling = |(tokens, waves)| Self::GemmPortable(PortableTiling::new(tokens, waves));
        narrow.into_iter().chain(wide).map(tiling).collect()
    }

    pub fn wgmma(tokens: usize, warpgroups: usize, cluster: usize) -> Self {
        Self::GemmWgmma(WgmmaTiling { tokens, warpgroups, cluster })
    }

    /// What a case that forces it asks of a device.
    pub fn needs(self) -> Needs {
        match self {
            Self::GemmPortable(_) | Self::SplitK { .. } => Needs::Gpu,
            Self::GemvTma(GemvTiling { cluster: 1, .. }) => Needs::Tma,
            Self::GemvTma(_) => Needs::Clusters,
            Self::GemmWgmma(_) => Needs::Wgmma,
        }
    }

    pub fn needs_tma(self) -> bool {
        matches!(self, Self::GemvTma(_) | Self::GemmWgmma(_))
    }

    /// The largest M that a call may have.
    pub fn limit(self) -> usize {
        if let Self::GemvTma(tiling) = self { tiling.tokens } else { usize::MAX }
    }
}

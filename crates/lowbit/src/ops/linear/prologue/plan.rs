//! How the prologue's launch is shaped, as a pure function of its sizes. prologue.cu explains the terms.

/// The lanes that take a group of channels.
const TEAM_LANES: usize = 32;
/// The teams that fit on an SM: beside a matmul, and alone.
const TEAMS_BESIDE_A_MATMUL: usize = 8;
const TEAMS_ALONE: usize = 16;
/// Where there are enough tokens to fill the GPU anyway, a team takes so many at once and reads its table once for them.
const BATCH_TOKENS: usize = 4;
/// Up to so many tokens, blocks that take whole rows take one each: for a scale for each token, and for a norm.
const FEW_TOKENS_TO_SCALE: usize = 256;
const FEW_TOKENS_TO_NORMALISE: usize = 64;

/// All that the launch depends on.
pub(super) struct Shape {
    pub m: usize,
    /// The groups of channels in a row.
    pub groups: usize,
    /// The copies of the activations that are made, each with its own rotation.
    pub parts: usize,
    pub sms: usize,
    pub scales_by_token: bool,
    pub normalises_rows: bool,
    pub rotates: bool,
    /// Whether blocks wait for another rank.
    pub is_linked: bool,
    /// Whether the kernel writes a copy, and is compiled for its operands' types. Otherwise it has no registers for a batch.
    pub can_batch: bool,
}

pub(super) struct LaunchGrid {
    /// The blocks that share a row, where blocks take rows.
    pub slices: usize,
    /// The batches of tokens that a team takes, where teams take groups.
    pub repeats: usize,
    pub blocks_per_part: usize,
}

impl Shape {
    /// The tokens that a team takes at once.
    pub fn batch_tokens(&self) -> usize {
        let few = if self.scales_by_token {
            FEW_TOKENS_TO_SCALE
        } else if self.normalises_rows {
            FEW_TOKENS_TO_NORMALISE
        } else {
            TEAMS_BESIDE_A_MATMUL * self.sms / (self.parts * self.groups)
        };
        if self.can_batch && !self.is_linked && self.m > few { BATCH_TOKENS } else { 1 }
    }

    pub fn batches(&self) -> usize {
        self.m.div_ceil(self.batch_tokens())
    }

    /// For blocks of so many threads.
    pub fn grid(&self, threads: usize) -> LaunchGrid {
        let teams = threads / TEAM_LANES;
        let batches = self.batches();
        // Every block that shares a row measures all of it, so no more do than it takes to fill the GPU. Those that wait
        // for another rank leave it room, in case it has the same GPU.
        let room = if self.is_linked { self.sms / 2 } else { 2 * self.sms };
        let wanted = if self.scales_by_token { 1 } else { room / (self.parts * batches) };
        let slices = wanted.clamp(1, self.groups.div_ceil(teams));

        // A team that has loaded a rotation's table keeps it for as many batches as leave the GPU full.
        let teams_per_group = (TEAMS_ALONE * self.sms / (self.parts * self.groups)).max(1);
        let repeats = if self.rotates { batches.div_ceil(teams_per_group) } else { 1 };

        let blocks_per_part = if self.scales_by_token || self.normalises_rows {
            batches * slices
        } else {
            (batches.div_ceil(repeats) * self.groups).div_ceil(teams)
        };
        LaunchGrid { slices, repeats, blocks_per_part }
    }
}

//! One tiling for several matmuls of one input, and how they share a launch.

use crate::ops::linear::Each;
use crate::ops::linear::gpu::tiling::GemvTiling;
use crate::ops::linear::gpu::{Problem, Tiling};

pub(crate) fn choose_for_all(parts: &[Problem]) -> Tiling {
    let mut whole = Problem::joined(parts);
    if !whole.times_gate {
        // Each part but the last may leave a pair of SMs short of rows.
        whole.sms = whole.sms.saturating_sub(2 * (parts.len() - 1)).max(1);
    }
    whole.choose()
}

/// `GemvTma` wants the same number of work tiles for every SM, and the spare ones go to the most loaded parts.
pub(crate) fn work_tiles_of_each(parts: &[Problem], tiling: GemvTiling) -> Each<usize> {
    let mut counts = Each::from_iter(parts.iter().map(|part| part.row_tiles.div_ceil(tiling.tiles * tiling.row_waves)));
    let fewest: usize = counts.iter().sum();
    let clusters_at_once = (parts[0].sms / tiling.cluster).max(1);
    for _ in fewest..fewest.next_multiple_of(clusters_at_once) {
        let bytes_each = |&index: &usize| {
            let part = &parts[index];
            part.row_tiles * part.steps * part.tile_bytes / counts[index]
        };
        let can_be_split = |&index: &usize| counts[index] < parts[index].row_tiles;
        match (0..parts.len()).filter(can_be_split).max_by_key(bytes_each) {
            Some(most_loaded) => counts[most_loaded] += 1,
            None => break,
        }
    }
    counts
}

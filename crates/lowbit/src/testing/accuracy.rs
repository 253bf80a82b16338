//! Holding a timed op against f64, on a sample of its outputs.

use rayon::prelude::*;

use super::relative_error;
use crate::{Result, Stream, View, ViewMut};

/// The rows of an output that are held against the reference.
pub(crate) const SAMPLED_ROWS: usize = 16;

/// At most `count` indices below `len`, the first and the last among them.
pub(crate) fn spread(len: usize, count: usize) -> Vec<usize> {
    let count = count.min(len);
    (0..count).map(|i| i * (len - 1) / (count - 1).max(1)).collect()
}

/// Fills the rows of the matrix `y` that will be sampled with NaN, so that no earlier result passes for a new one.
pub(crate) fn poison(stream: &Stream, mut y: ViewMut) -> Result<()> {
    let row = vec![f32::NAN; y.shape()[1]];
    let tokens = spread(y.shape()[0], SAMPLED_ROWS);
    tokens.into_iter().try_for_each(|token| y.view_mut().select(0, token)?.copy_from_f32(stream, &row))
}

/// The error of the matrix `y`, of which `reference` works out whole rows.
pub(crate) fn sampled_rows_error(
    stream: &Stream,
    y: View,
    reference: &(dyn Fn(usize) -> Vec<f64> + Sync),
) -> Result<f64> {
    let rows = spread(y.shape()[0], SAMPLED_ROWS);
    let got = rows.iter().map(|&row| y.select(0, row)?.to_f32_vec(stream)).collect::<Result<Vec<_>>>()?;
    let want: Vec<_> = rows.par_iter().flat_map_iter(|&row| reference(row)).collect();
    Ok(relative_error(&got.concat(), &want))
}

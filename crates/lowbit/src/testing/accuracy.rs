//! Holding a timed op against f64, on a sample of its outputs.

use rayon::prelude::*;

use crate::ops::linear::cases::reference;
use crate::testing::relative_error;
use crate::{Format, Result, Stream, View, ViewMut};

const TOKENS: usize = 16;
const OUTPUTS: usize = 1024;

/// At most `count` indices below `len`, the first and the last among them.
fn spread(len: usize, count: usize) -> Vec<usize> {
    let count = count.min(len);
    (0..count).map(|i| i * (len - 1) / (count - 1).max(1)).collect()
}

/// Fills the rows of the matrix `y` that will be sampled with NaN, so that no earlier result passes for a new one.
pub(crate) fn poison(stream: &Stream, mut y: ViewMut) -> Result<()> {
    let row = vec![f32::NAN; y.shape()[1]];
    let tokens = spread(y.shape()[0], TOKENS);
    tokens.into_iter().try_for_each(|token| y.view_mut().select(0, token)?.copy_from_f32(stream, &row))
}

/// The error of the matrix `y`. For each of its rows, `operands` gives the activations and the weight's blocks.
pub(crate) fn sampled_error<'a>(
    stream: &Stream,
    format: Format,
    y: View,
    operands: impl Fn(usize) -> Result<(View<'a>, &'a [u8])>,
) -> Result<f64> {
    let tokens = spread(y.shape()[0], TOKENS);
    let rows = spread(y.shape()[1], OUTPUTS / tokens.len().max(1));
    let (mut got, mut want) = (Vec::new(), Vec::new());
    for token in tokens {
        let (x, blocks) = operands(token)?;
        let (x, outputs) = (x.to_f32_vec(stream)?, y.select(0, token)?.to_f32_vec(stream)?);
        let (row_bytes, mut weight) = (format.row_bytes(x.len())?, vec![0.0; rows.len() * x.len()]);
        let decode =
            |(values, row): (&mut [f32], &usize)| format.decode(&blocks[row * row_bytes..][..row_bytes], values);
        weight.par_chunks_mut(x.len().max(1)).zip(&rows).try_for_each(decode)?;
        got.extend(rows.iter().map(|&row| outputs[row]));
        want.extend(reference(&x, &weight, [1, rows.len(), x.len()]));
    }
    Ok(relative_error(&got, &want))
}

/// The error of the matrix `y`, of which `reference` works out whole rows.
pub(crate) fn sampled_rows_error(
    stream: &Stream,
    y: View,
    reference: impl Fn(usize) -> Vec<f64> + Sync,
) -> Result<f64> {
    let rows = spread(y.shape()[0], TOKENS);
    let got = rows.iter().map(|&row| y.select(0, row)?.to_f32_vec(stream)).collect::<Result<Vec<_>>>()?;
    let want: Vec<_> = rows.par_iter().flat_map_iter(|&row| reference(row)).collect();
    Ok(relative_error(&got.concat(), &want))
}

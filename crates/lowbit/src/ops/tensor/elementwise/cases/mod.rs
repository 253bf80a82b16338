mod activations;
mod binary;
mod copy;
mod unary;

use crate::testing::Case;

pub(crate) fn cases() -> Vec<Case> {
    [activations::cases, unary::cases, copy::cases, binary::cases].iter().flat_map(|cases| cases()).collect()
}

/// Values at which functions change their ways.
const SPECIAL: [f64; 12] = [0.0, 1e-40, 1e-5, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 100.0, f64::INFINITY, f64::NAN];

fn with_both_signs(values: &[f64]) -> Vec<f64> {
    values.iter().flat_map(|&value| [value, -value]).collect()
}

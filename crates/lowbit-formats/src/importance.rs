//! An importance vector as the encoders take it: relative to its mean, and laid over a tensor's values.

use crate::error::{Error, Result, expect_len};

/// A column that the sample never reached still counts so much, beside a mean of one.
const MIN_WEIGHT: f32 = 1e-3;

/// The weight of each column's error, in each matrix.
pub(crate) struct Importance {
    pub weights: Vec<f32>,
    columns: usize,
    matrix_len: usize,
}

impl Importance {
    pub fn new(shape: &[usize], importance: &[f32]) -> Result<Self> {
        let columns = shape.last().copied().unwrap_or(1);
        let (stack, matrix) = shape.split_at(shape.len().saturating_sub(2));
        if importance.len() != columns {
            expect_len("importance values", stack.iter().product::<usize>() * columns, importance.len())?;
        }
        if let Some(column) = importance.iter().position(|value| !(value.is_finite() && *value >= 0.0)) {
            return Err(Error::Importance { column, value: importance[column] });
        }
        let mut weights = importance.to_vec();
        for weights in weights.chunks_mut(columns.max(1)) {
            // A matrix that the sample never reached is uniform.
            let mean = weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() / columns as f64;
            let relative = |weight| if mean > 0.0 { (f64::from(weight) / mean) as f32 + MIN_WEIGHT } else { 1.0 };
            weights.iter_mut().for_each(|weight| *weight = relative(*weight));
        }
        Ok(Self { weights, columns, matrix_len: matrix.iter().product() })
    }

    /// The weights of `len` values from `start` on.
    pub fn of(&self, start: usize, len: usize) -> Vec<f32> {
        let mut weights = Vec::with_capacity(len);
        while weights.len() < len {
            let at = start + weights.len();
            let row = &self.weights[at / self.matrix_len * self.columns % self.weights.len()..][..self.columns];
            weights.extend(row[at % self.columns..].iter().take(len - weights.len()));
        }
        weights
    }
}

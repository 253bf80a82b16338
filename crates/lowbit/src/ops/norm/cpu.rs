use super::{Norm, Operands};
use crate::Result;
use crate::cpu::rows::{load, store, sum_pairs, vector};
use crate::ops::fold::rows;

/// A norm with its weight and bias in f32.
pub(crate) struct RowNorm {
    centred: bool,
    epsilon: f32,
    weight: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
}

impl RowNorm {
    pub(in crate::ops) fn new(&Norm { centred, epsilon, weight, bias }: &Norm) -> Self {
        Self { centred, epsilon, weight: weight.map(vector), bias: bias.map(vector) }
    }

    pub fn apply(&self, row: &mut [f32]) {
        let len = row.len() as f32;
        if self.centred {
            let mean = sum_pairs(row, row, |x, _| x) / len;
            row.iter_mut().for_each(|x| *x -= mean);
        }
        let scale = 1.0 / (sum_pairs(row, row, |x, _| x * x) / len + self.epsilon).sqrt();
        row.iter_mut().for_each(|x| *x *= scale);
        if let Some(weight) = &self.weight {
            row.iter_mut().zip(weight).for_each(|(x, weight)| *x *= weight);
        }
        if let Some(bias) = &self.bias {
            row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
    }
}

pub(super) fn run(norm: &Norm, Operands { x, mut residual, mut y }: Operands) -> Result<()> {
    let (norm, d) = (RowNorm::new(norm), y.shape()[2]);
    let (mut row, mut sum) = (vec![0.0; d], vec![0.0; d]);
    for at in rows::<3>(y.shape()) {
        load(&x.unwrap_or(y.view()), &at, &mut row);
        if let Some(residual) = &mut residual {
            load(&residual.view(), &at, &mut sum);
            sum.iter_mut().zip(&row).for_each(|(sum, x)| *sum += x);
            store(residual, &at, &sum);
            load(&residual.view(), &at, &mut row);
        }
        norm.apply(&mut row);
        store(&mut y, &at, &row);
    }
    Ok(())
}

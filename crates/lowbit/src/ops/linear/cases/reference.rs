//! The matmul in f64, its error bounds, and a weight that holds its calls against them.

use std::fmt;

use rayon::prelude::*;

use crate::ops::linear::gpu::Tiling;
use crate::testing::{Placement, Trial};
use crate::{Activations, DType, Format, Linear, Result, TensorData, Weight};

/// What the activations are, and what they are rounded to.
pub(crate) type Kind = (DType, Activations);
pub(crate) const BF16: Kind = (DType::Bf16, Activations::Native);
pub(crate) const F16: Kind = (DType::F16, Activations::Native);
pub(crate) const F32: Kind = (DType::F32, Activations::Native);
pub(crate) const INT8: Kind = (DType::F32, Activations::Int8);

/// It keeps several sums, since one would make each addition wait for the last.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    let mut add = |a: &[f32], b: &[f32]| {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (&a, &b))| *sum += f64::from(a) * f64::from(b));
    };
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.iter().sum()
}

/// `x Wᵀ` for rows of `k`.
pub(crate) fn reference(x: &[f32], weight: &[f32], [m, n, k]: [usize; 3]) -> Vec<f64> {
    // Each row of the weight meets all the tokens in turn, so that the weight is read from memory once.
    let transposed: Vec<_> =
        (0..n * m).into_par_iter().map(|at| dot(&x[at % m * k..][..k], &weight[at / m * k..][..k])).collect();
    (0..m * n).map(|at| transposed[at % n * m + at / n]).collect()
}

/// The numerical contract.
pub(crate) fn bound(format: Format, (x, activations): Kind, y: DType) -> f64 {
    match (format, x, y, activations) {
        (_, _, _, Activations::Int8) => 1.2e-2,
        (_, _, _, Activations::Int8Hadamard) => 2e-2,
        (Format::F32, DType::F32, DType::F32, _) => 1e-5,
        _ => 5e-3,
    }
}

/// A weight on the device, with its exact values.
pub(crate) struct Known {
    pub weight: Weight,
    pub values: Vec<f32>,
}

/// One call.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub m: usize,
    pub kind: Kind,
    pub y: DType,
    pub bias: Option<DType>,
    pub placements: [Placement; 2],
    pub exact: bool,
    pub tiling: Option<Tiling>,
}

impl Call {
    pub fn new(m: usize, kind: Kind) -> Self {
        Self { m, kind, y: kind.0, bias: None, placements: [Placement::Plain; 2], exact: false, tiling: None }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { m, kind: (x, activations), y, bias, placements, .. } = self;
        write!(f, "M = {m}, {x} as {activations} to {y}, bias {bias:?}, {placements:?}")
    }
}

impl Known {
    pub fn from_blocks(trial: &Trial, format: Format, shape: [usize; 2], blocks: &[u8]) -> Result<Self> {
        let data = TensorData::new("weight", format, &shape, blocks)?;
        Ok(Self { values: data.to_f32(), weight: Weight::load(trial.stream, data)? })
    }

    /// K is rounded up to whole blocks.
    pub fn gaussian(trial: &mut Trial, format: Format, n: usize, k: usize, scale: f32) -> Result<Self> {
        let k = k.next_multiple_of(format.block_len());
        let blocks = trial.random.encoded(format, n * k, scale)?;
        Self::from_blocks(trial, format, [n, k], &blocks)
    }

    /// The matmul with the `m` rows of `x`, in f64.
    pub fn reference(&self, trial: &Trial, x: &[f32], m: usize) -> Vec<f64> {
        let [n, k] = [self.weight.rows(), self.weight.columns()];
        if trial.random.hollow { vec![0.0; m * n] } else { reference(x, &self.values, [m, n, k]) }
    }

    /// Makes the call twice on Gaussian inputs, and holds it against the reference and against itself.
    pub(super) fn check(&self, trial: &mut Trial, call: Call) -> Result<()> {
        let m = call.m;
        let n = self.weight.rows();
        let k = self.weight.columns();
        trial.context(format!("{:?}, {call}", self.weight));
        let (x_values, x) = trial.gaussian(call.kind.0, &[m, k], call.placements[0])?;
        let bias = call.bias.map(|dtype| trial.gaussian(dtype, &[n], call.placements[1])).transpose()?;
        let mut linear =
            Linear { tiling: call.tiling, exact: call.exact, ..Linear::new(&self.weight).activations(call.kind.1) };
        let mut want = self.reference(trial, &x_values, m);
        if let Some((values, bias)) = &bias {
            linear = linear.bias(bias.view());
            want.iter_mut().zip(values.iter().cycle()).for_each(|(want, &bias)| *want += f64::from(bias));
        }
        let mut outputs = [(); 2].map(|()| trial.output(call.y, &[m, n], call.placements[1]));
        for y in outputs.iter_mut().flatten() {
            linear.run(trial.stream, x.view(), y.view_mut())?;
        }
        let [first, second] = outputs;
        let (first, second) = (trial.read(&first?)?, trial.read(&second?)?);
        trial.close(&first, &want, if call.exact { 1e-5 } else { bound(self.weight.format(), call.kind, call.y) });
        trial.identical(&second, &first);
        Ok(())
    }

    /// The matmul with exactly these activations.
    pub(super) fn times(&self, trial: &mut Trial, (dtype, activations): Kind, x: &[f32]) -> Result<Vec<f32>> {
        let m = x.len() / self.weight.columns();
        let k = self.weight.columns();
        trial.context(format!("{:?}, M = {m}, {dtype} as {activations}", self.weight));
        let x = trial.input(dtype, &[m, k], Placement::Plain, x)?;
        let mut y = trial.output(DType::F32, &[m, self.weight.rows()], Placement::Plain)?;
        Linear::new(&self.weight).activations(activations).run(trial.stream, x.view(), y.view_mut())?;
        trial.read(&y)
    }
}

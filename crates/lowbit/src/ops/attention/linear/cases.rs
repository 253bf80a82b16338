use rayon::prelude::*;

use crate::testing::{Case, Far, Fenced, Needs, Placement, Trial, bound, far, sweep};
use crate::{DType, LinearAttention, Result, Tensor};

/// Each of these is a kernel, so the cases that are simulated keep to them.
const KERNELS: [(DType, [usize; 2]); 3] = [(DType::Bf16, [64, 40]), (DType::F16, [72, 128]), (DType::F32, [24, 64])];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("linear-attention/views", views),
        sweep("linear-attention", 3, anything),
        Case::new("linear-attention/refusals", refusals),
        Case::new("linear-attention/edge/nan-stays-in-its-rows", nan_stays_in_its_rows),
        Case::new("linear-attention/edge/range-of-f16", range_of_f16),
        Case::new("linear-attention/edge/state-under-a-graph", state_under_a_graph).needs(Needs::Gpu),
        far("linear-attention", far_offsets),
    ];
    for kernel @ (dtype, _) in KERNELS {
        cases.push(Case::new(format!("linear-attention/{dtype}"), move |trial| lengths(trial, kernel)));
        cases.push(Case::new(format!("linear-attention/state/{dtype}"), move |trial| pieces(trial, kernel)));
        cases.push(
            Case::new(format!("linear-attention/large/{dtype}"), move |t| large(t, dtype)).needs(Needs::Hardware),
        );
    }
    cases
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    /// The batch and the heads.
    pub heads: [usize; 2],
    /// The queries and the keys.
    pub lens: [usize; 2],
    /// The head sizes of the keys and of the values.
    pub sizes: [usize; 2],
    pub causal: bool,
    /// Of q, k, v and the output.
    pub operands: [(DType, Placement); 4],
}

fn feature(x: f32) -> f64 {
    if x > 0.0 { f64::from(x) + 1.0 } else { f64::from(x).exp() }
}

impl Call {
    /// One causal head.
    pub fn new((dtype, sizes): (DType, [usize; 2]), len: usize) -> Self {
        Self { heads: [1, 1], lens: [len; 2], sizes, causal: true, operands: [(dtype, Placement::Plain); 4] }
    }

    pub fn shapes(&self) -> [[usize; 4]; 4] {
        let Self { heads: [batch, heads], lens: [queries, keys], sizes: [d, e], .. } = *self;
        [[queries, d], [keys, d], [keys, e], [queries, e]].map(|[len, size]| [batch, heads, len, size])
    }

    /// The output's row with this number, as a mean of the values weighted by dot products of features.
    pub fn reference_row(&self, [q, k]: &[Vec<f64>; 2], v: &[f32], row: usize) -> Vec<f64> {
        let Self { lens: [queries, keys], sizes: [d, e], .. } = *self;
        let first = row / queries * keys;
        let mut total = 0.0;
        let mut out = vec![0.0; e];
        for key in first..first + if self.causal { row % queries + 1 } else { keys } {
            let weight: f64 = q[row * d..][..d].iter().zip(&k[key * d..]).map(|(q, k)| q * k).sum();
            out.iter_mut().zip(&v[key * e..]).for_each(|(out, &value)| *out += weight * f64::from(value));
            total += weight;
        }
        out.into_iter().map(|sum| if total == 0.0 { 0.0 } else { sum / total }).collect()
    }

    pub fn features([q, k, _]: &[Vec<f32>; 3]) -> [Vec<f64>; 2] {
        [q, k].map(|values| values.par_iter().map(|&x| feature(x)).collect())
    }

    fn reference(&self, values: &[Vec<f32>; 3]) -> Vec<f64> {
        let features = Self::features(values);
        let rows = self.heads[0] * self.heads[1] * self.lens[0];
        (0..rows).into_par_iter().flat_map_iter(|row| self.reference_row(&features, &values[2], row)).collect()
    }

    /// Matrix cores round to the inputs' type.
    fn bound(&self) -> f64 {
        let [q, k, v, out] = self.operands.map(|operand| operand.0);
        bound(&[if q == k && k == v { q } else { out }, out])
    }

    fn op(&self) -> LinearAttention {
        if self.causal { LinearAttention::new().causal() } else { LinearAttention::new() }
    }

    /// Gaussian inputs as `change` leaves them.
    fn inputs(
        &self,
        trial: &mut Trial,
        change: impl FnOnce(&mut [Vec<f32>; 3]),
    ) -> Result<([Vec<f32>; 3], [Fenced; 3])> {
        trial.context(format!("{self:?}"));
        let shapes = self.shapes();
        let mut values = [0, 1, 2].map(|i| trial.random.gaussian(shapes[i].iter().product(), self.operands[i].0));
        change(&mut values);
        let [q, k, v] = [0, 1, 2].map(|i| trial.input(self.operands[i].0, &shapes[i], self.operands[i].1, &values[i]));
        Ok((values, [q?, k?, v?]))
    }

    /// The output and the reference's.
    fn run(&self, trial: &mut Trial, change: impl FnOnce(&mut [Vec<f32>; 3])) -> Result<(Vec<f32>, Vec<f64>)> {
        let stream = trial.stream;
        let (values, inputs) = self.inputs(trial, change)?;
        let [q, k, v] = inputs.each_ref().map(Fenced::view);
        let (dtype, placement) = self.operands[3];
        let got =
            trial.twice((dtype, &self.shapes()[3], placement), |mut out| self.op().run(stream, q, k, v, &mut out))?;
        Ok((got, self.reference(&values)))
    }

    /// Later rows are means of more values, and smaller, so each stretch of rows counts alone.
    fn check(&self, trial: &mut Trial) -> Result<()> {
        let (got, want) = self.run(trial, |_| ())?;
        let stretch = 64 * self.sizes[1];
        got.chunks(stretch).zip(want.chunks(stretch)).for_each(|(got, want)| trial.close(got, want, self.bound()));
        Ok(())
    }
}

/// Lengths on each side of a chunk's, and one that is cut into segments.
fn lengths(trial: &mut Trial, kernel: (DType, [usize; 2])) -> Result<()> {
    for (heads, len) in [([0, 2], 5), ([1, 2], 0), ([2, 3], 1), ([1, 1], 64), ([2, 2], 65), ([1, 1], 300)] {
        Call { heads, ..Call::new(kernel, len) }.check(trial)?;
    }
    for (heads, lens) in [([1, 2], [3, 0]), ([1, 2], [0, 3]), ([2, 3], [5, 70]), ([1, 1], [140, 270])] {
        Call { heads, lens, causal: false, ..Call::new(kernel, 0) }.check(trial)?;
    }
    Ok(())
}

fn large(trial: &mut Trial, dtype: DType) -> Result<()> {
    for (size, causal) in [(64, true), (128, true), (128, false)] {
        Call { heads: [1, 2], causal, ..Call::new((dtype, [size; 2]), 1000) }.check(trial)?;
    }
    Call { heads: [65_536 + 17, 1], ..Call::new((dtype, [8; 2]), 2) }.check(trial)
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let dtype = random.pick(&DType::FLOATS);
    let sizes = [(); 2].map(|()| 8 + 8 * random.below(16));
    let causal = random.below(2) == 0;
    let keys = random.size(1500);
    let heads = [random.size(2), random.size(3)];
    let lens = [if causal { keys } else { random.size(300) }, keys];
    let operands = [(); 4].map(|()| (dtype, random.placement()));
    Call { heads, lens, sizes, causal, operands }.check(trial)
}

fn views(trial: &mut Trial) -> Result<()> {
    for round in 0..8 {
        let mut operands = [(); 4].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
        // Half the calls suit the matrix cores.
        if round % 2 == 0 {
            operands[..3].fill((DType::Bf16, Placement::Padded));
        } else {
            operands[1].0 = DType::F32;
        }
        Call { heads: [2, 2], causal: round < 6, operands, ..Call::new((DType::F32, [8, 16]), 19) }.check(trial)?;
    }
    Ok(())
}

/// A sequence that is given in pieces has the results of the whole, and leaves the sums over it in the state.
fn pieces(trial: &mut Trial, kernel: (DType, [usize; 2])) -> Result<()> {
    let stream = trial.stream;
    let len = 170;
    let [d, e] = kernel.1;
    let call = Call { heads: [1, 2], ..Call::new(kernel, len) };
    let (values, inputs) = call.inputs(trial, |_| ())?;
    let zeros = vec![0.0; 2 * (e + 1) * d];
    let features = Call::features(&values);
    let whole = call.reference(&values);
    let term = |token: usize, row: usize, column: usize| {
        features[1][token * d + column] * if row < e { values[2][token * e + row].into() } else { 1.0 }
    };
    let sum = |head, row, column| (head * len..(head + 1) * len).map(|token| term(token, row, column)).sum::<f64>();
    let sums = Vec::from_iter((0..zeros.len()).map(|at| sum(at / d / (e + 1), at / d % (e + 1), at % d)));

    // A piece of one token has the same result whether or not it is causal.
    for (op, placement) in [(call.op(), Placement::Plain), (LinearAttention::new(), Placement::Transposed)] {
        let mut state = trial.in_place(DType::F32, &[1, 2, e + 1, d], placement, &zeros)?;
        let mut out = trial.output(kernel.0, &call.shapes()[3], Placement::Plain)?;
        for piece in [0..20, 20..21, 21..21, 21..169, 169..170] {
            let [q, k, v] = inputs.each_ref().map(|input| input.view().narrow(2, piece.clone()));
            let op = if piece.len() == 1 { op } else { call.op() };
            op.run_with_state(stream, q?, k?, v?, (out.view_mut().narrow(2, piece)?, state.view_mut()))?;
        }
        let (got, state) = (trial.read(&out)?, trial.read(&state)?);
        got.chunks(17 * e).zip(whole.chunks(17 * e)).for_each(|(got, want)| trial.close(got, want, call.bound()));
        state.chunks(d).zip(sums.chunks(d)).for_each(|(got, want)| trial.close(got, want, call.bound()));
    }
    Ok(())
}

/// A bad query spoils its own row, and a bad key or value only the rows of its head from its own on.
fn nan_stays_in_its_rows(trial: &mut Trial) -> Result<()> {
    for kernel @ (_, [d, e]) in KERNELS {
        for (operand, bad) in [(0, f32::NAN), (1, f32::NAN), (2, f32::NAN), (2, f32::INFINITY)] {
            let call = Call { heads: [1, 2], ..Call::new(kernel, 135) };
            let size = [d, d, e][operand];
            let (got, want) = call.run(trial, |values| values[operand][76 * size - 1] = bad)?;
            let spoiled = if operand == 0 { 75..76 } else { 75..135 };
            trial.confined(&got, &want, e, |row| spoiled.contains(&row), call.bound());
        }
    }
    Ok(())
}

/// Sums and weights far above f16's largest value, and queries whose features are far below its smallest.
fn range_of_f16(trial: &mut Trial) -> Result<()> {
    let call = Call::new(KERNELS[1], 130);
    for (q_shift, k_factor) in [(300.0, 1024.0), (-40.0, 1.0)] {
        let (got, want) = call.run(trial, |[q, k, _]| {
            q.iter_mut().for_each(|q| *q = q.round() + q_shift);
            k.iter_mut().for_each(|k| *k *= k_factor);
        })?;
        trial.close(&got, &want, call.bound());
    }
    Ok(())
}

fn state_under_a_graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = Call::new(KERNELS[0], 3);
    let (dtype, [d, e]) = KERNELS[0];
    let (values, inputs) = call.inputs(trial, |_| ())?;
    let [q, k, v, out] = [d, d, e, e].map(|size| Tensor::zeros(stream, dtype, [1, 1, 1, size]));
    let mut step = [q?, k?, v?];
    let mut out = out?;
    let mut state = Tensor::zeros(stream, DType::F32, [1, 1, e + 1, d])?;
    let graph =
        stream.capture(|| call.op().run_with_state(stream, &step[0], &step[1], &step[2], (&mut out, &mut state)))?;
    for (token, want) in call.reference(&values).chunks(e).enumerate() {
        for (all, one) in inputs.iter().zip(&mut step) {
            crate::copy(stream, all.view().narrow(2, token..token + 1)?, one)?;
        }
        stream.replay(&graph)?;
        trial.close(&out.view().to_f32_vec(stream)?, want, call.bound());
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let op = LinearAttention::new();
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let x = zeros(&[1, 2, 3, 8])?;
    let long = zeros(&[1, 2, 5, 8])?;
    let mut out = zeros(&[1, 2, 3, 8])?;
    trial.refused(op.run(stream, &zeros(&[2, 3, 8])?, &x, &x, &mut out), "not [batch, heads, len, d]");
    trial.refused(op.run(stream, &x, &x, &long, &mut out), "v is [1, 2, 5, 8]");
    trial.refused(op.causal().run(stream, &x, &long, &long, &mut out), "k is [1, 2, 5, 8]");
    for size in [0, 12, 136] {
        let wide = zeros(&[1, 2, 3, size])?;
        trial.refused(op.run(stream, &wide, &wide, &x, &mut out), &format!("the head size is {size}"));
    }
    let mut run = |mut state: Tensor| op.run_with_state(stream, &x, &x, &x, (&mut out, &mut state));
    trial.refused(run(zeros(&[1, 2, 8, 8])?), "call for [1, 2, 9, 8]");
    trial.refused(run(Tensor::zeros(stream, DType::F16, [1, 2, 9, 8])?), "state is f16");
    trial.refuses_the_host(&[1, 2, 3, 8], |k| op.run(stream, &x, k, &x, &mut out))
}

/// The mean of one value is that value.
fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(32, DType::Bf16);
    let (far, mut out) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 32])?);
    let x = far.view()?.reshape([Far::ROWS, 1, 1, 32])?;
    LinearAttention::new().causal().run(stream, x, x, x, out.view_mut()?.reshape(x.shape())?)?;
    trial.identical(&out.last(stream)?, &last);
    Ok(())
}

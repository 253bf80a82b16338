use DType::{Bf16, F16, F32, F64};
use Lie::{Padded, Plain, Scattered};

use super::library::Algorithm;
use crate::testing::{Array, Case, Far, Lie, Needs, REALS, Trial, far, indices, sweep};
use crate::{DType, Matmul, Result, Tensor, View};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("matmul/transposes", transposes),
        sweep("matmul", 5, anything),
        Case::new("matmul/refusals", refusals),
        Case::new("matmul/edge/nan-stays-in-its-lines", nans),
        far("matmul", far_offsets),
        Case::new("matmul/library", library).needs(Needs::Blas),
        Case::new("matmul/library/beside-a-capture", beside_a_capture).needs(Needs::Blas),
        Case::new("matmul/large", large).needs(Needs::Hardware),
    ];
    cases.extend(REALS.map(|dtype| Case::new(format!("matmul/{dtype}"), move |trial| views(trial, dtype))));
    cases
}

#[derive(Clone, Copy, Debug)]
struct Call<'a> {
    /// Of the operands and of the output.
    types: [DType; 2],
    /// Of a, b and out.
    batches: [&'a [usize]; 3],
    sizes: [usize; 3],
    /// Which of them lie transposed.
    flips: [bool; 3],
    lie: Lie,
    /// Whether it has a bias and a ReLU.
    fused: bool,
    /// What must run it, in place of the usual choice. What the library ran, the own kernel then runs too.
    by: Option<Algorithm>,
}

fn flip(view: View, flipped: bool) -> Result<View> {
    let last = view.shape().len() - 1;
    view.transpose(last, last - usize::from(flipped))
}

impl Call<'_> {
    fn new(types: [DType; 2], sizes: [usize; 3], lie: Lie) -> Self {
        Self { types, batches: [&[]; 3], sizes, flips: [false; 3], lie, fused: false, by: None }
    }

    fn index(&self, operand: usize, batch: &[usize], i: usize, j: usize) -> Vec<usize> {
        [batch, &if self.flips[operand] { [j, i] } else { [i, j] }].concat()
    }

    fn check(&self, trial: &mut Trial) -> Result<()> {
        let [m, n, k] = self.sizes;
        let dtype = self.types[0];
        let a = trial.noise(dtype, &self.index(0, self.batches[0], m, k), self.lie, 1.0)?;
        let b = trial.noise(dtype, &self.index(1, self.batches[1], k, n), self.lie, 1.0)?;
        self.check_with(trial, &a, &b)
    }

    fn check_with(&self, trial: &mut Trial, a: &Array, b: &Array) -> Result<()> {
        trial.context(format!("{self:?}"));
        let [m, n, k] = self.sizes;
        let shape = self.index(2, self.batches[2], self.sizes[0], self.sizes[1]);
        let bias = trial.noise(self.types[1], &[n], self.lie, 2.0)?;
        let last = shape.len() - 1;
        let mut want = Vec::new();
        for batch in indices(self.batches[2]).filter(|_| !trial.random.hollow) {
            let rows = Vec::from_iter(indices(&[m, k]).map(|at| a.at(&self.index(0, &batch, at[0], at[1]))));
            let columns = Vec::from_iter(indices(&[n, k]).map(|at| b.at(&self.index(1, &batch, at[1], at[0]))));
            want.extend(indices(&shape[last - 1..]).map(|at| {
                let (i, j) = if self.flips[2] { (at[1], at[0]) } else { (at[0], at[1]) };
                let sum: f64 = rows[i * k..][..k].iter().zip(&columns[j * k..]).map(|(a, b)| a * b).sum();
                let sum = sum + if self.fused { bias.values[j] } else { 0.0 };
                if self.fused && sum < 0.0 { 0.0 } else { sum }
            }));
        }
        let op = if self.fused { Matmul::new().bias(bias.view()).relu() } else { Matmul::new() };
        let (a, b) = (flip(a.view(), self.flips[0])?, flip(b.view(), self.flips[1])?);
        for wanted in [self.by, Some(Algorithm::Own)] {
            let mut out = trial.blank(self.types[1], &shape, self.lie)?;
            let target = out.view_mut().transpose(last, last - usize::from(self.flips[2]))?;
            let used = op.run_by(trial.stream, a, b, target, wanted)?;
            trial.ensure(wanted.is_none_or(|wanted| wanted == used), || format!("it was run by {used}"));
            trial.holds_sums(&out, &want, k)?;
            if used == Algorithm::Own {
                break;
            }
        }
        Ok(())
    }
}

fn views(trial: &mut Trial, dtype: DType) -> Result<()> {
    let to = if dtype == Bf16 { F32 } else { dtype };
    let call = |sizes, lie, batches| Call { batches, fused: lie != Plain, ..Call::new([dtype, to], sizes, lie) };
    let calls = [
        // Several blocks of the CPU, and the largest tile of a GPU.
        call([270, 264, 136], Padded, [&[]; 3]),
        call([5, 9, 37], Scattered, [&[2, 1], &[3], &[2, 3]]),
        call([7, 16, 24], Plain, [&[2, 3], &[2, 1], &[2, 3]]),
        call([1, 16, 8], Plain, [&[5], &[], &[5]]),
        call([3, 3, 3], Scattered, [&[50]; 3]),
        call([9, 1, 5], Padded, [&[]; 3]),
        call([4, 8, 0], Padded, [&[]; 3]),
        call([0, 8, 8], Plain, [&[]; 3]),
        call([2, 8, 8], Plain, [&[0], &[1], &[0]]),
    ];
    calls.iter().try_for_each(|call| call.check(trial))
}

fn transposes(trial: &mut Trial) -> Result<()> {
    let kinds =
        [(Bf16, [72, 40, 88], [false, true]), (Bf16, [72, 40, 88], [true, false]), (F16, [67, 13, 45], [true; 2])];
    for (dtype, sizes, [a, b]) in kinds.into_iter().chain([(F32, [67, 13, 45], [true; 2])]) {
        for out in [false, true] {
            Call { flips: [a, b, out], fused: out, ..Call::new([dtype; 2], sizes, Padded) }.check(trial)?;
        }
    }
    Ok(())
}

fn library(trial: &mut Trial) -> Result<()> {
    let kinds = [[Bf16; 2], [F16, F32], [F32; 2]].into_iter().cycle();
    for (flips, types) in indices(&[2; 3]).map(|bits| [0, 1, 2].map(|i| bits[i] == 1)).zip(kinds) {
        let batches: [&[usize]; 3] = if flips[0] { [&[], &[3], &[3]] } else { [&[]; 3] };
        let by = Some(Algorithm::Library(0));
        let fused = !flips[2] && types[0] == types[1];
        Call { flips, batches, fused, by, ..Call::new(types, [72, 40, 88], Padded) }.check(trial)?;
    }
    // Each of its algorithms for a long sum, in a graph and directly, must give the same bits.
    let stream = trial.stream;
    let k = 8192;
    let a = trial.noise(F16, &[16, k], Plain, 1.0)?;
    let b = trial.noise(F16, &[k, 24], Plain, 1.0)?;
    for algorithm in (0..).map(Algorithm::Library) {
        trial.context(algorithm);
        let run = |out: &mut Tensor| Matmul::new().run_by(stream, a.view(), b.view(), out.into(), Some(algorithm));
        let mut replayed = Tensor::zeros(stream, F32, [16, 24])?;
        let mut direct = Tensor::zeros(stream, F32, [16, 24])?;
        stream.replay(&stream.capture(|| run(&mut replayed).map(drop))?)?;
        if run(&mut direct)? == Algorithm::Own {
            break;
        }
        let sum = |at: Vec<usize>| (0..k).map(|d| a.values[at[0] * k + d] * b.values[d * 24 + at[1]]).sum();
        let direct = direct.view().to_vec(stream)?;
        trial.close(&direct, &Vec::from_iter(indices(&[16, 24]).map(sum)), 1e-4);
        trial.identical(&replayed.view().to_vec(stream)?, &direct);
    }
    Ok(())
}

fn large(trial: &mut Trial) -> Result<()> {
    for (types, flips) in [([Bf16; 2], [false, true, false]), ([F16, F32], [true, false, true]), ([F32; 2], [false; 3])]
    {
        Call { flips, fused: true, batches: [&[2], &[], &[2]], ..Call::new(types, [520, 1032, 264], Plain) }
            .check(trial)?;
    }
    Call::new([F64; 2], [3, 5, 20_001], Plain).check(trial)
}

fn anything(trial: &mut Trial) -> Result<()> {
    let (outputs, k) = (trial.any_shape(3, 32), trial.random.size(600));
    let dtype = trial.random.pick(&REALS);
    let random = &mut trial.random;
    let count = [outputs[0].min(5)];
    let to = if dtype == F64 { F64 } else { random.pick(&[dtype, F32]) };
    let k = k.next_multiple_of(random.pick(&[1, 8]));
    let batches = [random.pick(&[&count[..], &[]]), random.pick(&[&count[..], &[1]]), &count];
    let [a, b, out, fused] = [(); 4].map(|()| random.below(2) == 0);
    let call = Call::new([dtype, to], [outputs[1].min(2000), outputs[2].min(2000), k], random.pick(&Lie::ALL));
    Call { batches, flips: [a, b, out], fused, ..call }.check(trial)
}

fn nans(trial: &mut Trial) -> Result<()> {
    let call = Call { fused: true, ..Call::new([F16; 2], [20, 24, 40], Padded) };
    let (mut a, mut b) = (vec![0.5; 20 * 40], vec![-0.25; 40 * 24]);
    (a[3 * 40 + 39], a[19 * 40], b[7]) = (f64::NAN, f64::NEG_INFINITY, f64::NAN);
    let a = trial.array(F16, &[20, 40], Padded, &a)?;
    let b = trial.array(F16, &[40, 24], Padded, &b)?;
    call.check_with(trial, &a, &b)
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let b = trial.noise(Bf16, &[8, 16], Plain, 1.0)?;
    let a = Far::new(stream, &[0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0])?;
    let mut out = Far::new(stream, &[0.0; 16])?;
    Matmul::new().run(stream, a.view()?, b.view(), out.view_mut()?)?;
    trial.identical(&out.last(stream)?, &Vec::from_iter(b.values[16..32].iter().map(|&b| 2.0 * b as f32)));
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (a, b, mut out) = (zeros(F32, &[2, 3])?, zeros(F32, &[3, 4])?, zeros(F32, &[2, 4])?);
    for shape in [&[4, 3][..], &[3], &[1, 4], &[3, 1], &[2, 3, 4]] {
        trial.refused(Matmul::new().run(stream, &a, &zeros(F32, shape)?, &mut out), "does not give [2, 4]");
    }
    trial.refused(Matmul::new().run(stream, &a, &zeros(F16, &[3, 4])?, &mut out), "b is f16, but a is f32");
    trial.refused(Matmul::new().run(stream, &a, &b, &mut zeros(F16, &[2, 4])?), "out is f16");
    trial.refused(Matmul::new().run(stream, &zeros(DType::I32, &[2, 3])?, &b, &mut out), "a is i32");
    trial.refused(Matmul::new().bias(&a).run(stream, &a, &b, &mut out), "the bias is [2, 3], not [4]");
    trial.refused(Matmul::new().run(stream, zeros(F32, &[])?.view().broadcast([2, 1 << 30])?, &b, &mut out), "2^30");
    trial.refuses_the_host(&[3, 4], |b| Matmul::new().run(stream, &a, b, &mut out))
}

/// A stream that has used the library can end while another captures, and the next one takes over its handle.
fn beside_a_capture(trial: &mut Trial) -> Result<()> {
    const LEN: usize = 64;
    let stream = trial.stream;
    let ones = Tensor::from_f32(stream, Bf16, &[1.0; LEN * LEN], [LEN, LEN])?;
    stream.synchronize()?;
    for _ in 0..2 {
        let other = stream.device().stream()?;
        let mut product = Tensor::zeros(&other, Bf16, [LEN, LEN])?;
        Matmul::new().run(&other, &ones, &ones, &mut product)?;
        other.synchronize()?;
        let mut copied = Tensor::zeros(stream, Bf16, [LEN, LEN])?;
        let graph = stream.capture(|| {
            drop(other);
            crate::copy(stream, &product, &mut copied)
        })?;
        stream.replay(&graph)?;
        trial.identical(&copied.view().to_f32_vec(stream)?, &[LEN as f32; LEN * LEN]);
    }
    Ok(())
}

//! The comparisons of a running case.

use std::fmt::Display;

use super::{Fenced, Outcome, Placement, Random};
use crate::cpu::Cpu;
use crate::stream::Queue;
use crate::{DType, Device, Result, Stream, Tensor, ViewMut};

/// A case's stream, random numbers and findings. A case that compares nothing fails.
pub(crate) struct Trial<'a> {
    pub stream: &'a Stream,
    pub random: Random,
    context: String,
    comparisons: usize,
    worst: f64,
    failure: Option<String>,
}

/// ‖got − want‖ / ‖want‖, and infinite if either holds a NaN or their lengths differ.
pub(crate) fn relative_error(got: &[f32], want: &[f64]) -> f64 {
    let distance: f64 = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    let error = if distance == 0.0 { 0.0 } else { (distance / want.iter().map(|w| w * w).sum::<f64>()).sqrt() };
    if error.is_nan() || got.len() != want.len() { f64::INFINITY } else { error }
}

/// The numerical contract of the ops other than the matmul, when values are rounded to each of these types.
pub(crate) fn bound(dtypes: &[DType]) -> f64 {
    let of = |dtype: &DType| match dtype {
        DType::Bf16 => 5e-3,
        DType::F16 => 1e-3,
        _ => 1e-5,
    };
    dtypes.iter().map(of).fold(0.0, f64::max)
}

impl<'a> Trial<'a> {
    pub(super) fn new(stream: &'a Stream, random: Random) -> Self {
        Self { stream, random, context: String::new(), comparisons: 0, worst: 0.0, failure: None }
    }

    pub(super) fn outcome(self) -> Outcome {
        match self.failure {
            Some(failure) => Outcome::Failed(failure),
            None if self.comparisons == 0 => Outcome::Failed("compared nothing".to_owned()),
            None => Outcome::Passed { error: self.worst },
        }
    }

    /// Another stream like this one, which is the CPU's, with so many threads however few cores there are.
    pub fn with_threads(&self, threads: usize) -> Result<Stream> {
        let (Queue::Cpu(cpu), mut stream) = (&self.stream.queue, self.stream.device().stream()?) else {
            unreachable!("the case needs the CPU")
        };
        stream.queue = Queue::Cpu(Cpu::with(cpu.isa, threads));
        Ok(stream)
    }

    /// Says what the following comparisons are of, for the message of one that fails.
    pub fn context(&mut self, context: impl Display) {
        self.context = format!("{context}: ");
    }

    pub fn ensure(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        self.comparisons += 1;
        if !holds && self.failure.is_none() {
            self.fail(otherwise());
        }
    }

    #[cold]
    fn fail(&mut self, why: String) {
        self.failure = Some(format!("{}{why}", self.context));
    }

    pub fn close(&mut self, got: &[f32], want: &[f64], bound: f64) {
        let error = relative_error(got, want);
        self.worst = self.worst.max(error);
        self.ensure(error <= bound, || format!("the error is {error:.2e}, over {bound:.1e}"));
    }

    /// Of rows of `len`, those that are `spoiled` hold a NaN or an infinity, and the others are close.
    pub fn confined(&mut self, got: &[f32], want: &[f64], len: usize, spoiled: impl Fn(usize) -> bool, bound: f64) {
        let (mut clean, mut wanted) = (Vec::new(), Vec::new());
        for (row, (got, want)) in got.chunks(len).zip(want.chunks(len)).enumerate() {
            if spoiled(row) {
                self.ensure(got.iter().any(|value| !value.is_finite()), || format!("row {row} lost its NaN"));
            } else {
                clean.extend(got);
                wanted.extend(want);
            }
        }
        self.close(&clean, &wanted, bound);
    }

    /// The same bits, and no NaN.
    pub fn identical(&mut self, got: &[f32], want: &[f32]) {
        self.ensure(got.len() == want.len(), || format!("{} values for {}", got.len(), want.len()));
        let wrong = got.iter().zip(want).enumerate().find(|(_, (a, b))| a.to_bits() != b.to_bits() || a.is_nan());
        self.ensure(wrong.is_none(), || format!("(index, (got, wanted)) is {wrong:?}"));
    }

    /// The same indices.
    pub fn equal(&mut self, got: &[u32], want: &[u32]) {
        let wrong = || got.iter().zip(want).enumerate().find(|(_, (a, b))| a != b);
        self.ensure(got == want, || format!("of {} indices, (place, (got, wanted)) is {:?}", got.len(), wrong()));
    }

    /// An error whose message holds `cause`.
    pub fn refused<T>(&mut self, result: Result<T>, cause: &str) {
        let message = result.err().map(|error| error.to_string());
        self.ensure(message.as_ref().is_some_and(|m| m.contains(cause)), || {
            format!("wanted `{cause}`, got {message:?}")
        });
    }

    /// On a GPU, `call` refuses an f32 operand of this shape that is on the host.
    pub fn refuses_the_host(&mut self, shape: &[usize], call: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        if *self.stream.device() != Device::cpu() {
            self.refused(call(&Tensor::zeros(&Device::cpu().stream()?, DType::F32, shape)?), "is on cpu");
        }
        Ok(())
    }

    /// Gaussian values that `dtype` holds exactly, and an input of them.
    pub fn gaussian(&mut self, dtype: DType, shape: &[usize], placement: Placement) -> Result<(Vec<f32>, Fenced)> {
        let values = self.random.gaussian(shape.iter().product(), dtype);
        let input = self.input(dtype, shape, placement, &values)?;
        Ok((values, input))
    }

    /// These values, with NaN on every side.
    pub fn input(&self, dtype: DType, shape: &[usize], placement: Placement, values: &[f32]) -> Result<Fenced> {
        Fenced::new(self.stream, dtype, shape, placement, values, f32::NAN)
    }

    /// NaNs between guard zones.
    pub fn output(&self, dtype: DType, shape: &[usize], placement: Placement) -> Result<Fenced> {
        self.in_place(dtype, shape, placement, &vec![f32::NAN; shape.iter().product()])
    }

    /// These values between guard zones.
    pub fn in_place(&self, dtype: DType, shape: &[usize], placement: Placement, values: &[f32]) -> Result<Fenced> {
        Fenced::new(self.stream, dtype, shape, placement, values, -1984.0)
    }

    /// What `call` writes to an output. It is called twice, and must write the same bits.
    pub fn twice(
        &mut self,
        output: (DType, &[usize], Placement),
        mut call: impl FnMut(ViewMut) -> Result<()>,
    ) -> Result<Vec<f32>> {
        self.twice_dyn(output, &mut call)
    }

    /// One copy of this serves all cases.
    fn twice_dyn(
        &mut self,
        (dtype, shape, placement): (DType, &[usize], Placement),
        call: &mut dyn FnMut(ViewMut) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let mut first = self.output(dtype, shape, placement)?;
        let mut second = self.output(dtype, shape, placement)?;
        call(first.view_mut())?;
        call(second.view_mut())?;
        let (first, second) = (self.read(&first)?, self.read(&second)?);
        let same = first.iter().zip(&second).all(|(a, b)| a.to_bits() == b.to_bits());
        self.ensure(same, || "two calls gave different bits".to_owned());
        Ok(first)
    }

    /// The elements of an output, once its guard zones have been checked.
    pub fn read(&mut self, output: &Fenced) -> Result<Vec<f32>> {
        let (values, intact) = output.read(self.stream)?;
        self.ensure(intact, || "something was written outside the output".to_owned());
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::testing::Case;

    fn fails(body: impl Fn(&mut Trial) + Send + Sync + 'static) -> bool {
        let case = Case::new("planted", move |trial| {
            body(trial);
            Ok(())
        });
        matches!(case.run(&Device::cpu()), Outcome::Failed(_))
    }

    #[test]
    fn no_comparison_lets_a_nan_pass() {
        assert!(!fails(|trial| trial.close(&[1.0], &[1.0], 1e-3)));
        assert!(fails(|trial| trial.close(&[f32::NAN], &[1.0], 1e-3)));
        assert!(fails(|trial| trial.close(&[1.0], &[f64::NAN], 1e-3)));
        assert!(fails(|trial| trial.close(&[], &[1.0], 1e-3)));
        assert!(fails(|trial| trial.identical(&[f32::NAN], &[f32::NAN])));
        assert!(fails(|trial| trial.confined(&[f32::NAN; 2], &[1.0; 2], 1, |row| row == 0, 1e-3)));
        assert!(fails(|trial| trial.confined(&[1.0; 2], &[1.0; 2], 1, |row| row == 0, 1e-3)));
        assert!(fails(|_| ()));
    }

    #[test]
    fn a_write_beside_the_output_is_seen() {
        assert!(fails(|trial| {
            let mut output = trial.output(DType::F32, &[2, 3], Placement::Padded).unwrap();
            output.tensor.view_mut().select(0, 0).unwrap().copy_from_f32(trial.stream, &[0.0]).unwrap();
            trial.read(&output).unwrap();
        }));
    }
}

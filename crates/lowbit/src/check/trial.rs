//! The comparisons of a running case.

use std::fmt::Display;

use super::{Fenced, Outcome, Placement, Random};
use crate::{DType, Result, Stream};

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

impl<'a> Trial<'a> {
    pub(super) fn new(stream: &'a Stream, name: &str) -> Self {
        Self { stream, random: Random::named(name), context: String::new(), comparisons: 0, worst: 0.0, failure: None }
    }

    pub(super) fn outcome(self) -> Outcome {
        match self.failure {
            Some(failure) => Outcome::Failed(failure),
            None if self.comparisons == 0 => Outcome::Failed("compared nothing".to_owned()),
            None => Outcome::Passed { error: self.worst },
        }
    }

    /// Says what the following comparisons are of, for the message of one that fails.
    pub fn context(&mut self, context: impl Display) {
        self.context = format!("{context}: ");
    }

    pub fn ensure(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        self.comparisons += 1;
        if !holds && self.failure.is_none() {
            self.failure = Some(format!("{}{}", self.context, otherwise()));
        }
    }

    pub fn close(&mut self, got: &[f32], want: &[f64], bound: f64) {
        let error = relative_error(got, want);
        self.worst = self.worst.max(error);
        self.ensure(error <= bound, || format!("the error is {error:.2e}, over {bound:.1e}"));
    }

    /// The same bits, and no NaN.
    pub fn identical(&mut self, got: &[f32], want: &[f32]) {
        self.ensure(got.len() == want.len(), || format!("{} values for {}", got.len(), want.len()));
        let wrong = got.iter().zip(want).enumerate().find(|(_, (a, b))| a.to_bits() != b.to_bits() || a.is_nan());
        self.ensure(wrong.is_none(), || format!("(index, (got, wanted)) is {wrong:?}"));
    }

    /// An error whose message holds `cause`.
    pub fn refused<T>(&mut self, result: Result<T>, cause: &str) {
        let message = result.err().map(|error| error.to_string());
        self.ensure(message.as_ref().is_some_and(|m| m.contains(cause)), || {
            format!("wanted `{cause}`, got {message:?}")
        });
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
    use crate::check::Case;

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

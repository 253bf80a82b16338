//! What a benchmark is asked for, and what it reports.

use std::ops::ControlFlow;

use super::{bound, sampled_rows_error};
use crate::{Activations, DType, DeviceKind, Format, Result, Stream, View};

/// The columns of an output that are held against a reference for single elements.
const SAMPLED_COLUMNS: usize = 256;

/// Narrows or changes a suite's cases. An empty list leaves the suite's own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The weights' formats.
    pub formats: Vec<Format>,
    /// The numbers of tokens.
    pub tokens: Vec<usize>,
    /// The weights' shapes, as `[N, K]`.
    pub shapes: Vec<[usize; 2]>,
    /// The type of a matmul's activations and output, in place of bf16.
    pub dtype: Option<DType>,
    /// The kind of activations.
    pub activations: Activations,
    /// Whether a `Linear` asks for [exact weights](crate::Linear::exact_weights).
    pub exact_weights: bool,
    /// Whether to time every tiling that could serve a case, after the built-in choice.
    pub tilings: bool,
}

impl Options {
    pub(crate) fn dtype(&self) -> DType {
        self.dtype.unwrap_or(DType::Bf16)
    }
}

/// One timed case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The op's name.
    pub op: &'static str,
    /// The format of the weight, or of the keys and values.
    pub format: Format,
    /// What the activations were rounded to.
    pub activations: Activations,
    /// M, N and K. For attention they are the queries, the keys and the head size.
    pub shape: [usize; 3],
    /// The GPU kernel and its tiling.
    pub tiling: Option<String>,
    /// The time of a call.
    pub seconds: f64,
    /// The relative error against f64.
    pub error: f64,
    /// The largest error that the numerical contract allows.
    pub bound: f64,
    /// The bytes that a call must move.
    pub bytes: f64,
    /// Its multiplications and additions.
    pub operations: f64,
}

impl Measurement {
    /// Whether the result is right, so that the time means something.
    pub fn is_within_bound(&self) -> bool {
        self.error <= self.bound
    }
}

/// Takes each case as it ends, and says whether to go on.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Measurement) -> ControlFlow<()>;

/// The caller's choice, or else the suite's own.
pub(crate) fn or<'a, T>(chosen: &'a [T], default: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { default } else { chosen }
}

/// One size for the CPU and another for a GPU.
pub(crate) fn by_device<T>(stream: &Stream, cpu: T, gpu: T) -> T {
    if stream.device().kind() == DeviceKind::Cpu { cpu } else { gpu }
}

/// A timed case, before it is checked.
pub(crate) struct Timed {
    pub op: &'static str,
    pub dtype: DType,
    pub shape: [usize; 3],
    pub seconds: f64,
    /// Of the type `dtype`, that a call must move.
    pub elements: usize,
    pub operations: usize,
}

impl Timed {
    /// Holds the matrix `out` against a reference for its elements, reports the case, and says whether to go on.
    pub fn report(
        self,
        (stream, report): (&Stream, Report),
        out: View,
        reference: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<bool> {
        Ok(report(self.check(stream, out, reference)?).is_continue())
    }

    pub fn check(
        self,
        stream: &Stream,
        out: View,
        reference: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<Measurement> {
        let columns = out.shape()[1].min(SAMPLED_COLUMNS);
        let row = |row| (0..columns).map(|column| reference(row, column)).collect();
        let error = sampled_rows_error(stream, out.narrow(1, 0..columns)?, &row)?;
        let bound = bound(&[self.dtype, out.dtype()]);
        Ok(Measurement { bound, ..self.with_error(error)? })
    }

    /// For a case that has found its own error, in an output of its type.
    pub fn with_error(self, error: f64) -> Result<Measurement> {
        let Self { op, dtype, shape, seconds, elements, operations } = self;
        Ok(Measurement {
            op,
            format: dtype.name().parse::<Format>()?,
            activations: Activations::Native,
            shape,
            tiling: None,
            seconds,
            error,
            bound: bound(&[dtype]),
            bytes: (elements * dtype.size()) as f64,
            operations: operations as f64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Tensor};

    #[test]
    fn a_wrong_or_missing_result_is_over_its_bound() {
        let stream = Device::cpu().stream().unwrap();
        let passes = |value: f32| {
            let out = Tensor::from_slice(&stream, &[1.0, 1.0, 1.0, value], [2, 2]).unwrap();
            let timed =
                Timed { op: "ones", dtype: DType::F32, shape: [2, 2, 0], seconds: 1.0, elements: 4, operations: 4 };
            timed.check(&stream, out.view(), |_, _| 1.0).unwrap().is_within_bound()
        };
        assert_eq!([1.0, 1.000_001, 1.001, f32::NAN].map(passes), [true, true, false, false]);
    }
}

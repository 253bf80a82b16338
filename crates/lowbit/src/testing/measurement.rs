//! What a benchmark is asked for, and what it reports.

use std::ops::ControlFlow;

use super::sampled_rows_error;
use crate::{Activations, DType, DeviceKind, Format, Result, Stream, View};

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
    /// The type of a product's activations and output, in place of bf16.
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
    /// The bytes that a call must move.
    pub bytes: f64,
    /// Its multiplications and additions.
    pub operations: f64,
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
        let Self { op, dtype, shape, seconds, elements, operations } = self;
        let columns = out.shape()[1].min(256);
        let row = |row| (0..columns).map(|column| reference(row, column)).collect();
        let error = sampled_rows_error(stream, out.narrow(1, 0..columns)?, row)?;
        let (format, activations) = (dtype.name().parse::<Format>()?, Activations::Native);
        let (bytes, operations) = ((elements * dtype.size()) as f64, operations as f64);
        Ok(Measurement { op, format, activations, shape, tiling: None, seconds, error, bytes, operations })
    }
}

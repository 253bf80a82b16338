//! Benchmarks of the ops, with the limits of the device to hold them against.

use std::ops::ControlFlow;

pub use super::limits::Limits;
pub use super::tune::{tune, tune_matmul, tunings_path};
use crate::error::require;
use crate::testing::Report;
pub use crate::testing::{Measurement, Options};
use crate::{DeviceKind, Error, Format, Result, Stream, ops};

/// A set of cases.
#[derive(Clone, Copy)]
pub struct Suite {
    /// What a user calls it.
    pub name: &'static str,
    /// Whether it heeds [`Options::formats`].
    pub has_formats: bool,
    /// Whether it heeds [`Options::shapes`].
    pub has_shapes: bool,
    run: Cases,
}

type Cases = fn(&Stream, &Options, Report) -> Result<()>;

impl Suite {
    const fn plain(name: &'static str, run: Cases) -> Self {
        Self { name, has_formats: false, has_shapes: false, run }
    }

    const fn of_weights(name: &'static str, run: Cases) -> Self {
        Self { name, has_formats: true, has_shapes: true, run }
    }
}

pub(super) const LINEAR: Suite = Suite::of_weights("linear", ops::linear::bench::linear);

/// All suites.
pub const SUITES: &[Suite] = &[
    LINEAR,
    Suite::of_weights("formats", ops::linear::bench::formats),
    Suite::of_weights("fp8", ops::linear::bench::fp8),
    Suite::of_weights("mxfp4", ops::linear::bench::mxfp4),
    Suite::of_weights("paroquant", ops::linear::bench::paroquant),
    Suite::of_weights("experts", ops::moe::experts::bench::experts),
    Suite { has_formats: true, ..Suite::plain("attention", ops::attention::flash::bench::attention) },
    Suite::plain("recurrent", ops::attention::delta::bench::recurrent),
    Suite::plain("rows", ops::softmax::bench::rows),
    Suite::plain("elementwise", ops::tensor::elementwise::bench::elementwise),
    Suite::plain("optim", ops::train::bench::optim),
    Suite { has_shapes: true, ..Suite::plain("matmul", ops::tensor::matmul::bench::matmul) },
    Suite::plain("conv", ops::tensor::conv::bench::conv),
];

impl Measurement {
    /// The format's name, or for a rotated weight that of its kind of checkpoint, such as `paro4`, or a cache's `fp8`.
    pub fn format_name(&self) -> &'static str {
        match (self.op, self.format) {
            (ops::linear::bench::ROTATED, Format::Int4) => "paro4",
            (ops::linear::bench::ROTATED, Format::Int5) => "paro5",
            (ops::linear::bench::ROTATED, Format::Mxfp4) => "paro_mxfp4",
            (op, _) if op.ends_with(ops::attention::flash::bench::FP8_SUFFIX) => "fp8",
            (_, format) => format.name(),
        }
    }
}

/// Runs a suite, and reports each case as it ends. An error from `report` ends the suite.
pub fn run<E: From<Error>>(
    stream: &Stream,
    suite: &Suite,
    options: &Options,
    mut report: impl FnMut(Measurement) -> Result<(), E>,
) -> Result<(), E> {
    require_hardware(stream)?;
    require_floats(options)?;
    let mut outcome = Ok(());
    (suite.run)(stream, options, &mut |case| {
        outcome = report(case);
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    outcome
}

pub(super) fn require_floats(options: &Options) -> Result<()> {
    require!(options.dtype().is_float(), DType, "bench", "activations are f32, f16 or bf16, not {}", options.dtype());
    Ok(())
}

pub(super) fn require_hardware(stream: &Stream) -> Result<()> {
    match stream.device().kind() {
        DeviceKind::Simulator => Err(stream.device().unsupported("benchmarks: its speed means nothing")),
        _ => Ok(()),
    }
}

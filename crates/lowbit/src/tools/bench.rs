//! Benchmarks of the ops, with the limits of the device to hold them against.
//!
//! On a GPU a figure is the median replay of a graph of many calls, over their number. The calls go round enough copies
//! of the weight that none is found in a cache, each waits for the one before it, and the data is random. Every result
//! is checked against f64.

use std::ops::ControlFlow;
use std::time::Duration;

pub use super::limits::Limits;
pub use super::tune::{tune, tune_matmul, tunings_path};
pub(crate) use crate::testing::accuracy::{poison, sampled_error, sampled_rows_error};
pub(crate) use crate::testing::measurement::{Noise, Timed, by_device};
use rayon::prelude::*;

use crate::error::require;
use crate::{Activations, DType, DeviceKind, Error, Format, Result, Stream, ops};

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
    Suite::of_weights("mxfp4", ops::linear::bench::mxfp4),
    Suite::of_weights("paroquant", ops::linear::bench::paroquant),
    Suite::of_weights("experts", ops::moe::experts::bench::experts),
    Suite { has_formats: true, ..Suite::plain("attention", ops::attention::flash::bench::attention) },
    Suite::plain("rows", ops::softmax::bench::rows),
    Suite::plain("elementwise", ops::tensor::elementwise::bench::elementwise),
    Suite::plain("optim", ops::train::bench::optim),
    Suite { has_shapes: true, ..Suite::plain("matmul", ops::tensor::matmul::bench::matmul) },
    Suite::plain("conv", ops::tensor::conv::bench::conv),
];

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

impl Measurement {
    /// The format's name, or for a rotated weight that of its kind of checkpoint, such as `paro4`.
    pub fn format_name(&self) -> &'static str {
        match (self.op, self.format) {
            (ops::linear::bench::ROTATED, Format::Int4) => "paro4",
            (ops::linear::bench::ROTATED, Format::Int5) => "paro5",
            (ops::linear::bench::ROTATED, Format::Mxfp4) => "paro_mxfp4",
            (_, format) => format.name(),
        }
    }
}

/// Takes each case as it ends, and says whether to go on.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Measurement) -> ControlFlow<()>;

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

/// The caller's choice, or else the suite's own.
pub(crate) fn or<'a, T>(chosen: &'a [T], default: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { default } else { chosen }
}

/// Makes each case's call once on a GPU, on all the host's cores, so that their kernels compile side by side.
pub(crate) fn on_all_cores<T: Sync>(
    stream: &Stream,
    cases: &[T],
    call: impl Fn(&Stream, &T) -> Result<()> + Sync,
) -> Result<()> {
    let device = stream.device();
    stream.synchronize()?;
    cases.par_iter().filter(|_| device.kind() != DeviceKind::Cpu).try_for_each(|case| {
        let stream = device.stream()?;
        call(&stream, case)?;
        stream.synchronize()
    })
}

/// The bytes that calls must go round so that no cache holds them.
pub(crate) const COLD_BYTES: usize = 200 << 20;

/// The seconds of a call. `call` is given the number of the copy to use, below `copies`.
pub(crate) fn time(stream: &Stream, copies: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let timed = |work: &mut dyn FnMut() -> Result<()>, rounds: usize| -> Result<f64> {
        let mut events = Vec::new();
        for _ in 0..=rounds {
            work()?;
            events.push(stream.record()?);
        }
        let mut times = events.windows(2).map(|pair| pair[1].elapsed_since(&pair[0])).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[rounds / 2].as_secs_f64())
    };
    let once = timed(&mut || call(0), 1)?.max(1e-7);
    if stream.device().kind() == DeviceKind::Cpu {
        let mut turns = (0..copies).cycle();
        return timed(&mut || call(turns.next().unwrap_or(0)), ((0.2 / once) as usize).clamp(3, 1000));
    }
    let calls = ((1.5e-3 / once) as usize).max(1).next_multiple_of(copies);
    let graph = stream.capture(|| (0..calls).try_for_each(|i| call(i % copies)))?;
    // A pause in proportion to the work, so that one case's power draw does not slow the next.
    std::thread::sleep(Duration::from_secs_f64((once * 500.0).min(0.1)));
    Ok(timed(&mut || stream.replay(&graph), 11)? / calls as f64)
}

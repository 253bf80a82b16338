//! `bench --report`: a short check and benchmark, as Markdown for a bug report.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use lowbit::bench::{self, Limits, Measurement, Options, SUITES};
use lowbit::check::{self, Case};
use lowbit::{Activations, DType, Format, Stream};

use super::bench::as_failure;
use super::check::{Tally, default_jobs, run_cases};
use crate::args::heading;

/// The kernels that the runner spends its time in.
const CHECKED: [&str; 16] = [
    "linear/q4_k/f16",
    "linear/q4_k/bf16",
    "linear/q4_k/int8",
    "linear/q6_k/exact",
    "linear/iq2_xxs/f16",
    "merged/gated",
    "experts/q4_k/f16",
    "attention/prefill/f16",
    "attention/decode/f16",
    "attention/paged",
    "cache-write/fused/f16",
    "delta-rule/f16",
    "norm/rms/f16",
    "embedding/q4_k",
    "router/f16",
    "sample/f32",
];

/// Each suite with its formats, its kind of activations and its numbers of tokens.
const TIMED: [(&str, &[Format], Activations, &[usize]); 6] = [
    ("linear", &[Format::Q4K, Format::Q6K, Format::Q8_0], Activations::Native, &[1, 16, 512]),
    ("linear", &[Format::Q4K], Activations::Int8, &[1, 16, 512]),
    ("experts", &[Format::Q4K], Activations::Auto, &[1, 512]),
    ("attention", &[Format::F16], Activations::Auto, &[1, 2048]),
    ("recurrent", &[], Activations::Auto, &[512]),
    ("rows", &[], Activations::Auto, &[2048]),
];
/// The up projection of Llama-3-8B.
const LINEAR_SHAPE: [usize; 2] = [14336, 4096];

const TABLE_HEAD: &str = "\
| op | format | activations | M × N × K | µs | GB/s | Top/s | of the limit | tiling |
| --- | --- | --- | --- | --: | --: | --: | --: | --- |";

/// It prints each part as it ends, so that a crash leaves what came before.
pub fn run(stream: &Stream) -> Result<()> {
    let mut out = io::stdout();
    let device = stream.device();
    let limits = Limits::measure(stream)?;
    writeln!(out, "### lowbit report\n\n- {}", heading(device))?;
    if let Some(memory) = device.memory()? {
        let [free, total] = [memory.free, memory.total].map(|bytes| bytes as f64 / f64::from(1 << 30));
        writeln!(out, "- Memory: {free:.1} of {total:.1} GiB free")?;
    }
    writeln!(out, "- Measured limits: {:.0} GB/s, {:.2} Top/s", limits.bandwidth / 1e9, limits.rate / 1e12)?;

    let cases = checked_cases();
    let runs = cases.iter().map(|case| (case, 0));
    let Tally { passed, skipped, failed } = run_cases(device, runs, default_jobs(device)?, |_| Ok(()))?;
    writeln!(out, "- Check: {passed} passed, {} failed, {skipped} skipped\n\n{TABLE_HEAD}", failed.len())?;

    let mut failures = Vec::from_iter(failed.iter().map(|(name, cause)| format!("{name}: {cause}")));
    for (name, formats, activations, tokens) in TIMED {
        let suite = SUITES.iter().find(|suite| suite.name == name).expect("a test finds each");
        let mut options = Options::default();
        options.formats = formats.into();
        options.activations = activations;
        options.tokens = tokens.into();
        options.dtype = Some(DType::F16);
        options.shapes.extend((name == "linear").then_some(LINEAR_SHAPE));
        let outcome = bench::run(stream, suite, &options, |case| -> Result<()> {
            failures.extend((!case.is_within_bound()).then(|| as_failure(&case)));
            Ok(writeln!(out, "{}", row(&case, &limits))?)
        });
        match outcome {
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(error) => failures.push(format!("bench {name}: {error:#}")),
            Ok(()) => {}
        }
    }
    if !failures.is_empty() {
        // Indented, so that nothing in a compiler's message can end the block.
        writeln!(out, "\nFailures:\n\n    {}", failures.join("\n").replace('\n', "\n    "))?;
    }
    ensure!(failures.is_empty(), "the report lists failures on {device}");
    Ok(())
}

fn checked_cases() -> Vec<Case> {
    check::cases().into_iter().filter(|case| CHECKED.contains(&case.name())).collect()
}

fn row(case: &Measurement, limits: &Limits) -> String {
    let [m, n, k] = case.shape;
    let cells = [
        case.op.into(),
        case.format_name().into(),
        case.activations.to_string(),
        format!("{m} × {n} × {k}"),
        format!("{:.1}", case.seconds * 1e6),
        format!("{:.0}", case.bytes / case.seconds / 1e9),
        format!("{:.2}", case.operations / case.seconds / 1e12),
        if case.is_within_bound() { format!("{:.0} %", 100.0 * limits.share(case)) } else { "**wrong**".into() },
        case.tiling.clone().unwrap_or_default(),
    ];
    format!("| {} |", cells.join(" | "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_and_suite_exists() {
        assert_eq!(checked_cases().len(), CHECKED.len());
        assert!(TIMED.iter().all(|(name, ..)| SUITES.iter().any(|suite| suite.name == *name)));
    }
}

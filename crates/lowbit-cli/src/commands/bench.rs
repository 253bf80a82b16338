use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use lowbit::bench::{self, Limits, Measurement, Options, SUITES};
use lowbit::{Activations, DType, DeviceKind, Format};
use serde_json::json;

use super::bench_model::{self, ModelArgs};
use super::bench_report;
use crate::args::{FLOATS, StreamArgs, dtype, heading};

/// The suite that is the runner's and not the library's.
const MODEL: &str = "model";

/// Time the kernels, and hold each time against the device's measured limits
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SUITE", help = suites_help())]
    suites: Vec<String>,
    #[command(flatten)]
    cases: CaseArgs,
    /// Multiply by the weights' exact values, as a model's output layer does
    #[arg(long)]
    exact_weights: bool,
    /// Also time the tilings that were not chosen
    #[arg(long)]
    tilings: bool,
    #[command(flatten)]
    model: ModelArgs,
    /// Print a JSON object for each case
    #[arg(long)]
    json: bool,
    /// Run a short check and benchmark, and print Markdown for a bug report
    #[arg(long, conflicts_with_all = ["suites", "CaseArgs", "exact_weights", "tilings", "ModelArgs", "json"])]
    report: bool,
    #[command(flatten)]
    device: StreamArgs,
}

#[derive(clap::Args)]
pub struct CaseArgs {
    /// Weight formats, in place of a suite's own; the suite paroquant rotates int4, int5 or mxfp4
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    format: Vec<Format>,
    /// Numbers of tokens, in place of a suite's own
    #[arg(long, value_name = "M", value_delimiter = ',', value_parser = size)]
    tokens: Vec<usize>,
    /// Weight shapes, in place of a suite's own
    #[arg(long, value_name = "NxK", value_delimiter = ',', value_parser = shape)]
    shape: Vec<[usize; 2]>,
    /// The type of a matmul's activations [default: bf16, and for a model as in run]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = dtype(FLOATS))]
    dtype: Option<DType>,
    /// What a matmul rounds its activations to: auto, native, int8, int8_group, int8_token, fp8, fp8_token, mxfp4 or int8_hadamard
    #[arg(long, value_name = "KIND", default_value = "auto")]
    activations: Activations,
}

impl CaseArgs {
    pub fn options(self) -> Options {
        let mut options = Options::default();
        options.formats = self.format;
        options.tokens = self.tokens;
        options.shapes = self.shape;
        options.dtype = self.dtype;
        options.activations = self.activations;
        options
    }
}

fn suite_names() -> String {
    Vec::from_iter(SUITES.iter().map(|suite| suite.name).chain([MODEL])).join(", ")
}

fn suites_help() -> String {
    format!("The suites to run: {}. A MODEL may follow the last. [default: all but model]", suite_names())
}

fn size(text: &str) -> Result<usize> {
    let size = text.trim().parse()?;
    ensure!((1..=1 << 20).contains(&size), "a size is from 1 to {}", 1 << 20);
    Ok(size)
}

fn shape(text: &str) -> Result<[usize; 2]> {
    let (n, k) = text.split_once(['x', 'X', '×']).context("a shape is written as 14336x4096")?;
    Ok([size(n)?, size(k)?])
}

pub fn run(args: Args) -> Result<()> {
    if args.report {
        return bench_report::run(&args.device.open()?);
    }
    let mut suites = if args.suites.is_empty() { SUITES.to_vec() } else { Vec::new() };
    let (mut has_model, mut model) = (false, None);
    for name in &args.suites {
        match SUITES.iter().find(|suite| suite.name.eq_ignore_ascii_case(name)) {
            Some(&suite) => suites.push(suite),
            None if name.eq_ignore_ascii_case(MODEL) => has_model = true,
            None if has_model && model.is_none() => model = Some(name.as_str()),
            None => {
                let message = format!("there is no suite {name:?}; the suites are {}\n", suite_names());
                clap::Error::raw(clap::error::ErrorKind::InvalidValue, message).exit()
            }
        }
    }
    let CaseArgs { format, shape, .. } = &args.cases;
    ensure!(has_model || !args.model.is_used(), "--layers, --sequences and --temp are for the suite {MODEL}");
    ensure!(format.is_empty() || suites.iter().any(|suite| suite.has_formats), "no suite of these takes --format");
    ensure!(shape.is_empty() || suites.iter().any(|suite| suite.has_shapes), "no suite of these takes --shape");
    let stream = args.device.open()?;
    let limits = Limits::measure(&stream)?;
    let [bandwidth, rate] = [limits.bandwidth, limits.rate].map(|per_second| per_second / 1e9);
    let on_cpu = stream.device().kind() == DeviceKind::Cpu;
    let threads = if on_cpu { format!(" (threads: {})", stream.threads()) } else { String::new() };
    let preamble = format!("{}\nlimits: {bandwidth:.0} GB/s, {rate:.0} Gop/s{threads}", heading(stream.device()));
    if args.json {
        writeln!(io::stderr(), "{preamble}")?;
    } else if suites.is_empty() {
        writeln!(io::stdout(), "{preamble}")?;
    } else {
        let titles = ["op", "format", "activations", "M", "N", "K", "µs", "GB/s", "Gop/s", "limit", "error", "tiling"];
        writeln!(io::stdout(), "{preamble}\n{}", row(titles.map(String::from)))?;
    }

    let mut options = args.cases.options();
    options.exact_weights = args.exact_weights;
    options.tilings = args.tilings;
    let mut failed = Vec::new();
    for suite in &suites {
        bench::run(&stream, suite, &options, |case| -> Result<()> {
            let line = if args.json { as_json(&case, &limits) } else { as_text(&case, &limits) };
            if !case.is_within_bound() {
                failed.push(as_failure(&case));
            }
            Ok(writeln!(io::stdout(), "{line}")?)
        })?;
    }
    ensure!(failed.is_empty(), "wrong results on {}:\n{}", stream.device(), failed.join("\n"));
    if has_model {
        let suite = bench_model::Suite {
            stream: &stream,
            limits: &limits,
            options: &options,
            args: &args.model,
            as_json: args.json,
        };
        suite.run(model)?;
    }
    Ok(())
}

pub fn as_failure(case: &Measurement) -> String {
    let Measurement { op, activations, shape: [m, n, k], error, bound, .. } = case;
    let tiling = case.tiling.as_ref().map_or(String::new(), |tiling| format!(" {tiling}"));
    let format = case.format_name();
    format!("{op} {format} {activations} {m}x{n}x{k}{tiling}: the error is {error:.1e}, over the bound of {bound:.1e}")
}

fn as_json(case: &Measurement, limits: &Limits) -> String {
    let [m, n, k] = case.shape;
    let seconds = case.seconds;
    let kind = case.activations.to_string();
    let (numbers, scaled_by) = kind
        .split_once('_')
        .filter(|(_, by)| ["group", "token"].contains(by))
        .map_or((&*kind, None), |(numbers, by)| (numbers, Some(by)));
    let line = json!({
        "op": case.op, "format": case.format_name(), "activations": numbers, "scaled_by": scaled_by,
        "m": m, "n": n, "k": k, "us": seconds * 1e6, "err": case.error, "bound": case.bound,
        "gb_per_s": case.bytes / seconds / 1e9, "gop_per_s": case.operations / seconds / 1e9,
        "share_of_limit": limits.share(case), "tiling": case.tiling,
    });
    line.to_string()
}

fn as_text(case: &Measurement, limits: &Limits) -> String {
    let [m, n, k] = case.shape.map(|size| size.to_string());
    row([
        case.op.into(),
        case.format_name().into(),
        case.activations.to_string(),
        m,
        n,
        k,
        format!("{:.1}", case.seconds * 1e6),
        format!("{:.0}", case.bytes / case.seconds / 1e9),
        format!("{:.0}", case.operations / case.seconds / 1e9),
        format!("{:.0} %", 100.0 * limits.share(case)),
        format!("{:.1e}", case.error),
        case.tiling.clone().unwrap_or_default(),
    ])
}

fn row([op, format, kind, m, n, k, time, bandwidth, rate, share, error, tiling]: [String; 12]) -> String {
    let figures = format!("{m:>5} {n:>6} {k:>6} {time:>9} {bandwidth:>6} {rate:>7} {share:>6} {error:>7}");
    format!("{op:<11} {format:<10} {kind:<11} {figures}  {tiling}").trim_end().into()
}

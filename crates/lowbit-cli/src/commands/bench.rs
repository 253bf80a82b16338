use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use lowbit::bench::{self, Limits, Measurement, Options, SUITES};
use lowbit::{Activations, DType, DeviceKind, Format};
use serde_json::json;

use super::bench_model;
use crate::args::{FLOATS, StreamArgs, dtype, heading};

/// The suite that is the runner's and not the library's.
const MODEL: &str = "model";

/// Time the kernels, and hold each time against the device's measured limits
#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all but model]
    #[arg(value_name = "SUITE", ignore_case = true, value_parser = suite_names())]
    suites: Vec<String>,
    #[command(flatten)]
    cases: CaseArgs,
    /// Multiply by the weights' exact values, as a model's output layer does
    #[arg(long)]
    exact_weights: bool,
    /// Also time the tilings that were not chosen
    #[arg(long)]
    tilings: bool,
    /// Keep only the first N layers of each model in the suite model
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Print a JSON object for each case
    #[arg(long)]
    json: bool,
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
    /// The type of a product's activations [default: bf16, and for a model as in run]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = dtype(FLOATS))]
    dtype: Option<DType>,
    /// What a product rounds its activations to: auto, native, int8, int8_group, int8_token, fp8, fp8_token or mxfp4
    #[arg(long, value_name = "KIND", default_value = "auto")]
    activations: Activations,
}

impl CaseArgs {
    pub fn options(self) -> Options {
        let mut options = Options::default();
        (options.formats, options.tokens, options.shapes) = (self.format, self.tokens, self.shape);
        (options.dtype, options.activations) = (self.dtype, self.activations);
        options
    }
}

fn suite_names() -> PossibleValuesParser {
    PossibleValuesParser::new(SUITES.iter().map(|suite| suite.name).chain([MODEL]))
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
    let named = |name: &String| SUITES.iter().copied().find(|suite| suite.name.eq_ignore_ascii_case(name));
    let suites = if args.suites.is_empty() { SUITES.to_vec() } else { args.suites.iter().filter_map(named).collect() };
    let has_model = args.suites.iter().any(|name| name.eq_ignore_ascii_case(MODEL));
    let CaseArgs { format, shape, .. } = &args.cases;
    ensure!(args.layers.is_none() || has_model, "--layers is for the suite {MODEL}");
    ensure!(format.is_empty() || suites.iter().any(|suite| suite.has_formats), "no suite of these takes --format");
    ensure!(shape.is_empty() || suites.iter().any(|suite| suite.has_shapes), "no suite of these takes --shape");
    let stream = args.device.open()?;
    let limits = Limits::measure(&stream)?;
    let (bandwidth, rate) = (limits.bandwidth / 1e9, limits.rate / 1e9);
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
    (options.exact_weights, options.tilings) = (args.exact_weights, args.tilings);
    let print = |case: Measurement| -> Result<()> {
        let line = if args.json { as_json(&case, &limits) } else { as_text(&case, &limits) };
        Ok(writeln!(io::stdout(), "{line}")?)
    };
    suites.iter().try_for_each(|suite| bench::run(&stream, suite, &options, print))?;
    if has_model { bench_model::run(&stream, &limits, &options, args.layers, args.json) } else { Ok(()) }
}

fn as_json(case: &Measurement, limits: &Limits) -> String {
    let ([m, n, k], seconds) = (case.shape, case.seconds);
    let kind = case.activations.to_string();
    let (numbers, scaled_by) = kind.split_once('_').map_or((&*kind, None), |(numbers, by)| (numbers, Some(by)));
    let line = json!({
        "op": case.op, "format": case.format_name(), "activations": numbers, "scaled_by": scaled_by,
        "m": m, "n": n, "k": k, "us": seconds * 1e6, "err": case.error,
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

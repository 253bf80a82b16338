use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use lowbit::Stream;
use lowbit::bench::{self, Measurement, Options};
use lowbit_model::{LoadOptions, Model};

use super::bench::CaseArgs;
use crate::args::{DeviceArg, heading, open_model};
use crate::progress::Bar;

/// Time the matmul's tilings on your GPU, and use the fastest from then on
#[derive(clap::Args)]
pub struct Args {
    /// Tune for the layers of this GGUF file, Hugging Face folder or hub name [default: the cases of `bench linear`]
    #[arg(conflicts_with_all = ["format", "shape"])]
    model: Option<PathBuf>,
    /// Tune dense matmuls, in the cases of `bench matmul`, among the algorithms of the vendor's BLAS library
    #[arg(long, conflicts_with_all = ["model", "format", "activations"])]
    matmul: bool,
    #[command(flatten)]
    cases: CaseArgs,
    #[command(flatten)]
    device: DeviceArg,
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open()?;
    let stream = device.stream()?;
    let options = args.cases.options();
    let runs = match &args.model {
        Some(model) => for_model(&stream, model, &options)?,
        None => vec![options],
    };
    let mut title =
        Some(format!("{}\n{}", heading(&device), row(["format", "M", "N", "K", "was µs", "is µs", "tiling"])));
    let mut print = |chosen: &Measurement, winner: &Measurement| -> Result<()> {
        if let Some(title) = title.take() {
            writeln!(io::stdout(), "{title}")?;
        }
        let op = if args.matmul { format!(" for {}", winner.op) } else { String::new() };
        Ok(writeln!(io::stdout(), "{}{op}", as_text(chosen, winner))?)
    };
    for options in runs {
        if args.matmul {
            bench::tune_matmul(&stream, &options, &mut print)?;
        } else {
            bench::tune(&stream, &options, &mut print)?;
        }
    }
    Ok(writeln!(io::stderr(), "saved in {}", bench::tunings_path().unwrap_or_default().display())?)
}

/// The options for each distinct weight in the model's layers.
fn for_model(stream: &Stream, model: &Path, options: &Options) -> Result<Vec<Options>> {
    let loading = LoadOptions::default().activations(options.activations);
    let model = Model::load(stream, &open_model(model)?, loading, &Bar::default())?;
    let runs = model.layer_weights().map(|(weight, activations)| {
        let mut options = options.clone();
        // A gated weight holds the gate's rows and the up projection's.
        let rows = if weight.is_gated() { 2 * weight.rows() } else { weight.rows() };
        let shape = [rows, weight.columns()];
        options.formats = vec![weight.format()];
        options.shapes = vec![shape];
        options.dtype.get_or_insert(model.dtype());
        options.activations = activations;
        ((weight.format().to_string(), shape), options)
    });
    Ok(BTreeMap::from_iter(runs).into_values().collect())
}

fn as_text(chosen: &Measurement, winner: &Measurement) -> String {
    let [m, n, k] = winner.shape.map(|size| size.to_string());
    let [was, is] = [chosen, winner].map(|case| format!("{:.1}", case.seconds * 1e6));
    row([&winner.format.to_string(), &m, &n, &k, &was, &is, winner.tiling.as_deref().unwrap_or_default()])
}

fn row([format, m, n, k, was, is, tiling]: [&str; 7]) -> String {
    format!("{format:<8} {m:>5} {n:>6} {k:>6} {was:>9} {is:>9}  {tiling}")
}

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use lowbit::Format;
use lowbit_formats::imatrix;
use lowbit_model::{QuantizeOptions, Quantized, Recipe, quantize};

use crate::args::{open_model, warn_without_imatrix};
use crate::output::{self, Output};
use crate::progress::{Bar, warn};

/// Write a model in another format, as a GGUF file or an AWQ or ParoQuant folder
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    model: PathBuf,
    /// The GGUF file to write, or for int4, paro4, paro5 and paro_mxfp4 a new folder
    out: PathBuf,
    /// A recipe such as q4_k_m (also q4_k) or paro4, or a format such as q8_0 or bf16
    #[arg(long = "type", value_name = "TYPE")]
    type_name: TypeName,
    /// Give every matrix the format TYPE, the output matrix included
    #[arg(long)]
    pure: bool,
    /// An importance matrix from `lowbit imatrix` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Keep only the first N layers, for a small test model
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
}

/// A name such as `q4_k` is a recipe's, and with `--pure` a format's.
#[derive(Clone)]
struct TypeName {
    recipe: Recipe,
    format: Option<Format>,
}

impl FromStr for TypeName {
    type Err = lowbit_model::Error;

    fn from_str(name: &str) -> lowbit_model::Result<Self> {
        Ok(Self { recipe: name.parse()?, format: name.parse().ok() })
    }
}

pub fn run(args: Args) -> Result<()> {
    let TypeName { mut recipe, format } = args.type_name;
    if args.pure {
        recipe = Recipe::uniform(format.context("--pure takes a format, not a recipe")?);
    }
    if !recipe.makes_a_folder() {
        let fits_gguf = format.is_none_or(|format| format.ggml_id().is_some());
        ensure!(
            fits_gguf,
            "GGUF has no type for {recipe}: --type int4, paro4 or paro5, without --pure, writes a folder"
        );
        output::require_writable(&args.out)?;
    }
    let imatrix = args.imatrix.as_ref().map(imatrix::open).transpose()?;
    let mut checkpoint = open_model(&args.model)?;
    let inputs = Vec::from_iter(checkpoint.files().into_iter().chain(args.imatrix.clone()));
    output::require_harmless(&args.out, Output::Model, &inputs)?;
    if let Some(layers) = args.layers {
        checkpoint.keep_layers(layers)?;
    }
    let mut options = QuantizeOptions::new(recipe);
    match &imatrix {
        Some(imatrix) => options = options.imatrix(imatrix),
        None => warn_without_imatrix(recipe),
    }
    output::clean_up_on_signal()?;
    let written = quantize(&checkpoint, options, &args.out, &Bar::default());
    let report = match &args.imatrix {
        Some(path) => written.with_context(|| format!("cannot quantize with {}", path.display()))?,
        None => written?,
    };
    if let all @ [first, ..] = &report.without_importance[..] {
        warn(format_args!("the importance matrix lacks {} of the matrices, such as {first}", all.len()));
    }
    report.caveats.iter().for_each(warn);
    print(&report, &args.out)
}

fn print(report: &Quantized, path: &Path) -> Result<()> {
    let mut out = io::stdout().lock();
    let (size, bits) = (HumanBytes(report.bytes), report.bits_per_weight());
    writeln!(out, "{}: {} weights in {size}, {bits:.2} bits a weight", path.display(), report.weights)?;

    // A tensor that falls back usually does so in every layer, so the layers are counted rather than listed.
    let mut fallbacks = BTreeMap::<_, usize>::new();
    for fallback in &report.fallbacks {
        let parts = fallback.tensor.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        *fallbacks
            .entry((Vec::from_iter(parts).join("."), fallback.wanted.name(), fallback.used.name()))
            .or_default() += 1;
    }
    if !fallbacks.is_empty() {
        writeln!(out, "These fell back, as their rows are no whole number of the wanted blocks:")?;
    }
    for ((tensor, wanted, used), count) in fallbacks {
        writeln!(out, "{count:>5} × {tensor}: {used} instead of {wanted}")?;
    }
    Ok(())
}

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::HumanBytes;
use lowbit::Format;
use lowbit_formats::TensorInfo;
use lowbit_formats::imatrix::{self, Imatrix};
use lowbit_model::{Checkpoint, Hub, QuantizeOptions, QuantizePlan, Quantized, Recipe, TensorType};

use crate::args::{LoraArg, open_model, warn_without_imatrix};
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
    #[arg(long = "type", value_name = "TYPE", required_unless_present = "size")]
    type_name: Option<TypeName>,
    /// In place of --type, choose each matrix's format so that the file has at most this size, such as 4.2G or 900MiB
    #[arg(long, conflicts_with_all = ["type_name", "pure"], requires = "imatrix")]
    size: Option<ByteSize>,
    /// Give every matrix the format TYPE, the output matrix included
    #[arg(long)]
    pure: bool,
    /// An importance matrix from `lowbit imatrix` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Give the matrices whose GGUF names match GLOB a format of their own, as in 'blk.*.attn_v=q8_0'; may be repeated
    #[arg(long, value_name = "GLOB=TYPE")]
    tensor_type: Vec<TensorType>,
    /// Split a larger file into parts of at most this size, such as 48G
    #[arg(long, value_name = "SIZE")]
    split_max_size: Option<ByteSize>,
    /// List each tensor's format and the file's size, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    lora: LoraArg,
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

impl Args {
    /// `None` with `--size`.
    fn recipe(&self) -> Result<Option<Recipe>> {
        let Some(TypeName { mut recipe, format }) = self.type_name else { return Ok(None) };
        if self.pure {
            recipe = Recipe::uniform(format.context("--pure takes a format, not a recipe")?);
        }
        ensure!(
            recipe.makes_a_folder() || format.is_none_or(|format| format.ggml_id().is_some()),
            "GGUF has no type for {recipe}, and only int4, paro4, paro5 and paro_mxfp4, without --pure, make a folder"
        );
        Ok(Some(recipe))
    }

    fn open(&self, makes_a_folder: bool) -> Result<Checkpoint> {
        let mut checkpoint = open_model(&self.model)?;
        if !makes_a_folder && let Err(error) = Hub::from_env().fetch_card(&self.model) {
            warn(format_args!("the file will not state a licence, for lack of the model's card: {error}"));
        }
        self.lora.merge_into(&mut checkpoint)?;
        if let Some(layers) = self.layers {
            checkpoint.keep_layers(layers)?;
        }
        Ok(checkpoint)
    }

    fn options<'a>(&'a self, recipe: Option<Recipe>, imatrix: Option<&'a Imatrix>) -> QuantizeOptions<'a> {
        let options = match (recipe, self.size, imatrix) {
            (Some(recipe), _, Some(imatrix)) => QuantizeOptions::new(recipe).imatrix(imatrix),
            (Some(recipe), _, None) => {
                warn_without_imatrix(recipe);
                QuantizeOptions::new(recipe)
            }
            (None, Some(size), Some(imatrix)) => QuantizeOptions::for_size(size.as_u64(), imatrix),
            _ => unreachable!("clap demands --type, or --size and --imatrix"),
        };
        let options = options.tensor_types(&self.tensor_type);
        self.split_max_size.map_or(options, |size| options.max_part_size(size.as_u64()))
    }
}

pub fn run(args: Args) -> Result<()> {
    let recipe = args.recipe()?;
    let makes_a_folder = recipe.is_some_and(Recipe::makes_a_folder);
    if !makes_a_folder {
        output::require_writable(&args.out)?;
    }
    let imatrix = args.imatrix.as_ref().map(imatrix::open).transpose()?;
    let checkpoint = args.open(makes_a_folder)?;
    let inputs = Vec::from_iter(checkpoint.files().into_iter().chain(args.imatrix.clone()));
    output::require_harmless(&args.out, Output::Model, &inputs)?;

    let options = args.options(recipe, imatrix.as_ref());
    let plan = QuantizePlan::new(&checkpoint, options, &args.out, &Bar::default())?;
    let report = plan.report().clone();
    for (part, _) in report.files.iter().filter(|(part, _)| *part != args.out) {
        output::require_writable(part)?;
        output::require_harmless(part, Output::Part, &inputs)?;
    }
    if let all @ [first, ..] = &report.without_importance[..] {
        warn(format_args!("the importance matrix lacks {} of the matrices, such as {first}", all.len()));
    }
    report.caveats.iter().for_each(warn);
    if args.dry_run {
        print_tensors(&report.tensors)?;
    } else {
        output::clean_up_on_signal()?;
        plan.write(&Bar::default())?;
    }
    print(&report, &args.out)
}

fn print_tensors(tensors: &[TensorInfo]) -> Result<()> {
    let mut out = io::stdout().lock();
    let width = tensors.iter().map(|tensor| tensor.name.len()).max().unwrap_or(0);
    for tensor @ TensorInfo { name, format, shape, .. } in tensors {
        let size = HumanBytes(tensor.byte_len()? as u64).to_string();
        writeln!(out, "{name:width$}  {format:7}  {size:>11}  {shape:?}")?;
    }
    Ok(())
}

fn print(report: &Quantized, path: &Path) -> Result<()> {
    let mut out = io::stdout().lock();
    let (size, bits) = (HumanBytes(report.bytes), report.bits_per_weight());
    writeln!(out, "{}: {} weights in {size}, {bits:.2} bits a weight", path.display(), report.weights)?;
    match &report.files[..] {
        [] => {}
        [(_, bytes)] => writeln!(out, "With its metadata, the file has {bytes} bytes.")?,
        parts => {
            writeln!(out, "It is split into these files:")?;
            parts.iter().try_for_each(|(part, bytes)| writeln!(out, "  {}: {bytes} bytes", part.display()))?;
        }
    }

    // A tensor that falls back usually does so in every layer, so the layers are counted rather than listed.
    let mut fallbacks = BTreeMap::<_, usize>::new();
    for fallback in &report.fallbacks {
        let parts = fallback.tensor.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        *fallbacks
            .entry((Vec::from_iter(parts).join("."), fallback.wanted.name(), fallback.used.name()))
            .or_default() += 1;
    }
    if !fallbacks.is_empty() {
        let wants_nvfp4 = report.fallbacks.iter().any(|fallback| fallback.wanted == Format::Nvfp4);
        let other_cause = if wants_nvfp4 { ", or as llama.cpp would not apply nvfp4's scale" } else { "" };
        writeln!(out, "These fell back, as their rows are no whole number of the wanted blocks{other_cause}:")?;
    }
    for ((tensor, wanted, used), count) in fallbacks {
        writeln!(out, "{count:>5} × {tensor}: {used} instead of {wanted}")?;
    }
    Ok(())
}

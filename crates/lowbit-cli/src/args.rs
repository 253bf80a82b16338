//! Arguments that several commands share.

use std::env::consts;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lowbit::{Activations, DType, Device, Stream};
use lowbit_model::{Checkpoint, Hub, LoadOptions, Model, Recipe};

use crate::progress::Bar;

#[derive(clap::Args)]
pub struct DeviceArg {
    /// auto, cpu, cuda:N or sim:ARCH
    #[arg(long, default_value = "auto")]
    device: String,
}

impl DeviceArg {
    pub fn open(&self) -> Result<Device> {
        self.device.parse().with_context(|| match self.device.eq_ignore_ascii_case("auto") {
            true => "there is a GPU, but it cannot be used (--device cpu does without it)".into(),
            false => format!("--device {}", self.device),
        })
    }
}

/// The first line of a report, with what a reader needs to repeat it.
pub fn heading(device: &Device) -> String {
    let (version, system) = (env!("CARGO_PKG_VERSION"), [consts::OS, consts::ARCH].join(" "));
    format!("lowbit {version}, {system}, {device}: {}", device.description())
}

#[derive(clap::Args)]
pub struct LoadArgs {
    /// Encode the weights as they are loaded, in a format such as q4_k or by a recipe such as q4_k_m
    #[arg(long, value_name = "TYPE")]
    quant: Option<Recipe>,
    /// The type of activations and of the cache: f32, f16 or bf16 [default: f32 on the CPU, f16 on a GPU]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    /// What a product rounds its activations to: auto, native or int8
    #[arg(long, value_name = "KIND", default_value = "auto")]
    activations: Activations,
}

impl LoadArgs {
    /// Takes the checkpoint, so that its files are unmapped once the weights are packed.
    pub fn load(&self, stream: &Stream, checkpoint: Checkpoint) -> Result<Model> {
        let options = LoadOptions::default().activations(self.activations);
        let options = self.quant.map_or(options, |recipe| options.recipe(recipe));
        let options = self.dtype.map_or(options, |dtype| options.dtype(dtype));
        Ok(Model::load(stream, &checkpoint, options, &Bar::default())?)
    }
}

/// Opens a GGUF file, a Hugging Face folder or a model on the hub.
pub fn open_model(model: &Path) -> Result<Checkpoint> {
    Ok(Checkpoint::open(Hub::from_env().resolve(model, &Bar::default())?)?)
}

/// A conversion loses precision or metadata, so it never replaces its own input.
pub fn refuse_overwriting(input: &Path, output: &Path) -> Result<()> {
    let same = matches!((input.canonicalize(), output.canonicalize()), (Ok(a), Ok(b)) if a == b);
    ensure!(!same, "{} is both the input and the output", output.display());
    Ok(())
}

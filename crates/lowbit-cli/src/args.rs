//! Arguments that several commands share.

use std::env::consts;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lowbit::{Activations, DType, Device, Stream};
use lowbit_model::{Checkpoint, Chunks, Hub, LoadOptions, Model, Recipe, TextReader};

use crate::progress::{Bar, warn};

/// Small enough to try at once, on any machine.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(clap::Args)]
pub struct DeviceArg {
    /// auto, cpu, cuda:N, cuda:N@ARCH, hip:N or sim:ARCH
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
pub struct StreamArgs {
    #[command(flatten)]
    device: DeviceArg,
    /// The most threads on the CPU [default: the physical cores that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl StreamArgs {
    pub fn open(&self) -> Result<Stream> {
        let stream = self.device.open()?.stream()?;
        match self.threads {
            Some(threads) => stream.with_threads(threads).context("--threads"),
            None => Ok(stream),
        }
    }
}

pub const FLOATS: &[&str] = &["f32", "f16", "bf16"];
const CACHED: &[&str] = &["f32", "f16", "bf16", "fp8", "q8_0", "q4_0"];

/// Parses one of these types, so that an error lists no other.
pub fn dtype(names: &'static [&'static str]) -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(names).try_map(|name| name.parse::<DType>())
}

#[derive(clap::Args)]
pub struct LoadArgs {
    /// Encode the weights as they are loaded, as `quantize --type` would: q4_k_m, q8_0, paro4, ...
    #[arg(long, value_name = "TYPE")]
    quant: Option<Recipe>,
    /// The type of activations [default: f32 on the CPU, f16 on a GPU, bf16 for Gemma and Granite and on gfx90a]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = dtype(FLOATS))]
    dtype: Option<DType>,
    /// The type of the KV cache [default: that of activations]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = dtype(CACHED))]
    kv_type: Option<DType>,
    /// What a GEMM rounds its activations to: auto, native, int8, int8_group, int8_token, fp8, fp8_token, mxfp4 or int8_hadamard
    #[arg(long, value_name = "KIND", default_value = "auto")]
    activations: Activations,
    #[command(flatten)]
    lora: LoraArg,
}

#[derive(clap::Args)]
pub struct LoraArg {
    /// Merge the LoRA adapter that PEFT has saved in this folder
    #[arg(long, value_name = "FOLDER")]
    lora: Option<PathBuf>,
}

impl LoraArg {
    pub fn merge_into(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        self.lora.as_ref().map_or(Ok(()), |dir| checkpoint.merge_lora(dir).context("--lora"))
    }
}

impl LoadArgs {
    /// Takes the checkpoint, so that its files are unmapped once the weights are packed.
    pub fn load(&self, stream: &Stream, mut checkpoint: Checkpoint, context: usize) -> Result<Model> {
        self.lora.merge_into(&mut checkpoint)?;
        Ok(Model::load(stream, &checkpoint, self.options(context), &Bar::default())?)
    }

    /// The same, and meanwhile compiles the kernels of `work`.
    pub fn load_for(
        &self,
        stream: &Stream,
        mut checkpoint: Checkpoint,
        context: usize,
        work: impl FnOnce(&Model, &Stream) -> lowbit_model::Result<()> + Send,
    ) -> Result<Model> {
        self.lora.merge_into(&mut checkpoint)?;
        Ok(Model::load_and_precompile(stream, &checkpoint, self.options(context), &Bar::default(), work)?)
    }

    fn options(&self, context: usize) -> LoadOptions {
        if let Some(recipe) = self.quant {
            warn_without_imatrix(recipe);
        }
        LoadOptions::given(self.quant, self.dtype, self.kv_type).activations(self.activations).context(context)
    }
}

/// For a recipe that is about to be used without an importance matrix.
pub fn warn_without_imatrix(recipe: Recipe) {
    if recipe.needs_imatrix() {
        warn(format_args!(
            "{recipe} needs an importance matrix, and without one can ruin a model. Make one with \
             `lowbit imatrix MODEL --text FILE`, and give it to `lowbit quantize` with `--imatrix imatrix.gguf`."
        ));
    }
}

#[derive(clap::Args)]
pub struct TextArgs {
    /// The text to run the model on
    #[arg(long = "text", value_name = "FILE")]
    pub path: PathBuf,
    /// Tokens in a chunk of the text; each chunk runs alone
    #[arg(long, value_name = "TOKENS", default_value_t = 512)]
    ctx: usize,
    /// Use only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
}

/// A text's pieces, which are read as they are needed.
pub trait Text: Iterator<Item = lowbit_model::Result<String>> {}

impl<T: Iterator<Item = lowbit_model::Result<String>>> Text for T {}

impl TextArgs {
    /// A step of its own, so that a bad file is refused before a model is downloaded.
    pub fn read(&self) -> Result<impl Text + use<>> {
        let mut pieces = TextReader::open(&self.path)?;
        let first = pieces.next().transpose()?;
        Ok(first.map(Ok).into_iter().chain(pieces))
    }

    pub fn cut(&self, text: impl Text, checkpoint: &Checkpoint) -> Result<Chunks> {
        checkpoint.config().require_room(self.ctx)?;
        Ok(Chunks::read(&checkpoint.tokenizer()?, text, self.ctx, self.chunks)?)
    }
}

/// Opens a GGUF file, a Hugging Face folder or a model on the hub.
pub fn open_model(model: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(Hub::from_env().resolve(model, &Bar::default())?)?;
    if checkpoint.is_multimodal() {
        writeln!(io::stderr(), "note: this model is multimodal, and lowbit uses only its text model")?;
    }
    Ok(checkpoint)
}

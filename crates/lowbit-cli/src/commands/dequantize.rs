use std::path::PathBuf;

use anyhow::{Result, bail};
use lowbit_formats::{gguf, safetensors};
use lowbit_model::{Progress, Unit};

use crate::output::{self, Output};
use crate::progress::Bar;

/// Decode a GGUF file's tensors to f32, under the same names
#[derive(clap::Args)]
pub struct Args {
    /// The GGUF file to read
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write
    out: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    output::require_writable(&args.out)?;
    let file = gguf::open(&args.input)?;
    output::require_harmless(&args.out, Output::Dump(&file), file.paths())?;
    if let Some((name, kind)) = file.other_tensors().next() {
        bail!("tensor {name:?} is of type {kind}, which is no format of weights");
    }
    output::clean_up_on_signal()?;
    let mut writer = safetensors::Writer::create(&args.out, file.tensors().map(Into::into))?;
    let bar = Bar::default();
    bar.begin("decoding", file.tensors().map(|tensor| tensor.bytes().len() as u64).sum(), Unit::Bytes);
    for tensor in file.tensors() {
        writer.write(tensor)?;
        bar.advance(tensor.bytes().len() as u64);
    }
    Ok(writer.finish()?)
}

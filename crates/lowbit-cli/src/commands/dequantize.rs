use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use lowbit_formats::{TensorData, gguf, nvfp4, safetensors};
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
    // The values have these in them.
    let applied = file.tensors().filter(TensorData::has_scales).filter_map(|weight| nvfp4::scale_name(weight.name()));
    let applied = HashSet::<_>::from_iter(applied);
    let tensors = Vec::from_iter(file.tensors().filter(|tensor| !applied.contains(tensor.name())));
    let mut writer = safetensors::Writer::create(&args.out, tensors.iter().map(|&tensor| tensor.into()))?;
    let bar = Bar::default();
    bar.begin("decoding", tensors.iter().map(|tensor| tensor.bytes().len() as u64).sum(), Unit::Bytes);
    for tensor in tensors {
        writer.write(tensor)?;
        bar.advance(tensor.bytes().len() as u64);
    }
    Ok(writer.finish()?)
}

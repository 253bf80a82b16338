use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use lowbit_formats::imatrix::Sample;

use crate::args::{LoadArgs, StreamArgs, TextArgs, open_model};
use crate::output::{self, Output};
use crate::progress::Bar;

/// Measure an importance matrix on a text, as llama-imatrix does
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    model: PathBuf,
    /// The GGUF file to write, for `quantize --imatrix`
    #[arg(default_value = "imatrix.gguf")]
    out: PathBuf,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    device: StreamArgs,
}

pub fn run(args: Args) -> Result<()> {
    output::require_writable(&args.out)?;
    let text = args.text.read()?;
    let stream = args.device.open()?;
    let checkpoint = open_model(&args.model)?;
    let inputs = [checkpoint.files(), vec![args.text.path.clone()]].concat();
    output::require_harmless(&args.out, Output::Imatrix, &inputs)?;
    let chunks = args.text.cut(text, &checkpoint)?;
    let imatrix =
        args.load.load(&stream, checkpoint, chunks.chunk_len())?.imatrix(&stream, &chunks, &Bar::default())?;

    let name = args.text.path.file_name().unwrap_or_default();
    let (count, len) = (chunks.iter().len(), chunks.chunk_len());
    output::clean_up_on_signal()?;
    imatrix.save(&args.out, &Sample::new(name.to_string_lossy(), count as u32, len as u32))?;
    let mut out = io::stdout().lock();
    let tensors = imatrix.tensors().count();
    writeln!(out, "{}: {tensors} tensors, measured on {count} chunks of {len} tokens", args.out.display())?;
    if let unreached @ 1.. = imatrix.unreached() {
        writeln!(out, "{unreached} experts' matrices met no token, and are encoded as without importance.")?;
    }
    Ok(())
}

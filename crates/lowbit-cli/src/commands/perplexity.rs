use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use lowbit_model::perplexity;
use serde_json::json;

use crate::args::{LoadArgs, StreamArgs, TextArgs, open_model};
use crate::progress::Bar;

/// Measure a model's perplexity on a text, as llama-perplexity does
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    model: PathBuf,
    #[command(flatten)]
    text: TextArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    device: StreamArgs,
}

pub fn run(args: Args) -> Result<()> {
    let text = args.text.read()?;
    let stream = args.device.open()?;
    let checkpoint = open_model(&args.model)?;
    let chunks = args.text.cut(text, &checkpoint)?;
    let model = args.load.load(&stream, checkpoint, chunks.chunk_len())?;
    let result = perplexity(&mut model.session(&stream)?, &chunks, &Bar::default())?;

    let (value, error, tokens, chunks) = (result.value, result.error, result.tokens, chunks.iter().len());
    let line = if args.json {
        let device = stream.device().to_string();
        json!({ "perplexity": value, "error": error, "tokens": tokens, "chunks": chunks, "device": device }).to_string()
    } else {
        format!("perplexity {value:.4} ± {error:.4} over {tokens} tokens in {chunks} chunks")
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}

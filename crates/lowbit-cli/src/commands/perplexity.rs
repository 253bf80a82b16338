use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use lowbit_model::{Chunks, perplexity, read_text};
use serde_json::json;

use crate::args::{DeviceArg, LoadArgs, open_model};
use crate::progress::Bar;

/// Measure a model's perplexity on a text, as llama-perplexity does
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    model: PathBuf,
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in a chunk, of which the second half is scored
    #[arg(long, value_name = "TOKENS", default_value_t = 512)]
    ctx: usize,
    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    device: DeviceArg,
}

pub fn run(args: Args) -> Result<()> {
    let text = read_text(&args.text)?;
    let stream = args.device.open()?.stream()?;
    let checkpoint = open_model(&args.model)?;
    checkpoint.config().require_room(args.ctx)?;
    let chunks = Chunks::new(&checkpoint.tokenizer()?, &text, args.ctx, args.chunks)?;
    let model = args.load.load(&stream, checkpoint)?;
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

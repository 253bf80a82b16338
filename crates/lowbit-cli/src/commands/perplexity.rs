use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use lowbit_model::{Checkpoint, Chunks, Divergence, LoadOptions, Model, perplexity, perplexity_against};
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
    /// Also measure the KL divergence from this model, which is loaded as it is stored
    #[arg(long, value_name = "BASE")]
    against: Option<PathBuf>,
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
    let open_base = |base| open_model(base).and_then(|base| require_alike(&checkpoint, &base, &chunks).map(|()| base));
    let base = args.against.as_deref().map(open_base).transpose().context("--against")?;
    let model = args.load.load(&stream, checkpoint, chunks.chunk_len())?;
    let as_stored = LoadOptions::default().context(chunks.chunk_len());
    let base = base.map(|base| Model::load(&stream, &base, as_stored, &Bar::default()));
    let base = base.transpose().context("--against")?;

    let mut session = model.session(&stream)?;
    let (result, divergence) = match &base {
        Some(base) => {
            let (result, divergence) =
                perplexity_against(&mut session, &mut base.session(&stream)?, &chunks, &Bar::default())?;
            (result, Some(divergence))
        }
        None => (perplexity(&mut session, &chunks, &Bar::default())?, None),
    };

    let (value, error, tokens, chunks) = (result.value, result.error, result.tokens, chunks.iter().len());
    let device = stream.device().to_string();
    let mut object =
        json!({ "perplexity": value, "error": error, "tokens": tokens, "chunks": chunks, "device": device });
    let mut lines = format!("perplexity {value:.4} ± {error:.4} over {tokens} tokens in {chunks} chunks");
    if let Some(Divergence { kl, kl_p99, same_top, .. }) = divergence {
        for (key, figure) in [("kl", kl), ("kl_p99", kl_p99), ("same_top", same_top)] {
            object[key] = figure.into();
        }
        let percent = 100.0 * same_top;
        lines += &format!("\nKL divergence {kl:.6}, 99th percentile {kl_p99:.6}; same top token {percent:.2} %");
    }
    Ok(writeln!(io::stdout(), "{}", if args.json { object.to_string() } else { lines })?)
}

/// Refuses, before any weights are loaded, a base model that cannot take the chunks or would read them otherwise.
fn require_alike(model: &Checkpoint, base: &Checkpoint, chunks: &Chunks) -> Result<()> {
    let [vocab, base_vocab] = [model, base].map(|checkpoint| checkpoint.config().vocab);
    ensure!(vocab == base_vocab, "its vocabulary has {base_vocab} tokens, but the model's {vocab}");
    base.config().require_room(chunks.chunk_len())?;
    let [ours, theirs] = [model.tokenizer()?, base.tokenizer()?];
    for &token in chunks.iter().flatten() {
        ensure!(ours.token_bytes(token) == theirs.token_bytes(token), "its token {token} is another than the model's");
    }
    Ok(())
}

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, iter};

use anyhow::{Context, Result};
use lowbit::Stream;
use lowbit::rehearsal::Rehearsal;
use lowbit_model::{Engine, EngineOptions, Model, Progress, Unit};

use crate::args::{LoadArgs, open_model};
use crate::progress::Bar;

/// Compile a model's kernels ahead of time, for a machine that has no compiler
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    model: PathBuf,
    /// The GPU's architecture, as `lowbit devices` shows it
    #[arg(long)]
    arch: String,
    /// The GPU's SMs, which `lowbit devices` shows as compute units [default: a typical GPU's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    units: Option<u32>,
    /// The folder to add them to; LOWBIT_CACHE names it on the other machine
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The most tokens in a sequence [default: the model's context]
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    ctx: Option<u32>,
    #[command(flatten)]
    load: LoadArgs,
}

/// More tokens than this are always cut into several passes.
const LONGEST_PASS: usize = 2048;
/// After earlier tokens only attention's kernels can be new, and those change by orders of magnitude.
const SHORT_PASS: usize = 512;
const LONGEST_SCORED_PASS: usize = 128;

pub fn run(args: Args) -> Result<()> {
    let rehearsal = Rehearsal::new(&args.arch, args.units).context("--arch")?;
    let checkpoint = open_model(&args.model)?;
    let context = args.ctx.map_or(checkpoint.config().context, |tokens| tokens as usize);
    checkpoint.config().require_room(context).context("--ctx")?;
    fs::create_dir_all(&args.out).with_context(|| format!("{}", args.out.display()))?;

    let stream = rehearsal.device().stream()?;
    rehearse(&args.load.load(&stream, checkpoint, context)?, &stream, context)?;
    let bar = Bar::default();
    bar.begin("compiling", rehearsal.kernels() as u64, Unit::Chunks);
    let bar = Mutex::new(bar);
    rehearsal.save(&args.out, || bar.lock().iter().for_each(|bar| bar.advance(1)))?;
    drop(bar);
    Ok(writeln!(io::stdout(), "{} kernels for {} in {}", rehearsal.kernels(), args.arch, args.out.display())?)
}

/// Kernels are chosen by the tokens in a pass and, more coarsely, by those before it and by the cache's size.
fn rehearse(model: &Model, stream: &Stream, context: usize) -> Result<()> {
    let tokens = vec![0; context];
    let doubling = iter::successors(Some(1), |start| Some(2 * start)).take_while(|&start| start < context);
    model.session(stream)?.prompt(&tokens[..1])?;
    if context > 1 {
        Engine::new(model, stream, EngineOptions::default())?.precompile()?;
    }
    for start in doubling.chain([0, 3.min(context - 1), context.saturating_sub(LONGEST_PASS)]) {
        let mut session = model.session(stream)?;
        session.append(&tokens[..start])?;
        let most = LONGEST_PASS.min(context - start);
        let counts =
            (1..=most).filter(|&count| start == 0 || count <= SHORT_PASS || count % SHORT_PASS == 0 || count == most);
        // Growing, and then again in the grown cache.
        for count in counts.clone().chain(counts.rev()) {
            session.truncate(start);
            session.append(&tokens[..count])?;
            if start == 0 && count <= LONGEST_SCORED_PASS {
                session.clear();
                session.append_with(&tokens[..count], |_, _| {})?;
            }
        }
    }
    Ok(())
}

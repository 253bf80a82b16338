mod chat;
mod dialogue;
mod speaker;

use std::io::{self, IsTerminal, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use lowbit::Stream;
use lowbit_model::{ChatOptions, Checkpoint, Message, Role, Sampler, Syntax, TextReader, Tokenizer};

use self::dialogue::Dialogue;
use self::speaker::Speaker;
use crate::args::{DEFAULT_MODEL, LoadArgs, StreamArgs, open_model};

/// Generate text, or with no prompt on a terminal, chat
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The prompt; without it, standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens in a reply
    #[arg(short = 'n', long, value_name = "TOKENS", default_value_t = 512)]
    max_tokens: usize,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The most tokens that the model sees [default: the model's context]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZeroUsize>,
    /// Standing instructions for the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A JSON object of settings for the chat template, such as {"enable_thinking": false}, with any tools and documents
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<ChatOptions>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template_kwargs"])]
    raw: bool,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temp: f32,
    /// Draw from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P", default_value_t = 0.95, allow_negative_numbers = true)]
    top_p: f32,
    /// Draw from this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: u32,
    /// Draw from the tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f32,
    /// Make the tokens of the prompt and the reply so far less likely; 1 leaves them
    #[arg(long, value_name = "R", default_value_t = 1.0, allow_negative_numbers = true)]
    repeat_penalty: f32,
    /// The seed of the draws [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    device: StreamArgs,
}

pub fn run(args: Args) -> Result<()> {
    let looks_like_a_prompt = args.prompt.is_none() && args.model.to_string_lossy().contains(' ');
    ensure!(!looks_like_a_prompt || args.model.exists(), "{:?}: no such model; a prompt goes after -p", args.model);
    let sampler = Sampler::new(args.temp, args.top_p, args.seed)?.top_k(args.top_k).min_p(args.min_p)?;
    let sampler = sampler.repetition_penalty(args.repeat_penalty)?;
    let (stream, (checkpoint, tokenizer)) = open(&args.device, &args.model)?;
    for (option, is_given) in
        [("--system", args.system.is_some()), ("--chat-template-kwargs", args.chat_template_kwargs.is_some())]
    {
        ensure!(!is_given || tokenizer.has_chat_template(), "{option} needs a chat template, and this model has none");
    }
    let context = args.ctx.map_or(checkpoint.config().context, NonZeroUsize::get);
    checkpoint.config().require_room(context).context("--ctx")?;
    let mut dialogue = Dialogue {
        tokenizer: &tokenizer,
        system: args.system.map(|text| Message::new(Role::System, text)),
        messages: Vec::new(),
        options: args.chat_template_kwargs.unwrap_or_default(),
        raw: args.raw,
        context,
    };

    // A prompt that cannot be used is refused before the weights are loaded.
    let text = args.prompt.map(Ok).or_else(piped_text).transpose()?;
    let prompt = text.map(|text| dialogue.prompt(&text)).transpose()?;
    if let Some(prompt) = &prompt {
        ensure!(!prompt.is_empty(), "the prompt is empty");
        dialogue.require_room(prompt.len()).context("the prompt is too long")?;
    }

    let model = args.load.load_for(&stream, checkpoint, context, |model, stream| {
        model.session(stream)?.prompt(prompt.as_deref().unwrap_or(&[0])).map(drop)
    })?;
    let mut speaker = Speaker {
        session: model.session(&stream)?,
        sampler,
        tokenizer: &tokenizer,
        channels: Some(Syntax::of(&tokenizer)).filter(|syntax| syntax.has_channels() && !args.raw),
        stops: args.stop,
        max_tokens: args.max_tokens,
        context,
        device: stream.device(),
        interrupted: Default::default(),
    };
    match prompt {
        Some(prompt) => speaker.reply(&prompt).map(drop),
        None => chat::run(dialogue, speaker),
    }
}

/// A tokenizer is built while the GPU's driver starts. A download waits, in case the device is refused.
fn open(device: &StreamArgs, model: &Path) -> Result<(Stream, (Checkpoint, Tokenizer))> {
    let read = || -> Result<_> {
        let checkpoint = open_model(model)?;
        let tokenizer = checkpoint.tokenizer()?;
        Ok((checkpoint, tokenizer))
    };
    if !model.exists() {
        return Ok((device.open()?, read()?));
    }
    thread::scope(|scope| {
        let reader = scope.spawn(read);
        Ok((device.open()?, reader.join().expect("bad files are errors")?))
    })
}

/// Several times what a context of a million tokens holds.
const MAX_PROMPT_BYTES: u64 = 32 << 20;

fn piped_text() -> Option<Result<String>> {
    let read = || {
        let mut input = io::stdin().take(MAX_PROMPT_BYTES + 1);
        let text: lowbit_model::Result<String> = TextReader::new(&mut input, "standard input").collect();
        ensure!(input.limit() > 0, "the prompt is too long: it is over {} MiB", MAX_PROMPT_BYTES >> 20);
        let text = text?;
        ensure!(!text.trim().is_empty(), "there is no prompt: give one with -p or on standard input");
        Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
    };
    (!io::stdin().is_terminal()).then(read)
}

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lowbit::Device;
use lowbit_model::{ChatOptions, Config, Message, Role, Sampler, Session, TextReader, Tokenizer};

use crate::args::{LoadArgs, StreamArgs, open_model};

/// Generate text, or with no prompt on a terminal, chat
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// The prompt; without it, standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens in a reply
    #[arg(short = 'n', long, value_name = "TOKENS", default_value_t = 512)]
    max_tokens: usize,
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
    let sampler = Sampler::new(args.temp, args.top_p, args.seed)?;
    let stream = args.device.open()?;
    let checkpoint = open_model(&args.model)?;
    let tokenizer = checkpoint.tokenizer()?;
    for (option, is_given) in
        [("--system", args.system.is_some()), ("--chat-template-kwargs", args.chat_template_kwargs.is_some())]
    {
        ensure!(!is_given || tokenizer.has_chat_template(), "{option} needs a chat template, and this model has none");
    }
    let mut dialogue = Dialogue {
        tokenizer: &tokenizer,
        system: args.system.map(|text| Message::new(Role::System, text)),
        messages: Vec::new(),
        options: args.chat_template_kwargs.unwrap_or_default(),
        raw: args.raw,
    };

    // A prompt that cannot be used is refused before the weights are loaded.
    let text = args.prompt.map(Ok).or_else(piped_text).transpose()?;
    let prompt = text.map(|text| dialogue.prompt(&text)).transpose()?;
    if let Some(prompt) = &prompt {
        ensure!(!prompt.is_empty(), "the prompt is empty");
        checkpoint.config().require_room(prompt.len()).context("the prompt is too long")?;
    }

    let model = args.load.load(&stream, checkpoint)?;
    let (session, device) = (model.session(&stream)?, stream.device());
    let mut speaker = Speaker { session, sampler, tokenizer: &tokenizer, max_tokens: args.max_tokens, device };
    match prompt {
        Some(prompt) => speaker.reply(&prompt).map(drop),
        None => chat(&mut dialogue, &mut speaker),
    }
}

/// Several times what a context of a million tokens holds.
const MAX_PROMPT_BYTES: u64 = 32 << 20;

fn decode_input(input: impl Read) -> lowbit_model::Result<String> {
    TextReader::new(input, "standard input").collect()
}

fn piped_text() -> Option<Result<String>> {
    let read = || {
        let mut input = io::stdin().take(MAX_PROMPT_BYTES + 1);
        let text = decode_input(&mut input);
        ensure!(input.limit() > 0, "the prompt is too long: it is over {} MiB", MAX_PROMPT_BYTES >> 20);
        let text = text?;
        ensure!(!text.trim().is_empty(), "there is no prompt: give one with -p or on standard input");
        Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
    };
    (!io::stdin().is_terminal()).then(read)
}

fn chat(dialogue: &mut Dialogue, speaker: &mut Speaker) -> Result<()> {
    write!(io::stderr(), "Type a message; Ctrl-D ends the chat.\n\n> ")?;
    for line in io::stdin().lock().split(b'\n') {
        let (line, before) = (line.context("standard input")?, dialogue.messages.clone());
        match dialogue.take_turn(line, speaker.session.config()) {
            Ok(None) => {}
            Ok(Some(prompt)) => dialogue.messages.push(Message::new(Role::Assistant, speaker.reply(&prompt)?)),
            Err(error) => {
                dialogue.messages = before;
                writeln!(io::stderr(), "(that message is dropped: {error:#})")?;
            }
        }
        write!(io::stderr(), "\n> ")?;
    }
    Ok(writeln!(io::stderr())?)
}

/// What has been said so far. A model without a template continues each text alone.
struct Dialogue<'a> {
    tokenizer: &'a Tokenizer,
    /// It is never forgotten.
    system: Option<Message>,
    messages: Vec<Message>,
    options: ChatOptions,
    raw: bool,
}

impl Dialogue<'_> {
    fn prompt(&mut self, text: &str) -> Result<Vec<u32>> {
        if self.raw || !self.tokenizer.has_chat_template() {
            self.messages.clear();
            return Ok(self.tokenizer.encode_with_controls(text)?);
        }
        self.messages.push(Message::new(Role::User, text));
        self.encode()
    }

    fn encode(&self) -> Result<Vec<u32>> {
        let messages: Vec<_> = self.system.iter().chain(&self.messages).cloned().collect();
        Ok(self.tokenizer.encode_chat_with(&messages, &self.options)?)
    }

    /// The prompt with one more line, unless that is blank. Old turns make room for it.
    fn take_turn(&mut self, line: Vec<u8>, config: &Config) -> Result<Option<Vec<u32>>> {
        let (line, turns) = (decode_input(line.as_slice())?, self.messages.len());
        if line.trim().is_empty() {
            return Ok(None);
        }
        let mut prompt = self.prompt(line.trim_end_matches('\n'))?;
        while config.require_room(prompt.len() + 1).is_err() && self.forget_oldest_turn() {
            prompt = self.encode()?;
        }
        config.require_room(prompt.len() + 1)?;
        if (1..=turns).contains(&self.messages.len()) {
            writeln!(io::stderr(), "(the context is full, so the oldest turns are forgotten)")?;
        }
        Ok(Some(prompt))
    }

    fn forget_oldest_turn(&mut self) -> bool {
        self.messages.len() > 2 && self.messages.drain(..2).count() == 2
    }
}

struct Speaker<'a> {
    session: Session<'a>,
    sampler: Sampler,
    tokenizer: &'a Tokenizer,
    max_tokens: usize,
    device: &'a Device,
}

impl Speaker<'_> {
    /// Streams the continuation of `prompt` to standard output, and then its speed to standard error.
    fn reply(&mut self, prompt: &[u32]) -> Result<String> {
        let start = Instant::now();
        let evaluated = self.session.prompt(prompt)?;
        let (mut out, mut decoder, mut reply) = (io::stdout().lock(), self.tokenizer.decoder(), String::new());
        let (mut times, mut ended) = (Vec::new(), false);
        for token in self.session.generate(&mut self.sampler).take(self.max_tokens) {
            let token = token?;
            times.push(Instant::now());
            ended = self.tokenizer.is_end(token);
            if ended {
                break;
            }
            let text = decoder.push(token);
            out.write_all(text.as_bytes())?;
            out.flush()?;
            reply += &text;
        }
        writeln!(out, "{}", decoder.finish())?;

        // The first token comes from the prompt's own pass, so it ends the one timing and starts the other.
        let [first, later @ ..] = times.as_slice() else { return Ok(reply) };
        let rate = |tokens: usize, from: Instant, to: Instant| {
            format!("{tokens} tokens at {:.1} tokens/s", tokens as f64 / (to - from).as_secs_f64())
        };
        let mut summary = format!("{}: prompt {}", self.device, rate(evaluated, start, *first));
        if let Some(last) = later.last() {
            summary += &format!(", decode {}", rate(later.len(), *first, *last));
        }
        if !ended && times.len() < self.max_tokens {
            summary += "; stopped at the end of the model's context";
        }
        writeln!(io::stderr(), "{summary}")?;
        Ok(reply)
    }
}

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use lowbit::Device;
use lowbit_model::{Part, Reply, Sampler, Session, Syntax, Tokenizer, ToolUse};

/// The model's side of a run.
pub struct Speaker<'a> {
    pub session: Session<'a>,
    pub sampler: Sampler,
    pub tokenizer: &'a Tokenizer,
    /// For a chat whose replies come in channels.
    pub channels: Option<Syntax>,
    pub stops: Vec<String>,
    pub max_tokens: usize,
    pub context: usize,
    pub device: &'a Device,
    /// Ends the reply that is under way.
    pub interrupted: Arc<AtomicBool>,
}

impl Speaker<'_> {
    /// Streams the continuation of `prompt` to standard output, and then its speed to standard error.
    pub fn reply(&mut self, prompt: &[u32]) -> Result<String> {
        let start = Instant::now();
        let evaluated = self.session.prompt(prompt)?;
        let mut reply = Reply::new(self.tokenizer, self.stops.clone());
        if let Some(syntax) = &self.channels {
            reply = reply.in_chat(syntax, prompt, ToolUse::None);
        }
        let mut printer = Printer::default();
        let mut times = Vec::new();
        let mut has_ended = false;
        // The last token is drawn but never evaluated, so it takes no room.
        let room = self.context - prompt.len() + 1;
        for token in self.session.generate(&mut self.sampler).take(self.max_tokens.min(room)) {
            let token = token?;
            times.push(Instant::now());
            let is_end = self.tokenizer.is_end(token);
            if !is_end {
                printer.print(reply.push(token))?;
            }
            has_ended = is_end || reply.has_stopped() || self.interrupted.load(Ordering::Relaxed);
            if has_ended {
                break;
            }
        }
        printer.print(reply.finish())?;
        let text = printer.content;
        writeln!(io::stdout())?;

        // The first token comes from the prompt's own pass, so it ends the one timing and starts the other.
        let [first, later @ ..] = times.as_slice() else { return Ok(text) };
        let mut summary = format!("{}: prompt {}", self.device, rate(evaluated, start, *first));
        if let Some(last) = later.last() {
            summary += &format!(", decode {}", rate(later.len(), *first, *last));
        }
        if !has_ended && times.len() < self.max_tokens {
            summary += "; stopped at the end of the model's context";
        }
        writeln!(io::stderr(), "{summary}")?;
        Ok(text)
    }
}

/// Sends content to standard output, and reasoning to standard error.
#[derive(Default)]
struct Printer {
    content: String,
    is_reasoning: bool,
}

impl Printer {
    fn print(&mut self, parts: Vec<Part>) -> io::Result<()> {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    self.is_reasoning = true;
                    write!(io::stderr(), "{text}")?;
                }
                Part::Content(text) => {
                    if mem::take(&mut self.is_reasoning) {
                        writeln!(io::stderr(), "\n")?;
                    }
                    write!(io::stdout(), "{text}")?;
                    self.content += &text;
                }
                Part::ToolCall(_) => unreachable!("there are no tools"),
            }
        }
        io::stdout().flush()
    }
}

fn rate(tokens: usize, from: Instant, to: Instant) -> String {
    format!("{tokens} tokens at {:.1} tokens/s", tokens as f64 / (to - from).as_secs_f64())
}

//! From the tokens of a reply to what its reader gets, as they come: text that ends at a stop string, and in a chat the
//! reasoning and the tool calls apart from the rest.

mod calls;
mod parser;
mod syntax;

pub use self::calls::ToolCall;
use self::parser::Parser;
pub use self::parser::ToolUse;
pub use self::syntax::Syntax;
use crate::{Decoder, Tokenizer};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// What the model says.
    Content(String),
    /// What it thinks before that.
    Reasoning(String),
    /// A whole call of a tool.
    ToolCall(ToolCall),
}

impl Part {
    /// The content among `parts`, as one text.
    pub fn content_of(parts: Vec<Self>) -> String {
        parts.into_iter().filter_map(|part| if let Self::Content(text) = part { Some(text) } else { None }).collect()
    }
}

/// Reads a reply a token at a time. Text that may be the start of a stop string or of a marker is held back until that
/// is known.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    stops: Vec<String>,
    held: String,
    has_stopped: bool,
    parser: Option<Parser<'a>>,
}

impl<'a> Reply<'a> {
    /// A reply that is all content, and ends before the first of `stops`.
    pub fn new(tokenizer: &'a Tokenizer, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { tokenizer, decoder: tokenizer.decoder(), stops, held: String::new(), has_stopped: false, parser: None }
    }

    /// Makes it the reply to a chat whose tokens are `prompt`.
    pub fn in_chat(self, syntax: &'a Syntax, prompt: &[u32], tools: ToolUse) -> Self {
        Self { parser: Some(Parser::new(syntax, syntax.is_thinking_after(self.tokenizer, prompt), tools)), ..self }
    }

    /// Whether a stop string has come. Later tokens are ignored.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The parts that `token` completes.
    pub fn push(&mut self, token: u32) -> Vec<Part> {
        if self.has_stopped {
            return Vec::new();
        }
        // A marker may be a special token, which has no text.
        match self.parser.as_ref().and_then(|parser| parser.marker(token)) {
            Some(marker) => self.held += marker,
            None => self.held += &self.decoder.push(token),
        }
        let ready = match self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            Some(end) => {
                self.has_stopped = true;
                self.held.truncate(end);
                end
            }
            None => self.stops.iter().map(|stop| before_partial(&self.held, stop)).min().unwrap_or(self.held.len()),
        };
        let text: String = self.held.drain(..ready).collect();
        match &mut self.parser {
            Some(parser) => parser.push(&text),
            None => content(text),
        }
    }

    /// What was held back when the reply ended.
    pub fn finish(self) -> Vec<Part> {
        let rest = if self.has_stopped { String::new() } else { self.held + &self.decoder.finish() };
        match self.parser {
            Some(parser) => parser.finish(&rest),
            None => content(rest),
        }
    }
}

fn content(text: String) -> Vec<Part> {
    if text.is_empty() { Vec::new() } else { vec![Part::Content(text)] }
}

/// The length of `text` without its longest end that is a start of `marker`.
fn before_partial(text: &str, marker: &str) -> usize {
    let mut starts = (text.len().saturating_sub(marker.len())..text.len()).filter(|&at| text.is_char_boundary(at));
    starts.find(|&at| marker.starts_with(&text[at..])).unwrap_or(text.len())
}

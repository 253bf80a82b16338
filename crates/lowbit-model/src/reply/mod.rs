//! From the tokens of a reply to what its reader gets, as they come: text that ends at a stop string, and in a chat the
//! reasoning and the tool calls apart from the rest.

mod calls;
mod parser;
mod syntax;

use std::mem;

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
    stops: Stops,
    parser: Option<Parser<'a>>,
}

impl<'a> Reply<'a> {
    /// A reply that is all content, and ends before the first of `stops`.
    pub fn new(tokenizer: &'a Tokenizer, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        let stops = Stops { texts: stops, held: String::new(), has_stopped: false };
        Self { tokenizer, decoder: tokenizer.decoder(), stops, parser: None }
    }

    /// Makes it the reply to a chat whose tokens are `prompt`.
    pub fn in_chat(self, syntax: &'a Syntax, prompt: &[u32], tools: ToolUse) -> Self {
        Self { parser: Some(Parser::new(syntax, syntax.is_thinking_after(self.tokenizer, prompt), tools)), ..self }
    }

    /// Whether a stop string has come. Later tokens are ignored.
    pub fn has_stopped(&self) -> bool {
        self.stops.has_stopped
    }

    /// The parts that `token` completes.
    pub fn push(&mut self, token: u32) -> Vec<Part> {
        // A marker may be a special token, which has no text.
        let text = match self.parser.as_ref().and_then(|parser| parser.marker(token)) {
            Some(marker) => marker.into(),
            None => self.decoder.push(token),
        };
        let parts = match &mut self.parser {
            Some(parser) => parser.push(&text),
            None => content(text),
        };
        self.stops.apply(parts)
    }

    /// What was held back when the reply ended.
    pub fn finish(mut self) -> Vec<Part> {
        let rest = self.decoder.finish();
        let parts = match self.parser {
            Some(parser) => parser.finish(&rest),
            None => content(rest),
        };
        let mut parts = self.stops.apply(parts);
        parts.extend(content(self.stops.held));
        parts
    }
}

/// Ends the content before a stop string. Reasoning and tool calls may hold one.
struct Stops {
    texts: Vec<String>,
    /// Content that may be the start of one.
    held: String,
    has_stopped: bool,
}

impl Stops {
    fn apply(&mut self, parts: Vec<Part>) -> Vec<Part> {
        let mut passed = Vec::new();
        for part in parts {
            match part {
                _ if self.has_stopped => break,
                Part::Content(text) => {
                    self.held += &text;
                    let (ready, is_found) = before_any(&self.held, &self.texts);
                    passed.extend(content(self.held.drain(..ready).collect()));
                    if is_found {
                        self.has_stopped = true;
                        self.held.clear();
                    }
                }
                other => passed.extend(content(mem::take(&mut self.held)).into_iter().chain([other])),
            }
        }
        passed
    }
}

fn content(text: String) -> Vec<Part> {
    if text.is_empty() { Vec::new() } else { vec![Part::Content(text)] }
}

/// How much of `text` is known to come before any of `markers`, and whether one has come.
fn before_any(text: &str, markers: &[impl AsRef<str>]) -> (usize, bool) {
    let markers = markers.iter().map(AsRef::as_ref);
    match markers.clone().filter_map(|marker| text.find(marker)).min() {
        Some(start) => (start, true),
        None => (markers.map(|marker| before_partial(text, marker)).min().unwrap_or(text.len()), false),
    }
}

/// The length of `text` without its longest end that is a start of `marker`.
fn before_partial(text: &str, marker: &str) -> usize {
    let mut starts = (text.len().saturating_sub(marker.len())..text.len()).filter(|&at| text.is_char_boundary(at));
    starts.find(|&at| marker.starts_with(&text[at..])).unwrap_or(text.len())
}

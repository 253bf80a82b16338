//! From the tokens of a reply to what its reader gets, as they come: text that ends at a stop string, and in a chat the
//! reasoning and the tool calls apart from the rest.

mod calls;
mod harmony;
mod literal;
mod parser;
mod syntax;
mod xml;

use std::mem;

pub use self::calls::{CallFormat, ToolCall};
use self::harmony::Harmony;
use self::parser::Parser;
pub use self::parser::ToolUse;
pub use self::syntax::Syntax;
use crate::{Decoder, Event, Finish, Result, Token, Tokenizer};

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

/// What an [`Event`] adds to a reply.
#[derive(Debug)]
#[non_exhaustive]
pub struct Addition {
    /// The parts that it completes. With an ending, they include all that was held back.
    pub parts: Vec<Part>,
    /// Its token, unless that is an end token.
    pub token: Option<Token>,
    /// Why the reply is over, if it is. After a stop string, the engine still has the request to cancel.
    pub ending: Option<Ending>,
}

/// Why a reply is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token or a stop string has come.
    Stop,
    /// It has its most tokens, or fills the context.
    Length,
}

/// How a reply's text is cut into parts.
enum Cutter<'a> {
    AllContent,
    Markers(Parser<'a>),
    Harmony(Harmony, &'a Syntax),
}

/// Reads a reply a token at a time. Text that may be the start of a stop string or of a marker is held back until that
/// is known.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    stops: Stops,
    cutter: Cutter<'a>,
}

impl<'a> Reply<'a> {
    /// A reply that is all content, and ends before the first of `stops`.
    pub fn new(tokenizer: &'a Tokenizer, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        let stops = Stops { texts: stops, held: String::new(), has_stopped: false };
        Self { tokenizer, decoder: tokenizer.decoder(), stops, cutter: Cutter::AllContent }
    }

    /// Makes it the reply to a chat whose tokens are `prompt`.
    pub fn in_chat(mut self, syntax: &'a Syntax, prompt: &[u32], tools: ToolUse) -> Self {
        if syntax.calls != Some(CallFormat::Harmony) {
            self.cutter = Cutter::Markers(Parser::new(syntax, syntax.is_thinking_after(self.tokenizer, prompt), tools));
            return self;
        }
        self.cutter = Cutter::Harmony(Harmony::new(matches!(tools, ToolUse::Auto(_))), syntax);
        // A template may have written more of the first header than the role.
        let last_message =
            prompt.rsplit(|&token| syntax.marker(token) == Some(harmony::START)).next().unwrap_or_default();
        if last_message.iter().any(|&token| syntax.marker(token) == Some(harmony::CHANNEL)) {
            last_message.iter().for_each(|&token| drop(self.cut(token)));
        }
        self
    }

    /// Whether a stop string has come. Later tokens are ignored.
    pub fn has_stopped(&self) -> bool {
        self.stops.has_stopped
    }

    /// The parts that `token` completes.
    pub fn push(&mut self, token: u32) -> Vec<Part> {
        let parts = self.cut(token);
        self.stops.apply(parts)
    }

    /// Takes what a step of an engine did for the reply's request. The error is that of a request that has failed.
    pub fn push_event(&mut self, event: Event) -> Result<Addition> {
        let (token, mut ending) = match event.finish {
            Some(Finish::Failed(error)) => return Err(error),
            Some(Finish::End) => (None, Some(Ending::Stop)),
            Some(Finish::Length) => (event.token, Some(Ending::Length)),
            None => (event.token, None),
        };
        let mut parts = token.as_ref().map_or_else(Vec::new, |token| self.push(token.id));
        if ending.is_some() {
            parts.extend(self.flush());
        }
        if self.has_stopped() {
            ending = Some(Ending::Stop);
        }
        Ok(Addition { parts, token, ending })
    }

    /// What was held back when the reply ended.
    pub fn finish(mut self) -> Vec<Part> {
        self.flush()
    }

    fn flush(&mut self) -> Vec<Part> {
        let rest = mem::replace(&mut self.decoder, self.tokenizer.decoder()).finish();
        let mut parts = self.cutter.push(rest);
        match &mut self.cutter {
            Cutter::AllContent => {}
            Cutter::Markers(parser) => parts.extend(parser.finish()),
            Cutter::Harmony(harmony, _) => parts.extend(harmony.finish()),
        }
        let mut parts = self.stops.apply(parts);
        parts.extend(content(mem::take(&mut self.stops.held)));
        parts
    }

    fn cut(&mut self, token: u32) -> Vec<Part> {
        // A marker may be a special token, which has no text.
        let marked = match &mut self.cutter {
            Cutter::AllContent => None,
            Cutter::Markers(parser) => parser.marker(token).map(|marker| parser.push(marker)),
            Cutter::Harmony(harmony, syntax) => syntax.marker(token).map(|marker| harmony.push_marker(marker)),
        };
        marked.unwrap_or_else(|| self.cutter.push(self.decoder.push(token)))
    }
}

impl Cutter<'_> {
    fn push(&mut self, text: String) -> Vec<Part> {
        match self {
            Self::AllContent => content(text),
            Self::Markers(parser) => parser.push(&text),
            Self::Harmony(harmony, _) => harmony.push(&text),
        }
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Part;

    /// `text`, cut at those of `cuts` where it can be.
    pub fn pieces<'a>(text: &'a str, cuts: &BTreeSet<usize>) -> Vec<&'a str> {
        let inner = cuts.iter().copied().filter(|&at| text.is_char_boundary(at));
        let bounds = Vec::from_iter([0].into_iter().chain(inner).chain([text.len()]));
        bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
    }

    /// The reasoning, the content and the calls.
    pub fn summary(parts: Vec<Part>) -> [String; 3] {
        let mut texts = <[String; 3]>::default();
        for part in parts {
            match part {
                Part::Reasoning(text) => texts[0] += &text,
                Part::Content(text) => texts[1] += &text,
                Part::ToolCall(call) => texts[2] += &format!("{}{}", call.name, call.arguments),
            }
        }
        texts
    }
}

//! Cuts the text of a chat's reply into reasoning, content and tool calls, in that order.

use std::mem;

use serde_json::Value;

use super::calls::{CallFormat, json_calls};
use super::{Part, Syntax, before_any, content};

/// Whether a reply may call tools.
#[derive(Clone, Debug, Default)]
pub enum ToolUse {
    /// Whatever looks like a call is content.
    #[default]
    None,
    /// It may call these, in the model's own syntax. Each is as in OpenAI's API.
    Auto(Vec<Value>),
    /// After any reasoning it is a call as a JSON object, or a list of such, because a constraint makes it so.
    Forced,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before the first word of the reply, which may open the reasoning.
    Start,
    Reasoning,
    /// Before the first word after any reasoning.
    Answer,
    Content,
    /// The rest is kept until the reply ends, and is content after all if it is no call.
    Calls,
}

pub(super) struct Parser<'a> {
    syntax: &'a Syntax,
    tools: ToolUse,
    state: State,
    held: String,
    /// Whether white space is dropped until the next word.
    trims: bool,
}

impl<'a> Parser<'a> {
    pub fn new(syntax: &'a Syntax, is_thinking: bool, tools: ToolUse) -> Self {
        let state = if is_thinking { State::Reasoning } else { State::Start };
        Self { syntax, tools, state, held: String::new(), trims: is_thinking }
    }

    /// The spelling of a token that is a marker here.
    pub fn marker(&self, token: u32) -> Option<&'static str> {
        let (_, marker) = self.syntax.tokens.iter().find(|(known, _)| *known == token)?;
        let is_reasoning = self.syntax.reasoning.is_some_and(|markers| markers.contains(marker));
        (is_reasoning || self.format().is_some()).then_some(marker)
    }

    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held += text;
        let mut parts = Vec::new();
        while let Some(state) = self.advance(&mut parts) {
            self.state = state;
        }
        parts
    }

    pub fn finish(mut self, text: &str) -> Vec<Part> {
        let mut parts = self.push(text);
        let (calls, rest) = match (self.state, &self.tools, self.format()) {
            (State::Reasoning, ..) => {
                parts.extend(reasoning(self.held.trim_end()));
                return parts;
            }
            (State::Calls, ToolUse::Auto(tools), Some(format)) => format.parse(&self.held, tools),
            (State::Calls, ..) => json_calls(&self.held).unwrap_or((Vec::new(), &self.held)),
            _ => (Vec::new(), self.held.as_str()),
        };
        let rest = if calls.is_empty() { rest } else { rest.trim() };
        parts.extend(calls.into_iter().map(Part::ToolCall).chain(content(rest.into())));
        parts
    }

    /// Gives out what it can in this state, and then the next state, unless that takes more text.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        if self.trims {
            self.held = self.held.trim_start().into();
            self.trims = self.held.is_empty();
        }
        let word = self.held.trim_start();
        match self.state {
            State::Start => {
                let Some([open, _]) = self.syntax.reasoning else { return Some(State::Answer) };
                if let Some(rest) = word.strip_prefix(open) {
                    (self.held, self.trims) = (rest.into(), true);
                    return Some(State::Reasoning);
                }
                (!open.starts_with(word)).then_some(State::Answer)
            }
            State::Reasoning => {
                let [_, close] = self.syntax.reasoning?;
                let (text, has_ended) = self.take_before(&[close]);
                parts.extend(reasoning(&text));
                has_ended.then(|| {
                    (self.held, self.trims) = (self.held.trim_start()[close.len()..].into(), true);
                    State::Answer
                })
            }
            State::Answer => match (&self.tools, self.format()) {
                (ToolUse::Forced, _) => Some(State::Calls),
                (_, Some(CallFormat::Llama)) if word.is_empty() => None,
                (_, Some(CallFormat::Llama)) if word.starts_with('{') => Some(State::Calls),
                _ => Some(State::Content),
            },
            State::Content => {
                let (text, has_ended) = match self.format() {
                    Some(format) => self.take_before(format.openers()),
                    None => (mem::take(&mut self.held), false),
                };
                parts.extend(content(text));
                has_ended.then_some(State::Calls)
            }
            State::Calls => None,
        }
    }

    /// Takes the text that is known to come before any of `markers` and the white space in front of it, and says
    /// whether one has come.
    fn take_before(&mut self, markers: &[&str]) -> (String, bool) {
        let (before, is_found) = before_any(&self.held, markers);
        let end = self.held[..before].trim_end().len();
        (self.held.drain(..end).collect(), is_found)
    }

    fn format(&self) -> Option<CallFormat> {
        self.syntax.calls.filter(|_| matches!(self.tools, ToolUse::Auto(_)))
    }
}

fn reasoning(text: &str) -> Option<Part> {
    (!text.is_empty()).then(|| Part::Reasoning(text.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::CallFormat::*;
    use super::*;

    /// The reasoning, the content and the calls of a reply that comes in these pieces.
    fn read(format: CallFormat, is_thinking: bool, pieces: &[&str]) -> [String; 3] {
        let syntax = Syntax { reasoning: Some(["<think>", "</think>"]), calls: Some(format), ..Syntax::default() };
        let parameters = json!({
            "properties": { "a": { "type": "string" }, "c": { "$ref": "#/$defs/C" }, "d": { "type": ["string", "null"] } },
            "$defs": { "C": { "anyOf": [{ "type": "string" }, { "$ref": "#/$defs/C" }] } },
        });
        let tools = ToolUse::Auto(vec![json!({ "function": { "name": "f", "parameters": parameters } })]);
        let mut parser = Parser::new(&syntax, is_thinking, tools);
        let mut parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece)));
        parts.extend(parser.finish(""));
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

    #[rustfmt::skip]
    const CASES: &[(CallFormat, bool, &str, [&str; 3])] = &[
        (Hermes, false, " Just <b>é</b> <tool text \n", ["", " Just <b>é</b> <tool text \n", ""]),
        (Hermes, false, "<think>\nHm, é.\n</think>\n\nYes <think>", ["Hm, é.", "Yes <think>", ""]),
        (Hermes, true, "\nNot <tool_call> yet</thi", ["Not <tool_call> yet</thi", "", ""]),
        (Hermes, false, "Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": \"</tool_call>\", \"a\": 1}}\n</tool_call>\n\
            <tool_call>{\"name\": \"g\"}</tool_call>\n", ["", "Wait.", r#"f{"z": "</tool_call>", "a": 1}g{}"#]),
        (Hermes, false, "A <tool_call>{\"name\": \"f\", \"argu", ["", "A <tool_call>{\"name\": \"f\", \"argu", ""]),
        (Xml, true, "x</think><tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n\
            </function>\n</tool_call>", ["x", "", r#"f{"a": "1", "b": true}"#]),
        (Xml, false, "<tool_call><function=f><parameter=c>3.10</parameter><parameter=d>None</parameter>\
            <parameter=e>3.10</parameter></function>", ["", "", r#"f{"c": "3.10", "d": null, "e": 3.10}"#]),
        (Granite, false, r#"<tool_call>[{"name": "f", "arguments": {"n": 123456789012345678901234}}]"#,
            ["", "", r#"f{"n": 123456789012345678901234}"#]),
        (Granite, false, r#"<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": "{}"}]"#, ["", "", "f{}g{}"]),
        (MistralList, false, r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": []}}] Done."#, ["", "Done.", r#"f{"a": []}"#]),
        (MistralNamed, false, "[TOOL_CALLS]f[CALL_ID]123[ARGS]{}[TOOL_CALLS]g[ARGS]{}", ["", "", "f{}g{}"]),
        (Llama, false, r#"<|python_tag|>{"name": "f", "parameters": {"a": "b"}}"#, ["", "", r#"f{"a": "b"}"#]),
        (Llama, false, r#" {"name": "f", "parameters": {}}; {"name": "f"}"#, ["", "", "f{}f{}"]),
        (Llama, false, r#"{"name": "Ada"}"#, ["", r#"{"name": "Ada"}"#, ""]),
    ];

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_reply_reads_the_same_wherever_it_is_cut(cuts in prop::collection::btree_set(0..140_usize, 0..100)) {
            for &(format, is_thinking, text, expected) in CASES {
                let inner = cuts.iter().copied().filter(|&at| text.is_char_boundary(at));
                let bounds = Vec::from_iter([0].into_iter().chain(inner).chain([text.len()]));
                let pieces = Vec::from_iter(bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]));
                prop_assert_eq!(read(format, is_thinking, &pieces), expected);
            }
        }
    }
}

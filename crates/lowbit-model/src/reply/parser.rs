//! Cuts the text of a chat's reply into reasoning, content and tool calls, in that order.

use std::mem;

use serde_json::Value;

use super::calls::CallFormat;
use super::syntax::RESPONSE;
use super::{Part, Syntax, before_any, content};

/// Whether a reply may call tools.
#[derive(Clone, Debug, Default)]
pub enum ToolUse {
    /// Whatever looks like a call is content.
    #[default]
    None,
    /// It may call these, in the model's own syntax. Each is as in OpenAI's API.
    Auto(Vec<Value>),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before the first word of the reply, which may open the reasoning.
    Start,
    /// After the opening marker, where its label may come.
    Label,
    Reasoning,
    /// Before the first word after any reasoning.
    Answer,
    Content,
    /// Content, after the opening tag of a response.
    Response,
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
        let marker = self.syntax.marker(token)?;
        let is_reasoning = self.syntax.reasoning.is_some_and(|markers| [markers.open, markers.close].contains(&marker));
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

    pub fn finish(&mut self) -> Vec<Part> {
        let held = mem::take(&mut self.held);
        let (calls, rest) = match (self.state, &self.tools, self.format()) {
            (State::Label | State::Reasoning, ..) => return Vec::from_iter(reasoning(held.trim_end())),
            (State::Calls, ToolUse::Auto(tools), Some(format)) => format.parse(&held, tools),
            _ => (Vec::new(), held.as_str()),
        };
        let rest = if calls.is_empty() { rest } else { rest.trim() };
        calls.into_iter().map(Part::ToolCall).chain(content(rest.into())).collect()
    }

    /// Gives out what it can in this state, and then the next state, unless that takes more text.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        if self.trims {
            self.held = self.held.trim_start().into();
            self.trims = self.held.is_empty();
        }
        match self.state {
            State::Start => match self.syntax.reasoning {
                Some(markers) => Some(if self.skip(markers.open)? { State::Label } else { State::Answer }),
                None => Some(State::Answer),
            },
            State::Label => self.skip(self.syntax.reasoning?.label).map(|_| State::Reasoning),
            State::Reasoning => {
                let close = self.syntax.reasoning?.close;
                let (text, has_ended) = self.take_before(&[close]);
                parts.extend(reasoning(&text));
                (has_ended && self.skip(close)?).then_some(State::Answer)
            }
            State::Answer if self.syntax.wraps_answers => {
                Some(if self.skip(RESPONSE[0])? { State::Response } else { State::Content })
            }
            State::Answer if self.format() == Some(CallFormat::Llama) => {
                let first = self.held.trim_start().chars().next()?;
                Some(if first == '{' { State::Calls } else { State::Content })
            }
            State::Answer => Some(State::Content),
            State::Response => {
                let openers = self.format().map_or(&[][..], CallFormat::openers);
                let (text, has_ended) = self.take_before(&[openers, &RESPONSE[1..]].concat());
                parts.extend(content(text));
                has_ended.then(|| if self.skip(RESPONSE[1]) == Some(true) { State::Content } else { State::Calls })
            }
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

    /// Drops `marker` and the white space around it if it comes next, and says whether it did, once that is known.
    fn skip(&mut self, marker: &str) -> Option<bool> {
        let word = self.held.trim_start();
        let Some(rest) = word.strip_prefix(marker) else { return (!marker.starts_with(word)).then_some(false) };
        self.held = rest.into();
        self.trims = true;
        Some(true)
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
    use crate::reply::syntax::{GEMMA, THINK};
    use crate::reply::tests::{pieces, summary};

    /// The reasoning, the content and the calls of a reply that comes in these pieces.
    fn read(format: CallFormat, is_thinking: bool, pieces: &[&str]) -> [String; 3] {
        let reasoning = Some(if format == Gemma { GEMMA } else { THINK });
        let syntax = Syntax { reasoning, calls: Some(format), wraps_answers: format == Granite, tokens: Vec::new() };
        let parameters = json!({
            "properties": { "a": { "type": "string" }, "c": { "$ref": "#/$defs/C" }, "d": { "type": ["string", "null"] } },
            "$defs": { "C": { "anyOf": [{ "type": "string" }, { "$ref": "#/$defs/C" }] } },
        });
        let tools = ToolUse::Auto(vec![json!({ "function": { "name": "f", "parameters": parameters } })]);
        let mut parser = Parser::new(&syntax, is_thinking, tools);
        let mut parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece)));
        parts.extend(parser.finish());
        summary(parts)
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
        (Xml, false, "<tool_call><function=f><parameter=e>\n[\"</parameter>\"]\n</parameter></function>",
            ["", "", r#"f{"e": ["</parameter>"]}"#]),
        (Xml, false, r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#, ["", "", r#"f{"a": 1}"#]),
        (Granite, false, "<think>Hm.</think> <response>\nYes <b>\n</response>\n", ["Hm.", "Yes <b>", ""]),
        (Granite, false, "<res ponse></response>", ["", "<res ponse></response>", ""]),
        (Granite, false, r#"<response>So <|tool_call|>[{"name": "f"}]"#, ["", "So", "f{}"]),
        (Phi, false, r#"<|tool_call|>[{"name": "f", "arguments": {"a": "é"}}]<|/tool_call|>"#, ["", "", r#"f{"a": "é"}"#]),
        (Gemma, false, "<|channel>thought\nthought, é\n<channel|>Yes", ["thought, é", "Yes", ""]),
        (Gemma, false, "<|channel>thought\n<channel|>Yes", ["", "Yes", ""]),
        (Gemma, false, "<|channel>Though<channel|>", ["Though", "", ""]),
        (Gemma, true, r#"x<channel|>So<|tool_call>call:f{a:<|"|>"\n},<|"|>,b c:[1.50,{d:true,e:None}],f:{}}<tool_call|>"#,
            ["x", "So", r#"f{"a": "\"\\n},", "b c": [1.50, {"d": true, "e": null}], "f": {}}"#]),
        (Gemma, false, "<|tool_call>call:f{}<tool_call|><|tool_call>call:g.h{}<tool_call|>", ["", "", "f{}g.h{}"]),
        (Gemma, false, r#"<|tool_call>call:f{a:<|"|>cut"#, ["", r#"<|tool_call>call:f{a:<|"|>cut"#, ""]),
        (Python, false, r#"<|tool_call_start|>[f(a='it's\n\d', b=[True, (.5,)], c={"k": "\ud83d\ude00"}), g()]<|tool_call_end|>So"#,
            ["", "So", r#"f{"a": "it's\n\\d", "b": [true, [0.5]], "c": {"k": "😀"}}g{}"#]),
        (Python, false, r#"<|tool_call_start|>[{"name": "f"}, g(a='', b="""x"y""")]"#, ["", "", r#"f{}g{"a": "", "b": "x\"y"}"#]),
        (Python, false, "<|tool_call_start|>[f(1)]", ["", "<|tool_call_start|>[f(1)]", ""]),
        (Llama, false, r#"<|python_tag|>{"name": "f", "parameters": {"a": "b"}}"#, ["", "", r#"f{"a": "b"}"#]),
        (Llama, false, r#" {"name": "f", "parameters": {}}; {"name": "f"}"#, ["", "", "f{}f{}"]),
        (Llama, false, r#"{"name": "Ada"}"#, ["", r#"{"name": "Ada"}"#, ""]),
    ];

    const JUMBLE: &str = concat!(
        r#"(</?think>|</?response>|</?tool_call>|<\|channel>|thought|<channel\|>|<\|tool_call(\||_start\|)?>|<\|"\|>|"#,
        r#"\[TOOL_CALLS\]|call:f|<function=f>|</function>|\{"name": "f"\}|[<\[\](){}=:,'\\ \néf]){0,12}"#
    );

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_reply_reads_the_same_wherever_it_is_cut(cuts in prop::collection::btree_set(0..140_usize, 0..100)) {
            for &(format, is_thinking, text, expected) in CASES {
                prop_assert_eq!(read(format, is_thinking, &pieces(text, &cuts)), expected);
            }
        }

        #[test]
        fn so_does_any_jumble_of_markers(text in JUMBLE, cuts in prop::collection::btree_set(0..140_usize, 0..100)) {
            for format in [Hermes, Xml, Granite, Phi, MistralNamed, Llama, Gemma, Python] {
                prop_assert_eq!(read(format, false, &pieces(&text, &cuts)), read(format, false, &[&text]));
            }
        }
    }
}

//! The ways in which models write tool calls.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::harmony;
use super::literal::{GEMMA_QUOTE, Literals};
use super::xml::xml_call;

/// A model's call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function.
    pub name: String,
    /// A JSON object, with its numbers as the model wrote them.
    pub arguments: String,
}

/// How a model writes a call. After the opener of any but `Harmony`, a call in `Hermes`'s JSON is understood too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallFormat {
    /// Qwen 2.5 and 3, Granite 4 and others: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.
    Hermes,
    /// Qwen 3.5 and Qwen3-Coder: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// Granite 3: `<|tool_call|>[{"name": …, "arguments": {…}}]`, or the same after `<tool_call>`.
    Granite,
    /// Phi-4-mini: `<|tool_call|>[{"name": …, "arguments": {…}}]<|/tool_call|>`.
    Phi,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`.
    MistralList,
    /// `[TOOL_CALLS]NAME[ARGS]{…}`, perhaps with `[CALL_ID]ID` after the name.
    MistralNamed,
    /// Llama 3: the whole reply is `{"name": …, "parameters": {…}}`, perhaps after `<|python_tag|>`.
    Llama,
    /// Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,…}<tool_call|>`.
    Gemma,
    /// LFM2: `<|tool_call_start|>[NAME(KEY='TEXT', …), …]<|tool_call_end|>`.
    Python,
    /// gpt-oss: a message whose header has `to=functions.NAME`, and whose body is the arguments.
    Harmony,
}

impl CallFormat {
    /// `shows` says whether the chat template has a text, and `is_token` whether the vocabulary has it.
    pub(super) fn shown_by(shows: impl Fn(&str) -> bool, is_token: impl Fn(&str) -> bool) -> Option<Self> {
        if shows(harmony::CHANNEL) && harmony::MARKERS.into_iter().all(&is_token) {
            return Some(Self::Harmony);
        }
        if shows("<function=") {
            return shows("<tool_call>").then_some(Self::Xml);
        }
        // LFM2's first templates list the tools and never write a call.
        if shows("List of tools: ") && is_token(Self::Python.opener()) {
            return Some(Self::Python);
        }
        [
            ("<|tool_call>", Self::Gemma),
            ("<|tool_call_start|>", Self::Python),
            ("<tool_call>", Self::Hermes),
            ("<|/tool|>", Self::Phi),
            ("<|tool_call|>", Self::Granite),
            ("[ARGS]", Self::MistralNamed),
            ("[TOOL_CALLS]", Self::MistralList),
            ("\"parameters\": ", Self::Llama),
        ]
        .into_iter()
        .find_map(|(sign, format)| shows(sign).then_some(format))
    }

    /// The marker before a call, or before a list of them.
    pub fn opener(self) -> &'static str {
        self.markers()[0]
    }

    /// The marker after it, if there is one.
    pub fn closer(self) -> Option<&'static str> {
        matches!(self, Self::Hermes | Self::Xml | Self::Phi | Self::Gemma | Self::Python).then(|| self.markers()[1])
    }

    /// Any of these opens a call.
    pub(super) fn openers(self) -> &'static [&'static str] {
        if self == Self::Granite { self.markers() } else { &self.markers()[..1] }
    }

    /// The openers come first, and then any closer.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Xml => &["<tool_call>", "</tool_call>"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Phi => &["<|tool_call|>", "<|/tool_call|>"],
            Self::MistralList => &["[TOOL_CALLS]"],
            Self::MistralNamed => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Llama => &["<|python_tag|>"],
            Self::Gemma => &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
            Self::Python => &["<|tool_call_start|>", "<|tool_call_end|>"],
            Self::Harmony => &harmony::MARKERS,
        }
    }

    /// The calls at the start of `text`, and what follows them. `tools` are the request's, whose schemas say which
    /// parameters are strings.
    pub(super) fn parse<'a>(self, mut text: &'a str, tools: &[Value]) -> (Vec<ToolCall>, &'a str) {
        let mut calls = Vec::new();
        while let Some((more, rest)) = self.parse_one(text.trim_start(), tools) {
            calls.extend(more);
            text = rest;
        }
        (calls, text)
    }

    fn parse_one<'a>(self, text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
        let text = match self {
            Self::Llama => text.trim_start_matches(self.opener()).trim_start_matches(';'),
            _ => self.openers().iter().find_map(|opener| text.strip_prefix(opener))?,
        };
        let (calls, rest) = json_calls(text).or_else(|| self.native_calls(text, tools))?;
        // Without a marker, only the name of a tool tells a call from an answer in JSON.
        let is_known = |call: &ToolCall| tools.iter().any(|tool| tool["function"]["name"] == *call.name);
        // A model whose format has no closer may still write Hermes's.
        let rest = rest.trim_start().strip_prefix(self.closer().unwrap_or("</tool_call>")).unwrap_or(rest);
        (self != Self::Llama || calls.iter().all(is_known)).then_some((calls, rest))
    }

    /// The calls after an opener that are not in JSON, and what follows them.
    fn native_calls<'a>(self, text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
        let (name, arguments, rest) = match self {
            Self::Xml => xml_call(text, tools)?,
            Self::MistralNamed => {
                let (head, arguments) = text.split_once("[ARGS]")?;
                let (arguments, rest) = leading_json(arguments)?;
                (head.split("[CALL_ID]").next()?.trim(), arguments.get().into(), rest)
            }
            Self::Gemma => {
                let mut text = Literals(text);
                let (name, arguments) = text.gemma_call()?;
                (name, arguments, text.0)
            }
            Self::Python => return python_calls(text),
            _ => return None,
        };
        Some((vec![call(name, &arguments)?], rest))
    }
}

/// A list of calls in Python's notation or in JSON, and what follows.
fn python_calls(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    let item = |text: &mut Literals| match json_calls(text.0) {
        Some((calls, rest)) => {
            text.0 = rest;
            Some(calls)
        }
        None => text.python_call().and_then(|(name, arguments)| Some(vec![call(name, &arguments)?])),
    };
    let mut text = Literals(text);
    let calls = if text.eat("[") { text.list("]", item)?.concat() } else { item(&mut text)? };
    (!calls.is_empty()).then_some((calls, text.0))
}

/// A call as a JSON object, or a list of such, and what follows.
fn json_calls(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    #[derive(Deserialize)]
    struct Written<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }

    let (json, rest) = leading_json(text)?;
    let json = json.get();
    let written: Vec<Written> =
        if json.starts_with('[') { serde_json::from_str(json).ok()? } else { vec![serde_json::from_str(json).ok()?] };
    let calls = written.iter().map(|one| call(&one.name, one.arguments.map_or("{}", RawValue::get)));
    Some((calls.collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())?, rest))
}

/// `arguments` is JSON: an object, or a string that holds one.
pub(super) fn call(name: &str, arguments: &str) -> Option<ToolCall> {
    let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
    let is_object = serde_json::from_str(&arguments).is_ok_and(|value: Value| value.is_object());
    is_object.then(|| ToolCall { name: name.into(), arguments })
}

pub(super) fn leading_json(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

//! The ways in which models write tool calls.

use serde_json::{Map, Value};

/// A model's call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallFormat {
    /// Qwen, Granite 4 and others: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.
    Hermes,
    /// Qwen3-Coder: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// Granite 3: `<|tool_call|>[{"name": …, "arguments": {…}}]`.
    Granite,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`.
    MistralList,
    /// `[TOOL_CALLS]NAME[ARGS]{…}`, perhaps with `[CALL_ID]ID` after the name.
    MistralNamed,
    /// Llama 3: the whole reply is `{"name": …, "parameters": {…}}`, perhaps after `<|python_tag|>`.
    Llama,
}

impl CallFormat {
    /// `shows` says whether the chat template has a text.
    pub fn shown_by(shows: impl Fn(&str) -> bool) -> Option<Self> {
        [
            ("<function=", Self::Xml),
            ("<tool_call>", Self::Hermes),
            ("<|tool_call|>", Self::Granite),
            ("[ARGS]", Self::MistralNamed),
            ("[TOOL_CALLS]", Self::MistralList),
            ("\"parameters\": ", Self::Llama),
        ]
        .into_iter()
        .find_map(|(sign, format)| shows(sign).then_some(format))
    }

    /// The first opens a call.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Xml => &["<tool_call>", "</tool_call>"],
            Self::Granite => &["<|tool_call|>"],
            Self::MistralList => &["[TOOL_CALLS]"],
            Self::MistralNamed => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Llama => &["<|python_tag|>"],
        }
    }

    /// Whether the opening marker is always there, and JSON follows it.
    pub fn is_json(self) -> bool {
        matches!(self, Self::Hermes | Self::Granite | Self::MistralList)
    }

    /// The calls at the start of `text`, and what follows them. `tools` are the request's, whose schemas say which
    /// parameters are strings.
    pub fn parse<'a>(self, mut text: &'a str, tools: &[Value]) -> (Vec<ToolCall>, &'a str) {
        let mut calls = Vec::new();
        while let Some((more, rest)) = self.parse_one(text.trim_start(), tools) {
            calls.extend(more);
            text = rest;
        }
        (calls, text)
    }

    fn parse_one<'a>(self, text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
        let text = match self {
            Self::Llama => text.trim_start_matches(self.markers()[0]).trim_start_matches(';'),
            _ => text.strip_prefix(self.markers()[0])?,
        };
        let (calls, rest) = match self {
            Self::Xml => xml_call(text, tools)?,
            Self::MistralNamed => {
                let (head, arguments) = text.split_once("[ARGS]")?;
                let (arguments, rest) = leading_json(arguments)?;
                (vec![call(head.split("[CALL_ID]").next()?.trim(), &arguments)?], rest)
            }
            _ => json_calls(text)?,
        };
        // Without a marker, only the name of a tool tells a call from an answer in JSON.
        let is_known = |call: &ToolCall| tools.iter().any(|tool| tool["function"]["name"] == *call.name);
        let rest = rest.trim_start().strip_prefix("</tool_call>").unwrap_or(rest);
        (self != Self::Llama || calls.iter().all(is_known)).then_some((calls, rest))
    }
}

/// A call as a JSON object, or a list of such, and what follows.
pub(super) fn json_calls(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    let (json, rest) = leading_json(text)?;
    let one = |object: &Value| {
        let no_arguments = Value::Object(Map::new());
        let arguments = object.get("arguments").or(object.get("parameters")).unwrap_or(&no_arguments);
        call(object["name"].as_str()?, arguments)
    };
    let calls = match &json {
        Value::Array(objects) if !objects.is_empty() => objects.iter().map(one).collect::<Option<_>>()?,
        object => vec![one(object)?],
    };
    Some((calls, rest))
}

fn call(name: &str, arguments: &Value) -> Option<ToolCall> {
    let arguments = match arguments {
        Value::String(encoded) => &serde_json::from_str(encoded).ok()?,
        object => object,
    };
    arguments.is_object().then(|| ToolCall { name: name.into(), arguments: arguments.to_string() })
}

fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

fn xml_call<'a>(text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
    let (name, mut rest) = text.trim_start().strip_prefix("<function=")?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or(&Value::Null);
    let mut arguments = Map::new();
    while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
        let (key, parameter) = parameter.split_once('>')?;
        let (text, after) = parameter.split_once("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let is_string = tool["function"]["parameters"]["properties"][key]["type"] == "string";
        // The template prints booleans and null as Python does.
        let as_json = match text {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let value = serde_json::from_str(as_json).ok().filter(|_| !is_string);
        arguments.insert(key.into(), value.unwrap_or_else(|| text.into()));
        rest = after;
    }
    Some((vec![call(name, &arguments.into())?], rest.trim_start().strip_prefix("</function>")?))
}

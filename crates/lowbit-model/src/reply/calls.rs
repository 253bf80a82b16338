//! The ways in which models write tool calls.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// A model's call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function.
    pub name: String,
    /// A JSON object, with its numbers as the model wrote them.
    pub arguments: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallFormat {
    /// Qwen, Granite 4 and others: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.
    Hermes,
    /// Qwen3-Coder: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// Granite 3: `<|tool_call|>[{"name": …, "arguments": {…}}]`, or the same after `<tool_call>`.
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
        if shows("<function=") {
            return shows("<tool_call>").then_some(Self::Xml);
        }
        [
            ("<tool_call>", Self::Hermes),
            ("<|tool_call|>", Self::Granite),
            ("[ARGS]", Self::MistralNamed),
            ("[TOOL_CALLS]", Self::MistralList),
            ("\"parameters\": ", Self::Llama),
        ]
        .into_iter()
        .find_map(|(sign, format)| shows(sign).then_some(format))
    }

    /// Any of these opens a call.
    pub fn openers(self) -> &'static [&'static str] {
        if self == Self::Granite { self.markers() } else { &self.markers()[..1] }
    }

    /// The openers come first.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Xml => &["<tool_call>", "</tool_call>"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::MistralList => &["[TOOL_CALLS]"],
            Self::MistralNamed => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Llama => &["<|python_tag|>"],
        }
    }

    /// Whether a call always opens with the same marker, and JSON follows it.
    pub fn is_json(self) -> bool {
        matches!(self, Self::Hermes | Self::MistralList)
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
            _ => self.openers().iter().find_map(|opener| text.strip_prefix(opener))?,
        };
        let (calls, rest) = match self {
            Self::Xml => xml_call(text, tools)?,
            Self::MistralNamed => {
                let (head, arguments) = text.split_once("[ARGS]")?;
                let (arguments, rest) = leading_json(arguments)?;
                (vec![call(head.split("[CALL_ID]").next()?.trim(), arguments.get())?], rest)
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
fn call(name: &str, arguments: &str) -> Option<ToolCall> {
    let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
    let is_object = serde_json::from_str(&arguments).is_ok_and(|value: Value| value.is_object());
    is_object.then(|| ToolCall { name: name.into(), arguments })
}

fn leading_json(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

fn xml_call<'a>(text: &'a str, tools: &[Value]) -> Option<(Vec<ToolCall>, &'a str)> {
    let (name, mut rest) = text.trim_start().strip_prefix("<function=")?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or(&Value::Null);
    let schema = &tool["function"]["parameters"];
    let mut members = Vec::new();
    while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
        let (key, parameter) = parameter.split_once('>')?;
        let (text, after) = parameter.split_once("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let types = allowed_types(&schema["properties"][key], schema);
        members.push(format!("{}: {}", Value::from(key), xml_value(text, &types)));
        rest = after;
    }
    let arguments = format!("{{{}}}", members.join(", "));
    Some((vec![call(name, &arguments)?], rest.trim_start().strip_prefix("</function>")?))
}

/// The JSON for a parameter's bare text. It is a string, unless it reads as a value of another type that may stand there.
fn xml_value(text: &str, types: &[&str]) -> String {
    // The template prints booleans and null as Python does.
    let json = match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let may_stand = |value: &Value| {
        let is_integer = types.contains(&"integer") && value.is_i64();
        !types.contains(&"string") || is_integer || (!value.is_string() && types.contains(&type_of(value)))
    };
    if serde_json::from_str(json).is_ok_and(|value| may_stand(&value)) {
        json.into()
    } else {
        Value::from(text).to_string()
    }
}

/// The types that a schema names, itself or through its alternatives and references into `root`.
fn allowed_types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let list = |value: &'a Value| value.as_array().into_iter().flatten();
    let mut types = Vec::new();
    let mut unseen = vec![schema];
    let mut followed = HashSet::new();
    while let Some(schema) = unseen.pop() {
        types.extend(list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str));
        types.extend(list(&schema["enum"]).chain(schema.get("const")).map(type_of));
        unseen.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| list(&schema[key])));
        let reference = schema["$ref"].as_str().filter(|&reference| followed.insert(reference));
        unseen.extend(reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
    }
    types
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

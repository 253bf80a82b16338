//! Qwen's XML-like calls. A value is bare text there, so its type comes from the tool's schema.

use std::collections::HashSet;

use serde_json::Value;

use super::calls::leading_json;
use super::literal::from_python;

const CLOSE: &str = "</parameter>";

/// `<function=NAME>…</function>`, as its name and a JSON object, and what follows.
pub(super) fn xml_call<'a>(text: &'a str, tools: &[Value]) -> Option<(&'a str, String, &'a str)> {
    let (name, mut rest) = text.trim_start().strip_prefix("<function=")?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or(&Value::Null);
    let schema = &tool["function"]["parameters"];
    let mut members = Vec::new();
    while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
        let (key, parameter) = parameter.split_once('>')?;
        let types = allowed_types(&schema["properties"][key], schema);
        // A string inside JSON may spell the closing tag.
        let json_len = match leading_json(parameter) {
            Some((_, after)) if !types.contains(&"string") && after.trim_start().starts_with(CLOSE) => {
                parameter.len() - after.len()
            }
            _ => 0,
        };
        let end = json_len + parameter[json_len..].find(CLOSE)?;
        let text = &parameter[..end];
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        members.push(format!("{}: {}", Value::from(key), xml_value(text, &types)));
        rest = &parameter[end + CLOSE.len()..];
    }
    let arguments = format!("{{{}}}", members.join(", "));
    Some((name, arguments, rest.trim_start().strip_prefix("</function>")?))
}

/// The JSON for a parameter's bare text. It is a string, unless it reads as a value of another type that may stand there.
fn xml_value(text: &str, types: &[&str]) -> String {
    // The template prints booleans and null as Python does.
    let json = from_python(text);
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

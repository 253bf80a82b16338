//! Grammars for tool calls, in the model's own format.
//!
//! Where that cannot say all that a tool's schema asks, the tool's calls are in JSON, which every parser takes.

use lowbit_model::CallFormat;
use serde_json::{Value, json};

use super::arguments::{Arguments, Notation};
use super::lark::{Lark, literal};
use super::schema::{is_plain_name, require_simple};
use crate::Shared;
use crate::error::{ApiError, Result};
use crate::tools::Tools;

/// A reply that is nothing but calls.
pub fn forced(lark: &mut Lark, format: CallFormat, tools: &Tools) -> Result<String> {
    // Models leave a blank line after their reasoning.
    const BLANK: &str = r"/\n\n?/?";
    let body = after_opener(lark, format, tools)?;
    if format == CallFormat::Llama {
        return Ok(body);
    }
    let block = lark.rule(format!("{BLANK} {} {body}", lark.marker(format.opener())));
    Ok(if tools.allows_several && !is_a_list(format) { format!("{block}+") } else { block })
}

/// The token from which on a call that the model chooses to make is held to [`after_opener`].
pub fn trigger(shared: &Shared, format: CallFormat) -> Result<u32> {
    // These have more than one way to start a call.
    let is_certain = !matches!(format, CallFormat::Granite | CallFormat::Llama);
    let token = shared.syntax.token(format.opener()).filter(|_| is_certain);
    token.ok_or_else(|| ApiError::invalid("tools", "with this model, strict needs a tool_choice that is not auto"))
}

/// What follows the format's opener: a call or a list of them, and any closer.
pub fn after_opener(lark: &mut Lark, format: CallFormat, tools: &Tools) -> Result<String> {
    let calls = tools.callable().iter().map(|tool| call(lark, format, tool)).collect::<Result<Vec<_>>>()?;
    let call = lark.any_of(&calls);
    let body = match (is_a_list(format), tools.allows_several) {
        (true, true) => format!(r#""[" {call} (", " {call})* "]""#),
        (true, false) => format!(r#""[" {call} "]""#),
        (false, _) => call,
    };
    // The closer is part of it, because one token often holds both the last brace and the line's end.
    let closer = format.closer().map_or(String::new(), |closer| format!(r#""\n"? {}"#, lark.marker(closer)));
    Ok(lark.rule(format!(r"/[ \n]/? {body} {closer}")))
}

fn is_a_list(format: CallFormat) -> bool {
    matches!(format, CallFormat::Granite | CallFormat::Phi | CallFormat::MistralList | CallFormat::Python)
}

fn call(lark: &mut Lark, format: CallFormat, tool: &Value) -> Result<String> {
    let (name, parameters) = name_and_parameters(tool);
    require_simple(lark.param, &parameters)?;
    let mut native = |notation, open: String, close: &str| -> Result<_> {
        let members = Arguments::new(lark, notation, &parameters).members(&parameters, 0)?;
        Ok(members.map(|members| format!("{} {members} {}", literal(open), literal(close))))
    };
    let native = match format {
        _ if !is_plain_name(name) => None,
        CallFormat::Xml => native(Notation::Xml, format!("<function={name}>\n"), "</function>")?,
        CallFormat::Gemma => native(Notation::Gemma, format!("call:{name}{{"), "}")?,
        CallFormat::Python => native(Notation::Python, format!("{name}("), ")")?,
        CallFormat::MistralNamed => {
            Some(format!("{} {} {}", literal(name), lark.marker("[ARGS]"), lark.json(&parameters)?))
        }
        _ => None,
    };
    if let Some(native) = native {
        return Ok(native);
    }
    let key = if format == CallFormat::Llama { "parameters" } else { "arguments" };
    let opening = literal(format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
    Ok(format!(r#"{opening} {} "}}""#, lark.json(&parameters)?))
}

/// The schema is that of an object, even where the tool leaves that out.
pub fn name_and_parameters(tool: &Value) -> (&str, Value) {
    let mut parameters = match &tool["function"]["parameters"] {
        Value::Null => json!({ "additionalProperties": false }),
        given => given.clone(),
    };
    if let Some(keys) = parameters.as_object_mut() {
        keys.entry("type").or_insert("object".into());
    }
    (tool["function"]["name"].as_str().unwrap_or_default(), parameters)
}

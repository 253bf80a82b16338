//! From OpenAI's messages and tools to what a model's chat template expects.

use lowbit_model::{CallFormat, ChatOptions, Message};
use serde_json::{Map, Value, json};

use crate::Shared;

type Object = Map<String, Value>;

/// The tokens of a chat, or why it has none.
pub fn encode(
    shared: &Shared,
    messages: Vec<Object>,
    mut tools: Vec<Value>,
    mut options: ChatOptions,
) -> Result<Vec<u32>, String> {
    if messages.is_empty() {
        return Err("there are none".into());
    }
    let mut messages = messages.into_iter().map(normalized).collect::<Result<Vec<_>, _>>()?;
    if !tools.is_empty() {
        match shared.syntax.call_format() {
            Some(CallFormat::Phi) => put_in_system_message(&mut messages, &tools),
            // Its template fails on a tool without a description.
            Some(CallFormat::Harmony) => {
                let undescribed = tools.iter_mut().filter(|tool| tool["function"]["description"].is_null());
                undescribed.for_each(|tool| tool["function"]["description"] = "".into());
            }
            _ => {}
        }
        options = options.set("tools", &tools);
    }
    let messages = messages.into_iter().map(|fields| message(shared, fields)).collect::<Result<Vec<_>, _>>()?;
    shared.server.tokenizer.encode_chat_with(&messages, &options).map_err(|cause| cause.to_string())
}

/// A message whose content is one string, and whose calls have objects for their arguments.
fn normalized(mut fields: Object) -> Result<Object, String> {
    fields.retain(|_, value| !value.is_null());
    match fields.get("role").and_then(Value::as_str) {
        Some("developer") => drop(fields.insert("role".into(), "system".into())),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err("a role is system, developer, user, assistant or tool".into()),
    }
    let content = match fields.get("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            texts.collect::<Option<Vec<_>>>().ok_or("only parts of the type text are supported")?.join("\n")
        }
        None if fields["role"] == "assistant" => String::new(),
        _ => return Err("a content is a string, or a list of parts".into()),
    };
    if fields.get("tool_calls").and_then(Value::as_array).is_some_and(Vec::is_empty) {
        fields.remove("tool_calls");
    }
    for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(text) = arguments.as_str()
        {
            let text = if text.trim().is_empty() { "{}" } else { text };
            *arguments =
                serde_json::from_str(text).map_err(|cause| format!("a call's arguments are no JSON: {cause}"))?;
        }
    }
    fields.insert("content".into(), content.into());
    Ok(fields)
}

/// Phi-4-mini's template takes the tools as a text in the system message.
fn put_in_system_message(messages: &mut Vec<Object>, tools: &[Value]) {
    if messages[0]["role"] != "system" {
        let fields = [("role", "system"), ("content", "You are a helpful assistant with some tools.")];
        messages.insert(0, fields.into_iter().map(|(key, text)| (key.into(), text.into())).collect());
    }
    let functions = Value::from_iter(tools.iter().map(|tool| tool["function"].clone()));
    messages[0].insert("tools".into(), functions.to_string().into());
}

/// Gives the reasoning the name that the template knows. Calls that the template would not show go in the content.
fn message(shared: &Shared, mut fields: Object) -> Result<Message, String> {
    let shows = |text| shared.server.tokenizer.template_mentions(text);
    let format = shared.syntax.call_format();
    // gpt-oss's template refuses a call that has both content and reasoning.
    let has_room = format != Some(CallFormat::Harmony) || fields["content"] == "";
    if let Some(reasoning) = fields.get("reasoning_content").filter(|_| has_room && shows(".thinking")).cloned() {
        fields.entry("thinking").or_insert(reasoning);
    }
    let calls = fields.get("tool_calls").and_then(Value::as_array).filter(|_| !shows("tool_calls"));
    let functions = Vec::from_iter(calls.into_iter().flatten().map(|call| call["function"].clone()));
    let message: Message = serde_json::from_value(fields.into()).map_err(|cause| cause.to_string())?;
    let markers = |format: CallFormat| [format.opener(), format.closer().unwrap_or_default()];
    Ok(match format {
        _ if functions.is_empty() => message,
        Some(format @ CallFormat::Python) => {
            let calls = Vec::from_iter(functions.iter().map(python_call));
            message.with_marked(markers(format), &format!("[{}]", calls.join(", ")))
        }
        Some(format @ CallFormat::Phi) => message.with_marked(markers(format), &json!(functions).to_string()),
        // As Granite 3 writes them.
        _ => message.with_marked(["<tool_call>", ""], &json!(functions).to_string()),
    })
}

fn python_call(function: &Value) -> String {
    let argument = |(key, value): (&String, &Value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        json => format!("{key}={json}"),
    };
    let arguments = Vec::from_iter(function["arguments"].as_object().into_iter().flatten().map(argument));
    format!("{}({})", function["name"].as_str().unwrap_or_default(), arguments.join(", "))
}

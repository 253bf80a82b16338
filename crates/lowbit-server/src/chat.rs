//! `/v1/chat/completions`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use lowbit_model::{ChatOptions, Part, Request, Token, ToolUse};
use serde_json::{Map, Value, json};

use crate::choices::{Prompt, Ticket, Update, require_runnable};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::grammar::{guide_for, require_small};
use crate::response::{Format, finite, random_id, respond, token_bytes};
use crate::settings::Settings;
use crate::tools::Tools;
use crate::{Shared, messages, off_thread};

/// Mistral's templates refuse an id of any other length.
const CALL_ID_LEN: usize = 9;

pub async fn complete(State(shared): State<Arc<Shared>>, mut fields: Fields) -> Result<Response> {
    let messages: Vec<Map<_, _>> = fields.required("messages")?;
    let mut options: ChatOptions = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = fields.optional::<String>("reasoning_effort")? {
        if !shared.server.tokenizer.template_mentions("reasoning_effort") {
            return Err(ApiError::invalid("reasoning_effort", "this model's chat template has no such setting"));
        }
        options = options.set("reasoning_effort", effort);
    }
    let mut tools = Tools::take(&mut fields)?;
    tools.allows_several &= shared.syntax.has_parallel_calls();
    let schema = response_schema(&mut fields)?;
    let mut settings = Settings::take(&mut fields, &shared)?;
    settings.max_tokens = fields.within("max_completion_tokens", 1..=usize::MAX)?.or(settings.max_tokens);
    let alternatives = fields.within("top_logprobs", 0..=Request::MAX_ALTERNATIVES)?.unwrap_or(0);
    settings.log_probs = fields.optional("logprobs")?.unwrap_or(false).then_some(alternatives);
    if settings.log_probs.is_none() && alternatives > 0 {
        return Err(ApiError::invalid("top_logprobs", "it needs logprobs to be true"));
    }
    if settings.ignore_eos && (schema.is_some() || tools.required.is_some() || tools.is_strict()) {
        return Err(ApiError::invalid("ignore_eos", "a reply that follows a schema must end"));
    }
    fields.require_all_taken()?;

    let max_calls = if tools.allows_several { usize::MAX } else { 1 };
    let format = Chat { has_log_probs: settings.log_probs.is_some(), max_calls, calls: HashMap::new() };
    let ticket = Ticket::take(&shared, settings.n)?;
    let for_prompt = shared.clone();
    let (prompt, ticket) =
        off_thread(move || Ok((prompt(&for_prompt, messages, options, tools, schema)?, ticket))).await?;
    respond(shared, settings, vec![prompt], ticket, format).await
}

fn response_schema(fields: &mut Fields) -> Result<Option<Value>> {
    const PARAM: &str = "response_format";
    let Some(format) = fields.optional::<Value>(PARAM)? else { return Ok(None) };
    require_small(PARAM, &format)?;
    if format.get("schema").is_some() {
        return Err(ApiError::invalid(PARAM, "a schema goes in json_schema.schema, with the type json_schema"));
    }
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({ "type": "object" }))),
        (Some("json_schema"), schema) if schema.is_object() => Ok(Some(schema.clone())),
        _ => {
            Err(ApiError::invalid(PARAM, "its type must be text, json_object, or json_schema with json_schema.schema"))
        }
    }
}

fn prompt(
    shared: &Shared,
    messages: Vec<Map<String, Value>>,
    options: ChatOptions,
    tools: Tools,
    schema: Option<Value>,
) -> Result<Prompt> {
    if !tools.all.is_empty() && shared.syntax.call_format().is_none() {
        return Err(ApiError::invalid("tools", "this model's chat template has no way to call them that lowbit knows"));
    }
    let tokens = messages::encode(shared, messages, tools.all.clone(), options);
    let tokens = tokens.map_err(|cause| ApiError::invalid("messages", cause))?;
    require_runnable(shared, "messages", &tokens)?;
    let guide = guide_for(shared, &tokens, &tools, schema.as_ref())?;
    let tools = if tools.all.is_empty() { ToolUse::None } else { ToolUse::Auto(tools.all) };
    Ok(Prompt { tokens, guide, tools: Some(tools) })
}

struct Chat {
    has_log_probs: bool,
    max_calls: usize,
    /// For each choice that has begun, its calls so far.
    calls: HashMap<usize, usize>,
}

impl Format for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn choice(&mut self, shared: &Shared, update: Update, is_streamed: bool) -> Value {
        let is_first = !self.calls.contains_key(&update.index);
        let calls_so_far = self.calls.entry(update.index).or_default();
        let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for part in update.parts {
            match part {
                Part::Content(text) => content += &text,
                Part::Reasoning(text) => reasoning += &text,
                Part::ToolCall(_) if *calls_so_far == self.max_calls => {}
                Part::ToolCall(call) => {
                    let function = json!({ "name": call.name, "arguments": call.arguments });
                    let mut call = json!({ "id": random_id(CALL_ID_LEN), "type": "function", "function": function });
                    if is_streamed {
                        call["index"] = (*calls_so_far).into();
                    }
                    calls.push(call);
                    *calls_so_far += 1;
                }
            }
        }

        let mut message = if is_first { json!({ "role": "assistant", "content": "" }) } else { json!({}) };
        if !content.is_empty() {
            message["content"] = content.into();
        } else if is_first && !calls.is_empty() {
            message["content"] = Value::Null;
        }
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let finish_reason = match update.finish_reason {
            Some("stop") if *calls_so_far > 0 => Some("tool_calls"),
            reason => reason,
        };
        let entries = update.tokens.iter().map(|token| log_prob_entry(shared, token));
        let log_probs = self.has_log_probs.then(|| json!({ "content": Vec::from_iter(entries) }));
        let key = if is_streamed { "delta" } else { "message" };
        json!({ "index": update.index, key: message, "logprobs": log_probs, "finish_reason": finish_reason })
    }

    /// As from OpenAI, the role and the finish reason have chunks of their own. Its client's `stream` relies on that.
    fn chunks(&self, mut update: Update) -> Vec<Update> {
        let empty = |finish_reason| Update { index: update.index, finish_reason, ..Update::default() };
        let first = (!self.calls.contains_key(&update.index)).then(|| empty(None));
        let last = update.finish_reason.take().map(|reason| empty(Some(reason)));
        [first, Some(update).filter(Update::has_text), last].into_iter().flatten().collect()
    }
}

fn log_prob_entry(shared: &Shared, token: &Token) -> Value {
    let entry = |id, log_prob| {
        let bytes = token_bytes(shared, id);
        json!({ "token": String::from_utf8_lossy(&bytes), "logprob": finite(log_prob), "bytes": bytes })
    };
    let mut drawn = entry(token.id, token.log_prob);
    drawn["top_logprobs"] = token.alternatives.iter().map(|&(id, log_prob)| entry(id, log_prob)).collect();
    drawn
}

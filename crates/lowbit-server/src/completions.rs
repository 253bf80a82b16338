//! `/v1/completions`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use lowbit_model::{Part, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::choices::{Prompt, Ticket, Update, require_runnable};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, OneOrMany};
use crate::response::{Format, finite, respond, token_bytes};
use crate::settings::Settings;
use crate::{Shared, off_thread};

/// OpenAI's default.
const MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub async fn complete(State(shared): State<Arc<Shared>>, mut fields: Fields) -> Result<Response> {
    let inputs = Vec::from(fields.required::<OneOrMany<Input>>("prompt")?);
    let mut settings = Settings::take(&mut fields, &shared)?;
    settings.max_tokens.get_or_insert(MAX_TOKENS);
    settings.log_probs = fields.within("logprobs", 0..=Request::MAX_ALTERNATIVES)?;
    fields.require_all_taken()?;

    let ticket = Ticket::take(&shared, settings.n * inputs.len())?;
    let for_prompts = shared.clone();
    let (prompts, ticket) = off_thread(move || {
        Ok((inputs.into_iter().map(|input| prompt(&for_prompts, input)).collect::<Result<_>>()?, ticket))
    })
    .await?;
    let format = Completion { has_log_probs: settings.log_probs.is_some(), offsets: HashMap::new() };
    respond(shared, settings, prompts, ticket, format).await
}

fn prompt(shared: &Shared, input: Input) -> Result<Prompt> {
    let tokens = match input {
        Input::Tokens(tokens) => tokens,
        Input::Text(text) => {
            shared.server.tokenizer.encode_with_controls(&text).map_err(|cause| ApiError::invalid("prompt", cause))?
        }
    };
    require_runnable(shared, "prompt", &tokens)?;
    Ok(Prompt { tokens, guide: None, tools: None })
}

struct Completion {
    has_log_probs: bool,
    /// For each choice, the characters of the tokens so far.
    offsets: HashMap<usize, usize>,
}

impl Format for Completion {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn choice(&mut self, shared: &Shared, update: Update, _: bool) -> Value {
        let text = Part::content_of(update.parts);
        let spell = |token| String::from_utf8_lossy(&token_bytes(shared, token)).into_owned();
        let offset = self.offsets.entry(update.index).or_default();
        let (mut tokens, mut log_probs, mut alternatives, mut offsets) = (vec![], vec![], vec![], vec![]);
        for token in update.tokens {
            let mut likeliest = Map::new();
            for (id, log_prob) in token.alternatives.into_iter().chain([(token.id, token.log_prob)]) {
                likeliest.entry(spell(id)).or_insert(finite(log_prob).into());
            }
            let spelling = spell(token.id);
            offsets.push(*offset);
            *offset += spelling.chars().count();
            tokens.push(spelling);
            log_probs.push(finite(token.log_prob));
            alternatives.push(likeliest);
        }
        let log_probs = self.has_log_probs.then(|| {
            json!({ "tokens": tokens, "token_logprobs": log_probs, "top_logprobs": alternatives, "text_offset": offsets })
        });
        json!({ "index": update.index, "text": text, "logprobs": log_probs, "finish_reason": update.finish_reason })
    }
}

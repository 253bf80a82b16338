//! The response around a request's choices, whole or as a stream.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use serde_json::{Value, json};

use crate::choices::{Choices, Prompt, Ticket, Update};
use crate::error::{ApiError, Result};
use crate::settings::Settings;
use crate::{Shared, off_thread, unix_time};

/// The most log-probabilities in a response that is not streamed, which is built in memory.
const MAX_LOG_PROBS: usize = 250_000;

/// How one kind of completion writes its choices.
pub trait Format: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response and of a chunk.
    const OBJECTS: [&str; 2];

    /// An element of `choices`: in a stream one update, and otherwise all of a choice's as one.
    fn choice(&mut self, shared: &Shared, update: Update, is_streamed: bool) -> Value;

    /// The chunks of a stream that an update becomes.
    fn chunks(&self, update: Update) -> Vec<Update> {
        vec![update]
    }
}

pub fn random_id(len: usize) -> String {
    Alphanumeric.sample_string(&mut SmallRng::from_os_rng(), len)
}

pub async fn respond<F: Format>(
    shared: Arc<Shared>,
    settings: Settings,
    prompts: Vec<Prompt>,
    ticket: Ticket,
    format: F,
) -> Result<Response> {
    let envelope = json!({
        "id": format!("{}-{}", F::ID_PREFIX, random_id(24)), "object": F::OBJECTS[usize::from(settings.stream)],
        "created": unix_time(), "model": shared.server.name,
    });
    let usage = Usage { prompt: prompts.iter().map(|prompt| prompt.tokens.len()).sum(), cached: 0, generated: 0 };
    let count = settings.n * prompts.len();
    let choices = Choices::start(&shared, &settings, prompts, ticket)?;
    let responder = Responder { shared, format, envelope, choices, unsent: VecDeque::new(), usage, n: settings.n };
    if settings.stream { Ok(responder.stream(settings.include_usage)) } else { responder.whole(count).await }
}

struct Usage {
    prompt: usize,
    cached: usize,
    generated: usize,
}

struct Responder<F> {
    shared: Arc<Shared>,
    format: F,
    /// The fields that every chunk has.
    envelope: Value,
    choices: Choices,
    /// The chunks that are left of the latest update.
    unsent: VecDeque<Update>,
    usage: Usage,
    /// The choices of each prompt.
    n: usize,
}

impl<F: Format> Responder<F> {
    async fn next(&mut self) -> Result<Option<Update>> {
        let Some(update) = self.choices.updates.recv().await.transpose()? else { return Ok(None) };
        self.usage.generated += update.generated;
        if update.finish_reason.is_some() && update.index.is_multiple_of(self.n) {
            self.usage.cached += update.cached;
        }
        Ok(Some(update))
    }

    fn wrap(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut response = self.envelope.clone();
        response["choices"] = choices.into();
        if with_usage {
            let Usage { prompt, cached, generated } = self.usage;
            response["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
        }
        response
    }

    async fn whole(mut self, choices: usize) -> Result<Response> {
        let mut wholes = Vec::from_iter((0..choices).map(|index| Update { index, ..Update::default() }));
        let mut log_probs = 0;
        while let Some(update) = self.next().await? {
            log_probs += update.tokens.iter().map(|token| 1 + token.alternatives.len()).sum::<usize>();
            if log_probs > MAX_LOG_PROBS {
                return Err(ApiError::invalid("logprobs", format!("over {MAX_LOG_PROBS} of them need a stream")));
            }
            let whole = &mut wholes[update.index];
            whole.parts.extend(update.parts);
            whole.tokens.extend(update.tokens);
            whole.finish_reason = update.finish_reason;
        }
        off_thread(move || {
            let choices = wholes.into_iter().map(|whole| self.format.choice(&self.shared, whole, false)).collect();
            Ok(Json(self.wrap(choices, true)).into_response())
        })
        .await
    }

    fn stream(self, include_usage: bool) -> Response {
        enum State<F> {
            Running(Responder<F>),
            Last,
            Done,
        }

        let events = stream::unfold(State::Running(self), move |state| async move {
            let (data, next) = match state {
                State::Running(mut responder) => match responder.next_chunk().await {
                    Ok(Some(chunk)) => (chunk.to_string(), State::Running(responder)),
                    Ok(None) if include_usage => (responder.wrap(Vec::new(), true).to_string(), State::Last),
                    Ok(None) => ("[DONE]".into(), State::Done),
                    Err(error) => (error.to_json().to_string(), State::Last),
                },
                State::Last => ("[DONE]".into(), State::Done),
                State::Done => return None,
            };
            Some((Ok::<_, Infallible>(sse::Event::default().data(data)), next))
        });
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    async fn next_chunk(&mut self) -> Result<Option<Value>> {
        loop {
            if let Some(chunk) = self.unsent.pop_front() {
                let choice = self.format.choice(&self.shared, chunk, true);
                return Ok(Some(self.wrap(vec![choice], false)));
            }
            match self.next().await? {
                Some(update) if update.has_text() || update.finish_reason.is_some() => {
                    self.unsent = self.format.chunks(update).into();
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }
}

/// A token's bytes, or a special token's spelling.
pub fn token_bytes(shared: &Shared, token: u32) -> Vec<u8> {
    let tokenizer = &shared.server.tokenizer;
    tokenizer.token_bytes(token).or_else(|| tokenizer.spelling(token).map(String::into_bytes)).unwrap_or_default()
}

/// JSON has no −∞, for which OpenAI writes this.
pub fn finite(log_prob: f32) -> f32 {
    log_prob.max(-9999.0)
}

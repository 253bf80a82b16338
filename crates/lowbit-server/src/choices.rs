//! Runs the choices of a request, each as a sequence of the engine.

use std::sync::Arc;

use axum::http::StatusCode;
use lowbit_model::{Addition, Ending, Error, Event, Part, Reply, Token, ToolUse};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit};

use crate::Shared;
use crate::error::{ApiError, Result};
use crate::grammar::Guide;
use crate::settings::{MAX_CHOICES, Settings};
use crate::worker::Job;

/// A request's right to run, which it takes before any work is spent on it.
pub struct Ticket {
    places: OwnedSemaphorePermit,
    /// A server that is stopping waits for this.
    work: OwnedRwLockReadGuard<()>,
}

impl Ticket {
    pub fn take(shared: &Shared, choices: usize) -> Result<Self> {
        let most = MAX_CHOICES.min(shared.capacity);
        if choices > most {
            return Err(ApiError::invalid("n", format!("{choices} choices are over the limit of {most}")));
        }
        let is_stopping = |_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping");
        let work = shared.work.clone().try_read_owned().map_err(is_stopping)?;
        let places = shared.places.clone().try_acquire_many_owned(choices as u32).map_err(|_| {
            let message = format!("the queue is full, with {} sequences; try again later", shared.server.queue);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
        })?;
        Ok(Self { places, work })
    }
}

/// A prompt, and what its replies must be.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub guide: Option<Guide>,
    /// For a chat.
    pub tools: Option<ToolUse>,
}

/// What has come of one choice since its last update.
#[derive(Default)]
pub struct Update {
    pub index: usize,
    pub parts: Vec<Part>,
    /// Only if log-probabilities were asked for.
    pub tokens: Vec<Token>,
    pub finish_reason: Option<&'static str>,
    pub generated: usize,
    pub cached: usize,
}

impl Update {
    pub fn has_text(&self) -> bool {
        !self.parts.is_empty() || !self.tokens.is_empty()
    }
}

/// Refuses a prompt that the engine would, while the refusal can still be a status.
pub fn require_runnable(shared: &Shared, param: &str, tokens: &[u32]) -> Result<()> {
    let (context, vocab) = (shared.context, shared.server.vocab);
    if tokens.len() >= context {
        let cause = format!("{} tokens leave no room for a reply in the context of {context}", tokens.len());
        return Err(ApiError::invalid(param, cause).code("context_length_exceeded"));
    }
    if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= vocab) {
        return Err(ApiError::invalid(param, format!("it must be one or more tokens, each below {vocab}")));
    }
    Ok(())
}

/// Choices that are under way. They are cancelled when this is dropped.
pub struct Choices {
    pub updates: UnboundedReceiver<Result<Update>>,
    /// They are kept until the updates have been read, so the queue also bounds the clients that read nothing.
    _places: OwnedSemaphorePermit,
}

impl Choices {
    pub fn start(shared: &Arc<Shared>, settings: &Settings, prompts: Vec<Prompt>, ticket: Ticket) -> Result<Self> {
        let (sender, updates) = unbounded_channel();
        let work = Arc::new(ticket.work);
        let keeps_tokens = settings.log_probs.is_some();
        for (index, prompt) in prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, settings.n)).enumerate() {
            let mut request = settings.request(shared, prompt.tokens.clone(), index % settings.n);
            request.constraint = prompt.guide.clone().map(|guide| Box::new(guide) as _);
            let (events, from_engine) = unbounded_channel();
            shared.jobs.send(Job { request, events }).map_err(|_| engine_stopped())?;

            let reader = Reader { index, from_engine, updates: sender.clone(), keeps_tokens };
            let (shared, stops, work) = (shared.clone(), settings.stops.clone(), work.clone());
            let chat = prompt.tools.clone().map(|tools| (prompt.tokens.clone(), tools));
            tokio::spawn(async move {
                let mut reply = Reply::new(&shared.server.tokenizer, stops);
                if let Some((prompt, tools)) = chat {
                    reply = reply.in_chat(&shared.syntax, &prompt, tools);
                }
                reader.read(reply).await;
                drop(work);
            });
        }
        Ok(Self { updates, _places: ticket.places })
    }
}

fn engine_stopped() -> ApiError {
    ApiError::internal("the engine has stopped")
}

/// Turns one choice's events into updates.
struct Reader {
    index: usize,
    from_engine: UnboundedReceiver<lowbit_model::Result<Event>>,
    updates: UnboundedSender<Result<Update>>,
    keeps_tokens: bool,
}

impl Reader {
    async fn read(mut self, mut reply: Reply<'_>) {
        let last = loop {
            let event =
                tokio::select! { event = self.from_engine.recv() => event, () = self.updates.closed() => return };
            match self.update(event, &mut reply) {
                Ok(update) if update.finish_reason.is_none() => drop(self.updates.send(Ok(update))),
                last => break last,
            }
        };
        let _ = self.updates.send(last);
    }

    fn update(&self, event: Option<lowbit_model::Result<Event>>, reply: &mut Reply) -> Result<Update> {
        let failed = |error| match error {
            Error::Argument(_) => ApiError::new(StatusCode::BAD_REQUEST, error),
            _ => ApiError::internal(error),
        };
        let event = event.ok_or_else(engine_stopped)?.map_err(failed)?;
        let cached = event.cached_tokens;
        let Addition { parts, token, ending, .. } = reply.push_event(event).map_err(failed)?;
        let finish_reason = ending.map(|ending| if ending == Ending::Length { "length" } else { "stop" });
        let tokens = Vec::from_iter(token.filter(|_| self.keeps_tokens));
        Ok(Update { index: self.index, parts, tokens, finish_reason, generated: 1, cached })
    }
}

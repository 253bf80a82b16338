//! What the two kinds of completion share: the settings of sampling, running each choice, and the response around them.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use lowbit_model::{Error, Event, Finish, Part, Reply, Request, Sampler, Token, ToolUse};
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, OneOrMany};
use crate::grammar::Guide;
use crate::worker::Job;
use crate::{Shared, unix_time};

/// The most choices of one request, over all its prompts.
const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;

/// The fields that both kinds have.
pub struct Settings {
    sampler: Sampler,
    seed: u64,
    pub max_tokens: Option<usize>,
    n: usize,
    stops: Vec<String>,
    ignore_eos: bool,
    stream: bool,
    include_usage: bool,
    /// How many alternatives each token comes with, if it comes with log-probabilities.
    pub log_probs: Option<usize>,
}

impl Settings {
    pub fn take(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        let recommended = shared.server.recommended;
        let temperature = fields.within("temperature", 0.0..=2.0)?.or(recommended.temperature).unwrap_or(1.0);
        // Zero leaves the likeliest token.
        let top_p = fields.within("top_p", 0.0..=1_f32)?.or(recommended.top_p).unwrap_or(1.0).max(f32::MIN_POSITIVE);
        let top_k = fields.within("top_k", -1..=i32::MAX)?.or(recommended.top_k).unwrap_or(0).max(0) as u32;
        let min_p = fields.within("min_p", 0.0..=1.0)?.or(recommended.min_p).unwrap_or(0.0);
        let repetition = fields.within("repetition_penalty", 0.01..=100.0)?.or(recommended.repetition_penalty);
        let presence = fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let frequency = fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let sampler = || {
            let sampler = Sampler::new(temperature, top_p, Some(0))?.top_k(top_k).min_p(min_p)?;
            sampler
                .repetition_penalty(repetition.unwrap_or(1.0))?
                .presence_penalty(presence)?
                .frequency_penalty(frequency)
        };

        let stops: Vec<String> = fields.optional::<OneOrMany<_>>("stop")?.map(Vec::from).unwrap_or_default();
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("the limit is {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"),
            ));
        }
        let seed = fields.within::<i128>("seed", i64::MIN.into()..=u64::MAX.into())?;
        let stream_options: Value = fields.optional("stream_options")?.unwrap_or_default();
        Ok(Self {
            sampler: sampler().map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause))?,
            seed: seed.map_or_else(|| SmallRng::from_os_rng().random(), |seed| seed as u64),
            max_tokens: fields.within("max_tokens", 1..=usize::MAX)?,
            n: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            stops,
            ignore_eos: fields.optional("ignore_eos")?.unwrap_or(false),
            stream: fields.optional("stream")?.unwrap_or(false),
            include_usage: stream_options["include_usage"] == true,
            log_probs: None,
        })
    }

    /// Takes a place in the queue for each choice of so many prompts, before any work is spent on them.
    pub fn reserve(&self, shared: &Shared, prompts: usize) -> Result<OwnedSemaphorePermit> {
        let (choices, most) = (self.n * prompts, MAX_CHOICES.min(shared.capacity));
        if choices > most {
            return Err(ApiError::invalid("n", format!("{choices} choices are over the limit of {most}")));
        }
        shared.places.clone().try_acquire_many_owned(choices as u32).map_err(|_| {
            let message = format!("the queue is full, with {} sequences; try again later", shared.server.queue);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
        })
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
    generated: usize,
    cached: usize,
}

/// How one kind of completion writes its choices.
pub trait Format: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response and of a chunk.
    const OBJECTS: [&str; 2];

    /// An element of `choices`: in a stream one update, and otherwise all of a choice's as one.
    fn choice(&mut self, shared: &Shared, update: Update, is_streamed: bool) -> Value;
}

pub fn random_id(len: usize) -> String {
    Alphanumeric.sample_string(&mut SmallRng::from_os_rng(), len)
}

/// Runs `work` where it holds up no other connection.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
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

pub async fn respond<F: Format>(
    shared: Arc<Shared>,
    settings: Settings,
    prompts: Vec<Prompt>,
    places: OwnedSemaphorePermit,
    format: F,
) -> Result<Response> {
    let envelope = json!({
        "id": format!("{}-{}", F::ID_PREFIX, random_id(24)), "object": F::OBJECTS[usize::from(settings.stream)],
        "created": unix_time(), "model": shared.server.name,
    });
    let usage = Usage { prompt: prompts.iter().map(|prompt| prompt.tokens.len()).sum(), cached: 0, generated: 0 };
    let choices = settings.n * prompts.len();
    let updates = start(&shared, &settings, prompts, places)?;
    let responder = Responder { shared, format, envelope, updates, usage, n: settings.n };
    Ok(match settings.stream {
        true => responder.stream(settings.include_usage),
        false => Json(responder.whole(choices).await?).into_response(),
    })
}

/// Gives the engine every choice. They are cancelled when the result is dropped.
fn start(
    shared: &Arc<Shared>,
    settings: &Settings,
    prompts: Vec<Prompt>,
    mut places: OwnedSemaphorePermit,
) -> Result<UnboundedReceiver<Result<Update>>> {
    let (updates, receiver) = unbounded_channel();
    for (index, prompt) in prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, settings.n)).enumerate() {
        let mut request = Request::new(prompt.tokens.clone(), settings.max_tokens.unwrap_or(usize::MAX));
        // Far apart, so that a choice is not the first choice of the next seed.
        request.sampler = settings.sampler.clone().seed(settings.seed ^ ((index % settings.n) as u64).reverse_bits());
        request.alternatives = settings.log_probs.unwrap_or(0);
        request.constraint = prompt.guide.clone().map(|guide| Box::new(guide) as _);
        if !settings.ignore_eos || prompt.guide.is_some() {
            request.end_tokens = shared.server.tokenizer.end_tokens().collect();
        }
        let (events, from_engine) = unbounded_channel();
        shared.jobs.send(Job { request, events }).map_err(|_| engine_stopped())?;

        let reader =
            Reader { index, from_engine, updates: updates.clone(), keeps_tokens: settings.log_probs.is_some() };
        let (shared, stops, place) = (shared.clone(), settings.stops.clone(), places.split(1));
        let chat = prompt.tools.clone().map(|tools| (prompt.tokens.clone(), tools));
        tokio::spawn(async move {
            let mut reply = Reply::new(&shared.server.tokenizer, stops);
            if let Some((prompt, tools)) = chat {
                reply = reply.in_chat(&shared.syntax, &prompt, tools);
            }
            reader.read(reply).await;
            drop(place);
        });
    }
    Ok(receiver)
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
        let _ = self.updates.send(last.map(|mut update| {
            update.parts.extend(reply.finish());
            update
        }));
    }

    fn update(&self, event: Option<lowbit_model::Result<Event>>, reply: &mut Reply) -> Result<Update> {
        let failed = |error| match error {
            Error::Argument(_) => ApiError::new(StatusCode::BAD_REQUEST, error),
            _ => ApiError::internal(error),
        };
        let event = event.ok_or_else(engine_stopped)?.map_err(failed)?;
        let mut update = Update { index: self.index, generated: 1, cached: event.cached_tokens, ..Update::default() };
        match (event.finish, event.token) {
            (Some(Finish::Failed(error)), _) => return Err(failed(error)),
            (Some(Finish::End), _) | (_, None) => update.finish_reason = Some("stop"),
            (finish, Some(token)) => {
                update.parts = reply.push(token.id);
                update.tokens.extend(self.keeps_tokens.then_some(token));
                update.finish_reason = if reply.has_stopped() { Some("stop") } else { finish.map(|_| "length") };
            }
        }
        Ok(update)
    }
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
    updates: UnboundedReceiver<Result<Update>>,
    usage: Usage,
    /// The choices of each prompt.
    n: usize,
}

impl<F: Format> Responder<F> {
    async fn next(&mut self) -> Result<Option<Update>> {
        let Some(update) = self.updates.recv().await.transpose()? else { return Ok(None) };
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

    async fn whole(mut self, choices: usize) -> Result<Value> {
        let mut wholes = Vec::from_iter((0..choices).map(|index| Update { index, ..Update::default() }));
        while let Some(update) = self.next().await? {
            let whole = &mut wholes[update.index];
            whole.parts.extend(update.parts);
            whole.tokens.extend(update.tokens);
            whole.finish_reason = update.finish_reason;
        }
        let choices = wholes.into_iter().map(|whole| self.format.choice(&self.shared, whole, false)).collect();
        Ok(self.wrap(choices, true))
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
        while let Some(update) = self.next().await? {
            if !update.parts.is_empty() || !update.tokens.is_empty() || update.finish_reason.is_some() {
                let choice = self.format.choice(&self.shared, update, true);
                return Ok(Some(self.wrap(vec![choice], false)));
            }
        }
        Ok(None)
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

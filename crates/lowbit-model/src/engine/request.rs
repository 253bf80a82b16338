//! What an [`Engine`](super::Engine) is asked for, and what it answers.

use crate::{Error, Result, Sampler};

/// A prompt to continue.
#[non_exhaustive]
pub struct Request {
    /// At least one token, and fewer than the engine's context.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. The end of the context may come first.
    pub max_tokens: usize,
    /// How tokens are chosen.
    pub sampler: Sampler,
    /// The tokens that end the reply.
    pub end_tokens: Vec<u32>,
    /// How many of the likeliest tokens to report beside each that is drawn, up to [`MAX_ALTERNATIVES`](Self::MAX_ALTERNATIVES).
    pub alternatives: usize,
    /// What the reply must conform to.
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// As in OpenAI's API.
    pub const MAX_ALTERNATIVES: usize = 20;

    /// A greedy request with no end tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            sampler: Sampler::greedy(),
            end_tokens: Vec::new(),
            alternatives: 0,
            constraint: None,
        }
    }
}

/// A grammar, or any other rule for which tokens may come next. An error ends its request alone.
pub trait Constraint: Send {
    /// Sets bit `t % 32` of word `t / 32` for each token `t` that may come next. `mask` starts as zeros.
    fn allow(&mut self, mask: &mut [u32]) -> Result<()>;

    /// Takes note of the token that was drawn, unless that is an end token.
    fn accept(&mut self, token: u32) -> Result<()>;
}

/// Names a request among those of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// What a step did for a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The request.
    pub request: RequestId,
    /// Its next token. Only a request that fails has none.
    pub token: Option<Token>,
    /// Why this is its last event, if it is.
    pub finish: Option<Finish>,
    /// The tokens of its prompt that it found in the cache.
    pub cached_tokens: usize,
}

/// A token that was drawn. Log-probabilities are the model's own, before the sampler's settings and any constraint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// Its log-probability.
    pub log_prob: f32,
    /// The likeliest tokens and theirs, best first.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why a request has ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Finish {
    /// The event's token is one of its end tokens.
    End,
    /// It has its most tokens, or fills the context.
    Length,
    /// Its logits are not numbers, or its constraint failed.
    Failed(Error),
}

//! One sequence of tokens on a model.

use std::cell::RefCell;

use lowbit::{Stream, View};

use super::batch::Piece;
use super::runner::Runner;
use super::sampling::Sampling;
use crate::{Config, Error, Model, Result, Sampler};

/// The most tokens in one pass, which bounds the memory that a long prompt takes.
const CHUNK: usize = 512;
/// The same when each token's logits are wanted, as they are far wider than a layer.
const SCORED_CHUNK: usize = 128;
/// The cache grows by whole multiples of this many tokens.
const CACHE_GRAIN: usize = 256;

/// A sequence of tokens, with their keys and values and the logits of what comes next.
pub struct Session<'a> {
    runner: Runner<'a>,
    tokens: Vec<u32>,
    /// The rows of the runner's logits, of which the last belongs to the last of `tokens`; zero if none does.
    logit_rows: usize,
    draws: RefCell<Draws>,
}

struct Draws {
    sampling: Sampling,
    /// Where the tokens begin that were drawn one after another. Penalties take those before for the prompt.
    reply_start: usize,
    /// The latest token that was drawn, and the position that it was drawn for.
    latest: Option<(u32, usize)>,
    /// Whether the device has counted all tokens up to that one.
    is_counted: bool,
}

impl Model {
    /// An empty sequence, whose work goes on `stream`.
    pub fn session<'a>(&'a self, stream: &'a Stream) -> Result<Session<'a>> {
        let sampling = Sampling::new(stream, self.config().vocab, 1, 0)?;
        let draws = Draws { sampling, reply_start: 0, latest: None, is_counted: false }.into();
        Ok(Session { runner: Runner::new(self, stream, None)?, tokens: Vec::new(), logit_rows: 0, draws })
    }
}

impl Session<'_> {
    /// The model's architecture and sizes.
    pub fn config(&self) -> &Config {
        self.runner.model.config()
    }

    /// Empties the sequence and keeps its memory.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Makes room for a sequence of `len` tokens now. Otherwise the cache grows by half when it must.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        self.config().require_room(len)?;
        let capacity = self.runner.cache_capacity();
        if len > capacity {
            let capacity = len.max(capacity * 3 / 2).next_multiple_of(CACHE_GRAIN).min(self.config().context);
            self.runner.grow_cache(self.tokens.len(), capacity)?;
            self.tokens.reserve(capacity - self.tokens.len());
        }
        Ok(())
    }

    /// Makes `tokens` the sequence, and returns how many had to be evaluated: those after the start that it shares
    /// with the sequence so far, and at least the last.
    pub fn prompt(&mut self, tokens: &[u32]) -> Result<usize> {
        let (_, all_but_last) = tokens.split_last().ok_or_else(|| Error::Argument("the prompt is empty".into()))?;
        let shared = self.tokens.iter().zip(all_but_last).take_while(|(old, new)| old == new).count();
        self.truncate(shared);
        self.append(&tokens[shared..])?;
        Ok(tokens.len() - shared)
    }

    /// Adds tokens to the sequence. On a GPU a single token is one replay of a graph.
    pub fn append(&mut self, tokens: &[u32]) -> Result<()> {
        self.admit(tokens)?;
        let end = self.tokens.len() + tokens.len();
        for chunk in tokens.chunks(CHUNK) {
            self.pass(chunk, usize::from(self.tokens.len() + chunk.len() == end))?;
        }
        Ok(())
    }

    /// Like [`append`](Self::append), and gives `visit` each token's index in `tokens` with the logits after it.
    pub fn append_with(&mut self, tokens: &[u32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        self.admit(tokens)?;
        let mut indices = 0..;
        for chunk in tokens.chunks(SCORED_CHUNK) {
            self.pass(chunk, chunk.len())?;
            let logits = self.read(self.runner.logits(chunk.len())?)?;
            logits.chunks(self.config().vocab).zip(&mut indices).for_each(|(row, index)| visit(index, row));
        }
        Ok(())
    }

    /// The logits of the next token.
    pub fn logits(&self) -> Result<Vec<f32>> {
        self.read(self.next_logits()?)
    }

    /// Chooses the next token on the device, without adding it.
    pub fn sample(&self, sampler: &mut Sampler) -> Result<u32> {
        let (stream, logits) = (self.runner.stream, self.next_logits()?);
        let Draws { sampling, reply_start, latest, is_counted } = &mut *self.draws.borrow_mut();
        let last = self.tokens.len() - 1;
        if *latest != Some((self.tokens[last], last)) {
            // Another draw for the same position leaves the reply as it is.
            if latest.is_none_or(|(_, position)| position != self.tokens.len()) {
                *reply_start = self.tokens.len();
            }
            *is_counted = false;
        }
        let has_penalties = sampler.settings.has_penalties();
        if has_penalties && !*is_counted {
            let (prompt, reply) = self.tokens.split_at(*reply_start);
            sampling.set_history(stream, 0, prompt, reply)?;
        }
        *is_counted = has_penalties;

        let token = sampler.draw(sampling, stream, logits)?.ok_or_else(|| self.runner.model.not_finite())?;
        *latest = Some((token, self.tokens.len()));
        Ok(token)
    }

    /// The tokens that follow, until the context is full or there is an error. It is for the caller to stop at an end
    /// token. Each token joins the sequence when the one after it is asked for.
    pub fn generate(&mut self, sampler: &mut Sampler) -> impl Iterator<Item = Result<u32>> {
        let mut previous = None;
        let mut failed = false;
        std::iter::from_fn(move || {
            if failed || (previous.is_some() && self.tokens.len() == self.config().context) {
                return None;
            }
            let token = self.append(previous.as_slice()).and_then(|()| self.sample(sampler));
            previous = token.as_ref().ok().copied();
            failed = token.is_err();
            Some(token)
        })
    }

    /// Keeps the first `len` tokens. Nothing can be sampled until more are added.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.logit_rows = 0;
        self.draws.get_mut().latest = None;
    }

    fn admit(&mut self, tokens: &[u32]) -> Result<()> {
        self.config().require_tokens(tokens)?;
        self.reserve(self.tokens.len() + tokens.len())
    }

    /// Runs tokens, of which the last `logits` get logits.
    fn pass(&mut self, tokens: &[u32], logits: usize) -> Result<()> {
        self.logit_rows = 0;
        self.runner.run(&[Piece { tokens, start: self.tokens.len(), pages: &[], logits }], |_| Ok(()))?;
        self.tokens.extend(tokens);
        self.logit_rows = logits;
        Ok(())
    }

    /// `[1, vocab]`.
    fn next_logits(&self) -> Result<View<'_>> {
        let Some(last) = self.logit_rows.checked_sub(1) else {
            return Err(Error::Argument("no token has been evaluated, so there is nothing to predict from".into()));
        };
        Ok(self.runner.logits(self.logit_rows)?.narrow(0, last..self.logit_rows)?)
    }

    fn read(&self, logits: View) -> Result<Vec<f32>> {
        self.runner.model.finite(logits.to_vec(self.runner.stream)?)
    }
}

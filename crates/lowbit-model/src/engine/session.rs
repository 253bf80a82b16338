//! One sequence of tokens on a model.

use std::cell::RefCell;

use lowbit::{Stream, View};

use super::allocator::PROMPT_TAIL;
use super::batch::Piece;
use super::options::{page_len, pass_tokens};
use super::runner::Runner;
use super::sampling::Sampling;
use super::window::WindowPages;
use crate::layers::Span;
use crate::{Config, Error, Model, Result, Sampler};

/// The most tokens in a pass when each token's logits are wanted, as they are far wider than a layer.
const SCORED_CHUNK: usize = 128;
/// The cache grows by whole multiples of this many tokens.
const CACHE_GRAIN: usize = 256;

/// A sequence of tokens, with their keys and values and the logits of what comes next.
pub struct Session<'a> {
    runner: Runner<'a>,
    tokens: Vec<u32>,
    /// The tokens that the cache has been through, which are more after a truncation. After an error it is unknown.
    evaluated: Option<usize>,
    /// A length near the end of the latest prompt, to which layers with a window or a recurrent state can go back.
    mark: usize,
    window: Option<WindowPages>,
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
        let mut sampling = Sampling::new(stream, self.config().vocab, 1, 0)?;
        sampling.suppress(&self.suppressed);
        sampling.clear_mask(stream, 0)?;
        let draws = Draws { sampling, reply_start: 0, latest: None, is_counted: false }.into();
        let mut runner = Runner::new(self, stream, [None, Some(page_len(stream))])?;
        runner.allocate_states(1, 1)?;
        let window = self.spec.window().map(|window| WindowPages::new(window, page_len(stream)));
        Ok(Session { runner, tokens: Vec::new(), evaluated: Some(0), mark: 0, window, logit_rows: 0, draws })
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
        let capacity = self.runner.cache_capacity(Span::Full);
        if len > capacity {
            let capacity = len.max(capacity * 3 / 2).next_multiple_of(CACHE_GRAIN).min(self.config().context);
            self.runner.grow_cache(Span::Full, self.tokens.len(), capacity)?;
            self.reserve_window(capacity)?;
            self.tokens.reserve(capacity - self.tokens.len());
        }
        Ok(())
    }

    /// Makes `tokens` the sequence, and returns how many had to be evaluated: those after the start that it shares
    /// with the sequence so far, and at least the last.
    ///
    /// Layers with a window or a recurrent state cannot go back to any token. If the shared start ends too early for them,
    /// they go on from shortly before the end of the last prompt, or else from the beginning.
    pub fn prompt(&mut self, tokens: &[u32]) -> Result<usize> {
        if !self.runner.is_rehearsal() {
            // It looks as far as the context's end. A kernel that cannot be had is an error only for the pass that needs it.
            self.runner.stream.precompile(|stream| self.rehearse(stream, tokens)).ok();
        }
        let (_, all_but_last) = tokens.split_last().ok_or_else(|| Error::Argument("the prompt is empty".into()))?;
        let shared = self.tokens.iter().zip(all_but_last).take_while(|(old, new)| old == new).count();
        self.truncate(shared);
        self.config().require_tokens(tokens)?;
        self.reserve(tokens.len())?;
        let start = self.rewind()?;
        self.tokens.truncate(start);

        let mark = all_but_last.len().saturating_sub(PROMPT_TAIL);
        if self.is_recurrent() && mark >= start {
            self.evaluate(&tokens[start..mark])?;
            self.runner.save(0, 0)?;
            self.mark = mark;
        } else if self.window.is_some() && mark >= start {
            self.mark = mark;
        }
        self.append(&tokens[self.tokens.len()..])?;
        Ok(tokens.len() - start)
    }

    /// Adds tokens to the sequence. On a GPU a single token is one replay of a graph.
    pub fn append(&mut self, tokens: &[u32]) -> Result<()> {
        self.admit(tokens)?;
        let end = self.tokens.len() + tokens.len();
        for chunk in tokens.chunks(pass_tokens(self.runner.stream)) {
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
        if self.mark > self.tokens.len() {
            self.mark = 0;
        }
        self.logit_rows = 0;
        self.draws.get_mut().latest = None;
    }

    fn admit(&mut self, tokens: &[u32]) -> Result<()> {
        self.config().require_tokens(tokens)?;
        self.reserve(self.tokens.len() + tokens.len())?;
        let start = self.rewind()?;
        let forgotten = self.tokens.split_off(start);
        self.evaluate(&forgotten)
    }

    /// Goes through a prompt and its reply on the stream that [`Stream::precompile`] gives, so that the kernels of both
    /// compile together, and none within the reply.
    fn rehearse(&self, stream: &Stream, prompt: &[u32]) -> Result<()> {
        let Self { evaluated, mark, .. } = *self;
        let (runner, tokens, window) = (self.runner.stand_in(stream)?, self.tokens.clone(), self.window.clone());
        let mut session = Session { runner, tokens, evaluated, mark, window, ..self.runner.model.session(stream)? };
        session.prompt(prompt)?;
        session.sample(&mut Sampler::greedy())?;
        // One step in the cache as it is, and one in each size that it will grow to.
        while session.tokens.len() < self.config().context {
            session.append(&[0])?;
            let full = session.runner.cache_capacity(Span::Full);
            session.tokens.resize(full, 0);
            session.evaluated = Some(full);
            if let Some(window) = &mut session.window {
                window.table.resize(full.div_ceil(page_len(stream)), 0);
            }
        }
        Ok(())
    }

    fn is_recurrent(&self) -> bool {
        self.runner.model.state_floats > 0
    }

    /// Takes the cache back as little as it can, to a length that the sequence still has, and gives that.
    fn rewind(&mut self) -> Result<usize> {
        let len = self.tokens.len();
        if self.evaluated == Some(len) {
            return Ok(len);
        }
        let can_go_on = |&from: &usize| from <= len && self.window.as_ref().is_none_or(|window| window.reaches(from));
        let lens = if self.is_recurrent() { [self.mark; 2] } else { [len, self.mark] };
        let start = lens.into_iter().find(can_go_on).unwrap_or(0);
        self.mark = self.mark.min(start);
        self.runner.restore(0, (start > 0).then_some(0))?;
        self.evaluated = Some(start);
        Ok(start)
    }

    /// Makes room for the window's pages, and for their table, in a sequence of up to `len` tokens.
    fn reserve_window(&mut self, len: usize) -> Result<()> {
        let Some(window) = &mut self.window else { return Ok(()) };
        let page_len = page_len(self.runner.stream);
        window.table.reserve(len.div_ceil(page_len));
        let old = self.runner.cache_capacity(Span::Window);
        let capacity = (1 + window.most_needed(pass_tokens(self.runner.stream)).min(len.div_ceil(page_len))) * page_len;
        if capacity > old { self.runner.grow_cache(Span::Window, old, capacity) } else { Ok(()) }
    }

    /// Adds tokens that need no logits.
    fn evaluate(&mut self, tokens: &[u32]) -> Result<()> {
        tokens.chunks(pass_tokens(self.runner.stream)).try_for_each(|chunk| self.pass(chunk, 0))
    }

    /// Runs tokens, of which the last `logits` get logits.
    fn pass(&mut self, tokens: &[u32], logits: usize) -> Result<()> {
        let start = self.tokens.len();
        (self.logit_rows, self.evaluated) = (0, None);
        if let Some(window) = &mut self.window {
            window.prepare(start..start + tokens.len(), self.mark);
        }
        let pages = [&[][..], self.window.as_ref().map_or(&[], |window| &window.table)];
        self.runner.run(&[Piece { tokens, start, pages, state_slot: 0, logits }])?;
        self.tokens.extend(tokens);
        self.evaluated = Some(self.tokens.len());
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

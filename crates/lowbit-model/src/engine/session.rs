//! One sequence of tokens on a model.

use lowbit::{DType, DeviceKind, Element, Graph, Stream, Tensor, View, ViewMut};

use super::batch::Batch;
use super::kv_cache::KvCache;
use crate::model::Workspace;
use crate::{Config, Error, Model, Result, Sampler};

/// The most tokens in one pass, which bounds the memory that a long prompt takes.
const CHUNK: usize = 512;
/// The same when each token's logits are wanted, as they are far wider than a layer.
const SCORED_CHUNK: usize = 128;

/// A sequence of tokens, with their keys and values and the logits of what comes next.
pub struct Session<'a> {
    model: &'a Model,
    stream: &'a Stream,
    tokens: Vec<u32>,
    cache: KvCache,
    /// The inputs and the memory of a one-token step.
    step: (Batch, Workspace),
    /// That step on a GPU, for as long as the cache stays where it is.
    graph: Option<Graph>,
    prediction: Prediction,
    /// Whether `prediction` belongs to the last of `tokens`.
    predicted: bool,
}

struct Prediction {
    logits: Tensor,
    best: Tensor,
}

impl Prediction {
    fn update(&mut self, stream: &Stream, model: &Model, work: &Workspace) -> Result<()> {
        model.predict(stream, work, self.logits.view_mut())?;
        Ok(lowbit::argmax(stream, &self.logits, &mut self.best)?)
    }
}

impl Model {
    /// An empty sequence, whose work goes on `stream`.
    pub fn session<'a>(&'a self, stream: &'a Stream) -> Result<Session<'a>> {
        let logits = Tensor::zeros(stream, DType::F32, [1, self.config().vocab])?;
        Ok(Session {
            model: self,
            stream,
            tokens: Vec::new(),
            cache: KvCache::new(stream, self)?,
            step: (Batch::new(stream, 1)?, self.workspace(stream, 1)?),
            graph: None,
            prediction: Prediction { logits, best: Tensor::zeros(stream, DType::U32, [1])? },
            predicted: false,
        })
    }
}

impl Session<'_> {
    /// The model's architecture and sizes.
    pub fn config(&self) -> &Config {
        self.model.config()
    }

    /// Empties the sequence and keeps its memory.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Makes room for a sequence of `len` tokens now. Otherwise the cache grows when it must.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        self.config().require_room(len)?;
        if len > self.cache.capacity {
            self.graph = None;
            self.cache.grow(self.stream, self.model, self.tokens.len(), len)?;
            self.tokens.reserve(self.cache.capacity - self.tokens.len());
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
        match *tokens {
            [token] => self.step(token),
            _ => self.in_chunks(tokens, CHUNK, |_| Ok(())),
        }
    }

    /// Like [`append`](Self::append), and gives `visit` each token's index in `tokens` with the logits after it.
    pub fn append_with(&mut self, tokens: &[u32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        let (model, stream, mut indices) = (self.model, self.stream, 0..);
        self.in_chunks(tokens, SCORED_CHUNK, |work| {
            let mut logits = Tensor::zeros(stream, DType::F32, [work.buffers.hidden.tokens(), model.config().vocab])?;
            model.predict(stream, work, logits.view_mut())?;
            let logits = model.finite(logits.view().to_vec(stream)?)?;
            logits.chunks(model.config().vocab).zip(&mut indices).for_each(|(row, index)| visit(index, row));
            Ok(())
        })
    }

    /// The logits of the next token.
    pub fn logits(&self) -> Result<Vec<f32>> {
        self.model.finite(self.prediction()?.logits.view().to_vec(self.stream)?)
    }

    /// Chooses the next token, without adding it. A greedy choice is made on the device.
    pub fn sample(&self, sampler: &mut Sampler) -> Result<u32> {
        if !sampler.is_greedy() {
            return sampler.sample(&self.logits()?);
        }
        let Prediction { logits, best } = self.prediction()?;
        let best = only_element(self.stream, best.view(), 0u32)?;
        // A NaN counts as the largest value, so the winner shows whether there is one.
        let logit = only_element(self.stream, logits.view().select(1, best as usize)?, 0f32)?;
        if logit.is_finite() { Ok(best) } else { Err(self.model.not_finite()) }
    }

    /// The tokens that follow, until the context is full or there is an error. It is for the caller to stop at an end
    /// token. Each token joins the sequence when the one after it is asked for.
    pub fn generate(&mut self, sampler: &mut Sampler) -> impl Iterator<Item = Result<u32>> {
        let (mut previous, mut failed) = (None, false);
        std::iter::from_fn(move || {
            if failed || (previous.is_some() && self.tokens.len() == self.config().context) {
                return None;
            }
            let token = self.append(previous.as_slice()).and_then(|()| self.sample(sampler));
            (previous, failed) = (token.as_ref().ok().copied(), token.is_err());
            Some(token)
        })
    }

    /// Keeps the first `len` tokens. Nothing can be sampled until more are added.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.predicted = false;
    }

    fn prediction(&self) -> Result<&Prediction> {
        let none = || Error::Argument("no token has been evaluated, so there is nothing to predict from".into());
        self.predicted.then_some(&self.prediction).ok_or_else(none)
    }

    fn admit(&mut self, tokens: &[u32]) -> Result<()> {
        self.config().require_tokens(tokens)?;
        self.reserve(self.tokens.len() + tokens.len())?;
        self.predicted = false;
        Ok(())
    }

    fn in_chunks(&mut self, tokens: &[u32], most: usize, mut each: impl FnMut(&Workspace) -> Result<()>) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        self.admit(tokens)?;
        let (model, stream) = (self.model, self.stream);
        let mut batch = Batch::new(stream, tokens.len().min(most))?;
        let mut work = model.workspace(stream, tokens.len().min(most))?;
        for chunk in tokens.chunks(most) {
            batch.set(stream, chunk, self.tokens.len())?;
            model.forward(stream, batch.inputs()?, &mut work, &mut self.cache.layers, |_, _, _| Ok(()))?;
            self.tokens.extend(chunk);
            each(&work)?;
        }
        self.prediction.update(stream, model, &work)?;
        self.predicted = true;
        Ok(())
    }

    fn step(&mut self, token: u32) -> Result<()> {
        self.admit(&[token])?;
        let Self { model, stream, cache, step: (batch, work), prediction, .. } = self;
        batch.set(stream, &[token], self.tokens.len())?;
        let mut run = || {
            model.forward(stream, batch.replayable_inputs()?, work, &mut cache.layers, |_, _, _| Ok(()))?;
            prediction.update(stream, model, work)
        };
        match &self.graph {
            Some(graph) => stream.replay(graph)?,
            None if stream.device().kind() == DeviceKind::Cpu => run()?,
            None => {
                // The direct run compiles and allocates, which a capture may not.
                run()?;
                self.graph = Some(stream.capture(run)?);
            }
        }
        self.tokens.push(token);
        self.predicted = true;
        Ok(())
    }
}

/// Reads a view of one element. On the CPU that takes no allocation, as it replaces `any`.
fn only_element<T: Element>(stream: &Stream, view: View, any: T) -> Result<T> {
    if stream.device().kind() != DeviceKind::Cpu {
        return Ok(view.to_vec(stream)?[0]);
    }
    let mut element = [any];
    lowbit::copy(stream, view, ViewMut::from_slice(&mut element, [1])?)?;
    stream.synchronize()?;
    Ok(element[0])
}

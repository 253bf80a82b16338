//! Runs forward passes. On a GPU, a pass with one token of each sequence replays a graph.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use lowbit::{DType, DeviceKind, Graph, Stream, View, ViewMut};

use super::batch::{Batch, Inputs, Piece, Shape};
use super::cache::CacheMemory;
use crate::layers::{Buffer, Buffers, BySpan, Cache, Observer, Pass, Span};
use crate::{Model, Result};

/// The fewest entries of a graph's page table, so that short sequences share one graph.
const MIN_GRAPH_ENTRIES: usize = 8;

pub(super) struct Runner<'a> {
    pub model: &'a Model,
    pub stream: &'a Stream,
    cache: CacheMemory,
    memory: Memory,
    /// They hold the addresses of `cache` and `memory`.
    graphs: HashMap<Shape, Graph>,
    /// Whether it has all its kernels. Until then, it compiles together those of each pass of a new size.
    pub is_precompiled: bool,
    /// The tokens and the rows of logits of those passes.
    sizes_run: HashSet<[usize; 2]>,
}

/// What a pass works in, and the most that each part has room for.
struct Memory {
    batch: Batch,
    words: usize,
    buffers: Buffers,
    reordered: Mutex<Buffer>,
    tokens: usize,
    logits: Buffer,
    logit_rows: usize,
    is_rehearsal: bool,
}

impl<'a> Runner<'a> {
    /// With a cache that has no room yet.
    pub fn new(model: &'a Model, stream: &'a Stream, page_len: BySpan<Option<usize>>) -> Result<Self> {
        let cache = CacheMemory::new(stream, model, page_len)?;
        let memory = Memory::new(model, stream, 0, 0, 0)?;
        let is_precompiled = stream.device().kind() == DeviceKind::Cpu;
        Ok(Self { model, stream, cache, memory, graphs: HashMap::new(), is_precompiled, sizes_run: HashSet::new() })
    }

    /// One with a cache like its own, on the stream that [`Stream::precompile`] gives.
    pub fn stand_in<'b>(&self, stream: &'b Stream) -> Result<Runner<'b>>
    where
        'a: 'b,
    {
        let mut runner = Runner::new(self.model, stream, self.cache.page_len)?;
        (runner.is_precompiled, runner.memory.is_rehearsal) = (true, true);
        Span::ALL.into_iter().try_for_each(|span| runner.grow_cache(span, 0, self.cache_capacity(span)))?;
        runner.allocate_states(self.cache.cache.states.shape()[0], 1)?;
        Ok(runner)
    }

    pub fn is_rehearsal(&self) -> bool {
        self.memory.is_rehearsal
    }

    pub fn cache_capacity(&self, span: Span) -> usize {
        self.cache.capacity[span as usize]
    }

    pub fn page_len(&self) -> BySpan<Option<usize>> {
        self.cache.page_len
    }

    /// Makes room for `capacity` tokens in the layers of a span, and keeps the first `used`.
    pub fn grow_cache(&mut self, span: Span, used: usize, capacity: usize) -> Result<()> {
        self.graphs.clear();
        self.cache.grow(self.stream, self.model, span, used, capacity)
    }

    /// Makes room for the recurrent states of so many sequences, and for so many snapshots of them.
    pub fn allocate_states(&mut self, slots: usize, snapshots: usize) -> Result<()> {
        self.graphs.clear();
        self.cache.allocate_states(self.stream, self.model, slots, snapshots)
    }

    /// Gives a slot a snapshot's state, or else that of an empty sequence.
    pub fn restore(&mut self, slot: usize, snapshot: Option<usize>) -> Result<()> {
        self.cache.restore(self.stream, slot, snapshot)
    }

    pub fn save(&mut self, slot: usize, snapshot: usize) -> Result<()> {
        self.cache.save(self.stream, slot, snapshot)
    }

    /// Makes room for passes of up to this shape. Otherwise the memory grows when it must.
    pub fn reserve(&mut self, shape: Shape) -> Result<()> {
        let Memory { words, tokens, logit_rows, .. } = self.memory;
        if shape.words() > words || shape.tokens > tokens || shape.logit_rows > logit_rows {
            self.graphs.clear();
            let (words, tokens) = (words.max(shape.words()), tokens.max(shape.tokens));
            let larger = Memory::new(self.model, self.stream, words, tokens, logit_rows.max(shape.logit_rows))?;
            self.memory = Memory { is_rehearsal: self.is_rehearsal(), ..larger };
        }
        Ok(())
    }

    /// Starts a pass.
    pub fn run(&mut self, pieces: &[Piece]) -> Result<()> {
        self.run_with(pieces, |_| Ok(()))
    }

    /// The same, where `fill` replaces some of the tokens with ones that only the device knows.
    pub fn run_with(&mut self, pieces: &[Piece], fill: impl FnOnce(ViewMut) -> Result<()>) -> Result<()> {
        let mut shape = Shape::of(pieces, self.cache.page_len);
        let has_graphs = self.stream.device().kind() != DeviceKind::Cpu;
        let is_replayed = has_graphs && shape.prefills == 0 && shape.logit_rows == shape.tokens;
        if is_replayed {
            shape = padded(shape);
        }
        if !self.is_precompiled && self.sizes_run.insert([shape.tokens, shape.logit_rows]) {
            self.stream.precompile(|stream| self.stand_in(stream)?.run(pieces))?;
        }
        self.prepare(pieces, shape)?;
        fill(self.memory.batch.tokens_mut()?)?;

        let Self { model, stream, cache, memory, graphs, .. } = self;
        let mut pass = || memory.pass(model, stream, &mut cache.cache, shape, None);
        if let Some(graph) = graphs.get(&shape) {
            return Ok(stream.replay(graph)?);
        }
        // The direct run compiles and allocates, which would make the capture slow and its graph large.
        pass()?;
        if is_replayed {
            graphs.insert(shape, stream.capture(pass)?);
        }
        Ok(())
    }

    /// Runs a pass under `observe`, and gives the result of the last norm.
    pub fn run_observed(&mut self, piece: Piece, observe: Observer) -> Result<View<'_>> {
        let shape = Shape::of(&[piece], self.cache.page_len);
        self.prepare(&[piece], shape)?;
        self.memory.pass(self.model, self.stream, &mut self.cache.cache, shape, Some(observe))?;
        self.memory.buffers.hidden.normed()
    }

    /// The first rows of the latest pass's logits.
    pub fn logits(&self, rows: usize) -> Result<View<'_>> {
        self.memory.logits.view([rows, self.model.config().vocab])
    }

    fn prepare(&mut self, pieces: &[Piece], shape: Shape) -> Result<()> {
        self.reserve(shape)?;
        self.memory.batch.set(self.stream, pieces, shape, self.cache.page_len)
    }
}

/// The shape of the graph that serves a decode pass. Few graphs serve all passes, and none does much idle work.
pub(super) fn padded(shape: Shape) -> Shape {
    let rows = match shape.decodes {
        rows @ ..=8 => rows.next_power_of_two(),
        rows @ ..=64 => rows.next_multiple_of(8),
        rows => rows.next_multiple_of(32),
    };
    let entries = shape.entries.map(|len| if len == 0 { 0 } else { len.next_power_of_two().max(MIN_GRAPH_ENTRIES) });
    Shape { tokens: rows, decodes: rows, logit_rows: rows, entries, ..shape }
}

impl Memory {
    fn new(model: &Model, stream: &Stream, words: usize, tokens: usize, logit_rows: usize) -> Result<Self> {
        Ok(Self {
            batch: Batch::new(stream, words)?,
            words,
            buffers: model.buffers(stream, tokens)?,
            reordered: Buffer::new(stream, model.dtype(), tokens.max(logit_rows), model.reordered_widths())?.into(),
            tokens,
            logits: Buffer::new(stream, DType::F32, logit_rows, [model.config().vocab])?,
            logit_rows,
            is_rehearsal: false,
        })
    }

    fn pass(
        &mut self,
        model: &Model,
        stream: &Stream,
        cache: &mut Cache,
        shape: Shape,
        observer: Option<Observer>,
    ) -> Result<()> {
        let Inputs { tokens, sequences, logit_rows } = self.batch.inputs()?;
        let pass = Pass {
            stream,
            sequences: &sequences,
            observer,
            is_rehearsal: self.is_rehearsal,
            reordered: &self.reordered,
        };
        let wanted = (shape.logit_rows < shape.tokens && observer.is_none()).then_some(logit_rows);
        model.forward(&pass, tokens, wanted, &mut self.buffers, cache)?;
        if shape.logit_rows == 0 {
            return Ok(());
        }
        let hidden = self.buffers.hidden.normed()?;
        model.predict(&pass, hidden, self.logits.view_mut([shape.logit_rows, model.config().vocab])?)
    }
}

//! What runs sequences through a [`Model`]: many at once in an [`Engine`], or one in a [`Session`].

mod allocator;
mod batch;
mod cache;
mod importance;
mod options;
mod pages;
mod precompile;
mod request;
mod runner;
pub(crate) mod sampling;
mod scheduler;
mod session;
mod window;

use lowbit::{DType, DeviceKind, SampleSettings, Stream};

use self::batch::{Piece, Shape};
pub use self::options::EngineOptions;
use self::options::Sizes;
pub use self::request::{Constraint, Event, Finish, Request, RequestId, Token};
use self::runner::Runner;
use self::sampling::Sampling;
use self::scheduler::{Scheduler, Sequence, Work};
pub use self::session::Session;
use crate::layers::{Buffer, Span};
use crate::{Error, Model, Result};

/// Continues many prompts at once, on one device. Requests join and leave between steps.
///
/// ```no_run
/// # use lowbit_model::{Checkpoint, Engine, EngineOptions, LoadOptions, Model, Request};
/// # let (checkpoint, stream) = (Checkpoint::open("model.gguf")?, lowbit::Device::auto()?.stream()?);
/// # let (tokenizer, model) = (checkpoint.tokenizer()?, Model::load(&stream, &checkpoint, LoadOptions::default(), &())?);
/// let mut engine = Engine::new(&model, &stream, EngineOptions::default().context(1024).parallel(2))?;
/// for prompt in ["Once upon a time", "The capital of France is"] {
///     engine.add(Request::new(tokenizer.encode(prompt)?, 100))?;
/// }
/// while !engine.is_idle() {
///     for event in engine.step()? {
///         println!("{:?} drew {:?}", event.request, event.token);
///     }
/// }
/// # Ok::<(), lowbit_model::Error>(())
/// ```
pub struct Engine<'a> {
    runner: Runner<'a>,
    scheduler: Scheduler,
    sampling: Sampling,
    sizes: Sizes,
    pages: usize,
    next_id: u64,
    /// The draw that the device is still working towards.
    pending: Option<Draw>,
    /// On a GPU, brings one step's tokens to the host while the next step runs.
    reader: Option<Stream>,
    /// For each sequence whose token only the device knows, its row of the latest draw.
    unread_rows: Buffer,
}

struct Draw {
    /// The request of each row.
    requests: Vec<RequestId>,
    done: lowbit::Event,
}

/// What an engine is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that have pages.
    pub running: usize,
    /// Those that wait for their turn.
    pub waiting: usize,
    /// The tokens that the pages of running requests have room for.
    pub cache_used: usize,
    /// The tokens that the KV cache has room for.
    pub cache_capacity: usize,
    /// How often a running request has had to give up its pages.
    pub preemptions: u64,
}

impl<'a> Engine<'a> {
    /// An engine with no requests, whose work goes on `stream`. It takes its memory now.
    pub fn new(model: &'a Model, stream: &'a Stream, options: EngineOptions) -> Result<Self> {
        let mut sizes = options.sizes(model, stream)?;
        let Sizes { context, parallel, step_tokens, page_len } = sizes;
        let mut runner = Runner::new(model, stream, [Some(page_len); 2])?;
        let entries = batch::entries(context, runner.page_len());
        let decode = runner::padded(Shape { decodes: parallel, entries, ..Shape::default() });
        runner.reserve(Shape { tokens: step_tokens.max(decode.tokens), prefills: parallel, ..decode })?;
        let mut sampling =
            Sampling::new(stream, model.config().vocab, parallel, Request::MAX_ALTERNATIVES)?.with_tables(stream)?;
        sampling.suppress(&model.suppressed);

        let capacity = options.capacity(model, stream, &mut sizes)?;
        runner.grow_cache(Span::Full, 0, (capacity.pages + 1) * page_len)?;
        if let Some((_, pages)) = capacity.window {
            runner.grow_cache(Span::Window, 0, (pages + 1) * page_len)?;
        }
        runner.allocate_states(sizes.parallel, capacity.snapshots)?;
        let on_gpu = stream.device().kind() != DeviceKind::Cpu;
        Ok(Self {
            runner,
            scheduler: Scheduler::new(capacity, sizes.parallel, step_tokens),
            sampling,
            sizes,
            pages: capacity.pages,
            next_id: 0,
            pending: None,
            reader: on_gpu.then(|| stream.device().stream()).transpose()?,
            unread_rows: Buffer::new(stream, DType::U32, parallel, [1])?,
        })
    }

    /// The most tokens in a sequence, prompt and reply together.
    pub fn context(&self) -> usize {
        self.sizes.context
    }

    /// The most sequences that run at once.
    pub fn parallel(&self) -> usize {
        self.sizes.parallel
    }

    /// Puts a request at the end of the queue.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let (prompt_len, context) = (request.prompt.len(), self.context());
        self.runner.model.config().require_tokens(&request.prompt)?;
        if prompt_len == 0 {
            return Err(Error::Argument("the prompt is empty".into()));
        }
        if prompt_len >= context {
            return Err(Error::ContextExceeded { tokens: prompt_len + 1, context });
        }
        if request.max_tokens == 0 {
            return Err(Error::Argument("a request must ask for at least one token".into()));
        }
        if request.alternatives > Request::MAX_ALTERNATIVES {
            let (asked, most) = (request.alternatives, Request::MAX_ALTERNATIVES);
            return Err(Error::Argument(format!("{asked} alternatives are over the limit of {most}")));
        }
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let limit = context.min(prompt_len.saturating_add(request.max_tokens));
        self.scheduler.waiting.push_back(Sequence::new(id, request, limit));
        Ok(id)
    }

    /// Forgets a request and frees its pages. It gets no more events. Says whether it was still there.
    pub fn cancel(&mut self, request: RequestId) -> bool {
        self.scheduler.remove(request)
    }

    /// Whether every request has had its last event.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// What it is doing.
    pub fn stats(&self) -> EngineStats {
        EngineStats {
            running: self.scheduler.running.len(),
            waiting: self.scheduler.waiting.len(),
            cache_used: self.scheduler.allocator.used_tokens(),
            cache_capacity: self.pages * self.sizes.page_len,
            preemptions: self.scheduler.preemptions,
        }
    }

    /// Runs one forward pass, over a token of each sequence that is decoding and over pieces of prompts.
    ///
    /// A GPU is left running that pass, and the events are those of the one before. An error is the device's, and after
    /// one the engine is of no more use.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        let requests = self.start_pass()?;
        self.read_draw(&mut events)?;
        self.start_draw(requests, &mut events)?;
        if self.reader.is_none() {
            self.read_draw(&mut events)?;
        }
        Ok(events)
    }

    /// Gives the request of each row of the pass's logits.
    fn start_pass(&mut self) -> Result<Vec<RequestId>> {
        let stream = self.runner.stream;
        let mut step = self.scheduler.schedule();
        if step.is_empty() {
            return Ok(Vec::new());
        }
        let running = &self.scheduler.running;
        step.sort_by_key(|work| (running[work.index].unread.is_none(), work.positions.len() > 1));

        let (mut pieces, mut unread_rows, mut requests) = (Vec::new(), Vec::new(), Vec::new());
        for &Work { index, ref positions, admission, .. } in &step {
            let sequence = &running[index];
            if let Some(admission) = admission {
                self.runner.restore(sequence.slot, admission.snapshot)?;
                self.sampling.clear_mask(stream, sequence.slot)?;
            }
            if admission.is_some() && sequence.request.sampler.settings.has_penalties() {
                let (prompt, drawn) = sequence.tokens().split_at(sequence.prompt_len);
                self.sampling.set_history(stream, sequence.slot, prompt, drawn)?;
            }
            let draws = positions.end == sequence.len();
            if draws {
                requests.push(sequence.id);
            }
            unread_rows.extend(sequence.unread.map(|row| row as u32));
            let tokens = if sequence.unread.is_some() { &[0] } else { &sequence.tokens()[positions.clone()] };
            let pages = [&sequence.holding.pages[..], &sequence.holding.window_pages];
            pieces.push(Piece {
                tokens,
                start: positions.start,
                pages,
                state_slot: sequence.slot,
                logits: draws.into(),
            });
        }
        self.runner.run_with(&pieces, |tokens| {
            let count = unread_rows.len();
            if count > 0 {
                self.unread_rows.view_mut([count])?.copy_from_slice(stream, &unread_rows)?;
                let rows = self.unread_rows.view([count])?;
                lowbit::index_select(stream, self.sampling.drawn()?, 0, rows, tokens.narrow(0, 0..count)?)?;
            }
            Ok(())
        })?;
        for work in step {
            if let Some(snapshot) = work.snapshot {
                self.runner.save(running[work.index].slot, snapshot)?;
            }
        }
        Ok(requests)
    }

    /// It comes after the last draw has been read, as a constraint must know every token so far.
    fn start_draw(&mut self, requests: Vec<RequestId>, events: &mut Vec<Event>) -> Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let stream = self.runner.stream;
        let mut rows = vec![SampleSettings::default(); requests.len()];
        for (row, &id) in requests.iter().enumerate() {
            // The token that was just read may have ended it.
            let Some(sequence) = self.scheduler.find(id) else { continue };
            let mut settings = sequence.request.sampler.settings;
            settings.draw += (sequence.tokens().len() - sequence.prompt_len) as u64;
            settings.slot = sequence.slot as u32;
            settings.alternatives = sequence.request.alternatives as u32;
            if let Some(constraint) = &mut sequence.request.constraint {
                let mut mask = vec![0; self.runner.model.config().vocab.div_ceil(32)];
                if let Err(error) = constraint.allow(&mut mask) {
                    events.push(sequence.event(None, Some(Finish::Failed(error))));
                    self.scheduler.remove(id);
                    continue;
                }
                self.sampling.set_mask(stream, sequence.slot, mask)?;
                settings.masked = true;
            }
            sequence.unread = Some(row);
            rows[row] = settings;
        }
        self.sampling.run(stream, self.runner.logits(rows.len())?, &rows)?;
        self.pending = Some(Draw { requests, done: stream.record()? });
        Ok(())
    }

    fn read_draw(&mut self, events: &mut Vec<Event>) -> Result<()> {
        let Some(Draw { requests, done }) = self.pending.take() else { return Ok(()) };
        let reader = self.reader.as_ref().unwrap_or(self.runner.stream);
        reader.wait(&done)?;
        self.sampling.fetch(reader)?;
        self.runner.stream.poll()?;
        for (row, id) in requests.into_iter().enumerate() {
            let Some(sequence) = self.scheduler.find(id) else { continue };
            let token = self.sampling.result(row, sequence.request.alternatives);
            let finish = match &token {
                Some(token) => sequence.push(token.id),
                None if sequence.request.constraint.is_none() => Some(Finish::Failed(self.runner.model.not_finite())),
                None => Some(Finish::Failed(Error::NoToken)),
            };
            let has_ended = finish.is_some();
            events.push(sequence.event(token, finish));
            if has_ended {
                self.scheduler.remove(id);
            }
        }
        Ok(())
    }
}

impl Sequence {
    /// Adds the token that was drawn, and says if that ends the sequence.
    fn push(&mut self, token: u32) -> Option<Finish> {
        self.unread = None;
        self.request.prompt.push(token);
        if self.request.end_tokens.contains(&token) {
            return Some(Finish::End);
        }
        if let Some(Err(error)) = self.request.constraint.as_mut().map(|constraint| constraint.accept(token)) {
            return Some(Finish::Failed(error));
        }
        (self.len() == self.limit).then_some(Finish::Length)
    }

    fn event(&self, token: Option<Token>, finish: Option<Finish>) -> Event {
        Event { request: self.id, token, finish, cached_tokens: self.cached_tokens }
    }
}

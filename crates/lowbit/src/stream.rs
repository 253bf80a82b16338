//! Queues of work, and the events and graphs that go with them.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowbit_gpu::{Driver, Gpu, Instance};
use rayon::prelude::*;

use crate::cpu::Cpu;
use crate::error::require;
use crate::{Device, Error, Result};

/// An ordered queue of work on one device. On a GPU an op returns before its work is done; on the CPU, after.
///
/// A stream can move between threads but serves one at a time.
pub struct Stream {
    device: Device,
    /// What its graphs and links know it by.
    pub(crate) identity: Arc<()>,
    pub(crate) queue: Queue,
}

pub(crate) enum Queue {
    Cpu(Cpu),
    Gpu(lowbit_gpu::Stream),
}

/// A point in a stream's work.
pub struct Event(Moment);

enum Moment {
    Host(Instant),
    Gpu(lowbit_gpu::Event),
}

/// Captured work, to be replayed with one call. It keeps alive all the memory that it touches.
pub struct Graph {
    work: lowbit_gpu::Graph,
    stream: Arc<()>,
}

impl Stream {
    pub(crate) fn new(device: &Device, on_gpu: Option<lowbit_gpu::Stream>) -> Self {
        let queue = on_gpu.map_or_else(|| Queue::Cpu(Cpu::new()), Queue::Gpu);
        Self { device: device.clone(), identity: Arc::default(), queue }
    }

    /// Makes a stream of the CPU use at most this many threads, the caller's included, in place of one for each
    /// physical core that the process may use. Results do not depend on the number. A GPU's stream refuses.
    pub fn with_threads(mut self, threads: NonZeroUsize) -> Result<Self> {
        let Queue::Cpu(cpu) = &mut self.queue else { return Err(self.device.unsupported("a choice of threads")) };
        cpu.set_threads(threads.get());
        Ok(self)
    }

    /// The threads of the host that run this stream's work: one for a GPU's.
    pub fn threads(&self) -> usize {
        if let Queue::Cpu(cpu) = &self.queue { cpu.threads() } else { 1 }
    }

    /// The device that runs this stream's work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for all work so far. If an op met an index out of range, returns that error, once.
    pub fn synchronize(&self) -> Result<()> {
        match &self.queue {
            Queue::Cpu(cpu) => cpu.take_fault(),
            Queue::Gpu(stream) => Ok(stream.synchronize()?),
        }
    }

    /// Like [`synchronize`](Self::synchronize), for the work that happens to have ended. It does not wait.
    pub fn poll(&self) -> Result<()> {
        match &self.queue {
            Queue::Cpu(cpu) => cpu.take_fault(),
            Queue::Gpu(stream) => Ok(stream.poll()?),
        }
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event(match &self.queue {
            Queue::Cpu(_) => Moment::Host(Instant::now()),
            Queue::Gpu(stream) => Moment::Gpu(stream.record()?),
        }))
    }

    /// Makes later work wait for an event, which may be another stream's.
    pub fn wait(&self, event: &Event) -> Result<()> {
        match (&self.queue, &event.0) {
            (_, Moment::Host(_)) => Ok(()),
            (Queue::Cpu(_), Moment::Gpu(event)) => Ok(event.synchronize()?),
            (Queue::Gpu(stream), Moment::Gpu(event)) => Ok(stream.wait(event)?),
        }
    }

    /// Records, without running them, the ops that `work` puts on this stream. The CPU has no graphs.
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        /// Carries either side's error through the driver's capture.
        struct Failure<E>(E);
        impl<E: From<Error>> From<lowbit_gpu::Error> for Failure<E> {
            fn from(error: lowbit_gpu::Error) -> Self {
                Self(Error::from(error).into())
            }
        }
        let work = self.graph_stream()?.capture(|| work().map_err(Failure)).map_err(|failure| failure.0)?;
        Ok(Graph { work, stream: self.identity.clone() })
    }

    /// Runs a graph's work on what its tensors hold now. It must be this stream's graph, whose scratch memory it uses.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let stream = self.graph_stream()?;
        require!(Arc::ptr_eq(&self.identity, &graph.stream), Argument, "replay", "another stream captured the graph");
        Ok(stream.replay(&graph.work)?)
    }

    /// Compiles, on all cores, the kernels that `work` would launch. An op otherwise compiles its own at its first use.
    ///
    /// `work` is given a stream that takes this one's tensors and weights, but runs nothing. Tensors that are made on it
    /// take no memory, read as zeros, and are of no use elsewhere. The CPU has no kernels, and does not call `work`.
    ///
    /// ```
    /// # use lowbit::{DType, Device, Format, Linear, Tensor, Weight};
    /// # let stream = Device::cpu().stream()?;
    /// let weight = Weight::quantize(&stream, &[0.5; 3 * 64], [3, 64], Format::Q4_0)?;
    /// stream.precompile(|stream| {
    ///     (1..=512).try_for_each(|tokens| {
    ///         let zeros = |columns| Tensor::zeros(stream, DType::Bf16, [tokens, columns]);
    ///         Linear::new(&weight).run(stream, &zeros(64)?, &mut zeros(3)?)
    ///     })
    /// })?;
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    pub fn precompile<E: From<Error>>(&self, work: impl FnOnce(&Self) -> Result<(), E>) -> Result<(), E> {
        let Some(gpu) = &self.device.0 else { return Ok(()) };
        if gpu.driver() == Driver::Survey {
            return work(&self.device.stream()?);
        }
        let stand_in = gpu.stand_in().map_err(Error::from)?;
        let earlier = stand_in.instances();
        work(&Device(Some(stand_in.clone())).stream()?)?;
        let mut wanted = stand_in.instances();
        wanted.retain(|instance| !earlier.contains(instance));
        let compile = |Instance { template, params }: Instance| gpu.kernel(template, &params).map(drop);
        Ok(wanted.into_par_iter().with_max_len(1).try_for_each(compile).map_err(Error::from)?)
    }

    /// Whether it is one that [`precompile`](Self::precompile) has given. Weights that are loaded on it are not packed.
    pub fn is_stand_in(&self) -> bool {
        self.device.0.as_ref().is_some_and(Gpu::is_stand_in)
    }

    fn graph_stream(&self) -> Result<&lowbit_gpu::Stream> {
        match &self.queue {
            Queue::Cpu(_) => Err(self.device.unsupported("graphs")),
            Queue::Gpu(stream) => Ok(stream),
        }
    }

    /// Refuses an operand that lives elsewhere: on `gpu`, or with `None` on the host.
    pub(crate) fn require_here(&self, op: &'static str, operand: &'static str, gpu: Option<&Gpu>) -> Result<()> {
        if gpu == self.device.0.as_ref()
            || self.device.0.as_ref().zip(gpu).is_some_and(|(own, its)| own.takes_buffers_of(its))
        {
            return Ok(());
        }
        let found = Device(gpu.cloned()).to_string();
        let expected = self.device.to_string();
        Err(Error::WrongDevice { op, operand, found, expected })
    }
}

impl Event {
    /// Waits until the stream has reached this event.
    pub fn synchronize(&self) -> Result<()> {
        match &self.0 {
            Moment::Host(_) => Ok(()),
            Moment::Gpu(event) => Ok(event.synchronize()?),
        }
    }

    /// Waits for this event and gives the device's time since an earlier one.
    pub fn elapsed_since(&self, earlier: &Event) -> Result<Duration> {
        self.synchronize()?;
        match (&self.0, &earlier.0) {
            (Moment::Host(end), Moment::Host(start)) => Ok(end.saturating_duration_since(*start)),
            (Moment::Gpu(end), Moment::Gpu(start)) => Ok(end.elapsed_since(start)?),
            _ => Err(Error::Argument { op: "elapsed_since", reason: "the events are of different devices".into() }),
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device).finish()
    }
}

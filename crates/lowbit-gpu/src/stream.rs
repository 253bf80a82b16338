//! An ordered queue of work on one device.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::{fmt, ptr, slice};

use crate::blas::Session;
use crate::driver::{Command, Queue};
use crate::fault::FaultWord;
use crate::graph::Capture;
use crate::timeline::Timeline;
use crate::{Buffer, Driver, Error, Event, Gpu, In, Kernel, KernelArgs, Out, Result, Scratch};

/// Programmatic dependent launch: whether a kernel may start while the one before it is still running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pdl {
    /// It may, where the device has PDL: it runs as far as its `await_previous_kernel`.
    #[default]
    On,
    /// It starts after all earlier work has ended.
    Off,
}

/// An ordered queue of work on one device, from [`Gpu::stream`]. Dropping it waits for that work.
pub struct Stream {
    gpu: Gpu,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) capture: RefCell<Option<Capture>>,
    fault_word: FaultWord,
    /// The fault words of the graphs replayed since the last synchronization.
    pub(crate) replayed: RefCell<Vec<Arc<FaultWord>>>,
    workspace: RefCell<Option<Buffer>>,
    /// The workspaces that another library's graphs use. There is no telling when those graphs end.
    captured_workspaces: RefCell<Vec<Buffer>>,
    /// With whether they have been cleared, and not only in a graph.
    counters: RefCell<Option<(Buffer, bool)>>,
    pub(crate) blas: RefCell<Option<Session>>,
    /// Why an address handed out since the last launch is null.
    refusal: Cell<Option<Box<Error>>>,
}

impl Stream {
    /// The number of a stream's [`counters`](Self::counters).
    pub const COUNTERS: usize = 1 << 14;

    pub(crate) fn new(gpu: &Gpu, queue: Box<dyn Queue>) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            timeline: Arc::new(Timeline::new(queue)),
            capture: RefCell::default(),
            fault_word: gpu.device.fault_words.lend()?,
            replayed: RefCell::default(),
            workspace: RefCell::default(),
            captured_workspaces: RefCell::default(),
            counters: RefCell::default(),
            blas: RefCell::default(),
            refusal: Cell::default(),
        })
    }

    /// The device that does the work.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The vendor's `CUstream` or `hipStream_t`, for another library to put work on. A simulated GPU has none.
    pub fn handle(&self) -> Option<usize> {
        self.timeline.queue.handle()
    }

    /// Uninitialised memory, aligned to 256 bytes. It may wait for work on dropped buffers in order to reuse them.
    pub fn alloc(&self, bytes: usize) -> Result<Buffer> {
        let _ban = self.is_captured_by_owner()?.then(|| self.gpu.device.pool.ban_release());
        Buffer::alloc(&self.gpu, bytes)
    }

    /// The stream's one workspace, grown to at least `bytes`. What it holds lasts only until the next call.
    pub fn scratch(&self, bytes: usize) -> Result<Scratch> {
        let mut workspace = self.workspace.borrow_mut();
        let buffer = match workspace.take().filter(|buffer| buffer.len() >= bytes) {
            Some(buffer) => buffer,
            // Sizes that creep upwards would otherwise allocate every time.
            None => self.alloc(bytes.saturating_add(bytes / 8)).or_else(|_| self.alloc(bytes))?,
        };
        let buffer = &workspace.insert(buffer).0;
        let mut captured = self.captured_workspaces.borrow_mut();
        if !captured.last().is_some_and(|last| Arc::ptr_eq(&last.0, buffer)) && self.is_captured_by_owner()? {
            captured.push(Buffer(buffer.clone()));
        }
        Ok(Scratch(Buffer(buffer.clone())))
    }

    /// The address of [`COUNTERS`](Self::COUNTERS) of `u32`, for the blocks of the next launch to count themselves in.
    /// They are zero, and the launch must leave them so. As with the workspace, a graph keeps those of its stream.
    pub fn counters(&self) -> Result<Out> {
        const BYTES: usize = Stream::COUNTERS * size_of::<u32>();
        let mut counters = self.counters.borrow_mut();
        let (buffer, are_cleared) = match &mut *counters {
            Some(counters) => counters,
            none => none.insert((self.alloc(BYTES)?, false)),
        };
        if !*are_cleared {
            self.fill(buffer, 0, BYTES, 0)?;
            *are_cleared = !self.is_capturing() && !self.is_captured_by_owner()?;
        }
        Ok(self.output(buffer, 0))
    }

    /// Copies `bytes` into the buffer at `offset`.
    pub fn upload(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let queue = self.direct("upload")?;
        let to = self.touch(buffer, offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: `touch` checked the range and holds it for this stream.
        unsafe { queue.upload(bytes, to) }
    }

    /// Fills `bytes` from the buffer at `offset`, and [synchronizes](Self::synchronize).
    pub fn download(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let queue = self.direct("download")?;
        let from = self.touch(buffer, offset, bytes.len())?;
        if bytes.is_empty() {
            return self.synchronize();
        }
        // SAFETY: `touch` checked the range and holds it for this stream.
        unsafe { queue.download(from, bytes) }?;
        self.take_fault()
    }

    /// Copies between two ranges that do not overlap.
    pub fn copy(&self, src: &Buffer, src_offset: usize, dst: &Buffer, dst_offset: usize, bytes: usize) -> Result<()> {
        let from = self.touch(src, src_offset, bytes)?;
        let to = self.touch(dst, dst_offset, bytes)?;
        if from.abs_diff(to) < bytes as u64 {
            return Err(Error::OverlappingCopy);
        }
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: `touch` checked both ranges and holds them for this stream.
        unsafe { self.timeline.queue.submit(Command::Copy { from, to, bytes }) }
    }

    /// Sets `bytes` bytes at `offset` to `value`.
    pub fn fill(&self, buffer: &Buffer, offset: usize, bytes: usize, value: u8) -> Result<()> {
        let to = self.touch(buffer, offset, bytes)?;
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: `touch` checked the range and holds it for this stream.
        unsafe { self.timeline.queue.submit(Command::Fill { to, bytes, value }) }
    }

    /// The address at which the next launch reads a buffer.
    ///
    /// An offset past the end, or another device's buffer, makes that launch return an error.
    pub fn input(&self, buffer: &Buffer, byte_offset: usize) -> In {
        self.output(buffer, byte_offset).into()
    }

    /// The address at which the next launch writes a buffer. See [`input`](Self::input).
    pub fn output(&self, buffer: &Buffer, byte_offset: usize) -> Out {
        self.touch(buffer, byte_offset, 0).map(Out).unwrap_or_else(|error| {
            self.refusal.set(Some(error.into()));
            Out::NULL
        })
    }

    /// The `u32` in which the next launch may store a nonzero code, for [`synchronize`](Self::synchronize) to return.
    pub fn fault_word(&self) -> Out {
        self.capture.borrow().as_ref().map_or(self.fault_word.device, |capture| capture.fault_word.device)
    }

    /// Runs `blocks` blocks of a kernel, which may [overlap](Pdl::On) the one before it.
    ///
    /// # Safety
    /// With these arguments and this many blocks, the kernel touches only its fault word and the buffers whose
    /// addresses this stream gave for this launch. Those buffers are not dropped before this call returns.
    pub unsafe fn launch<A: KernelArgs>(&self, kernel: &Kernel, blocks: u64, args: &A) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(kernel, blocks, args, Pdl::On) }
    }

    /// Runs `blocks` blocks of a kernel.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_with<A: KernelArgs>(&self, kernel: &Kernel, blocks: u64, args: &A, pdl: Pdl) -> Result<()> {
        let loaded = kernel.0;
        let cluster = kernel.cluster();
        let name = loaded.template.name;
        let expected = loaded.template.args;
        self.take_refusal()?;
        self.gpu.device.check_owns("the kernel", loaded.device)?;
        if expected.rust_type != TypeId::of::<A>() {
            return Err(Error::WrongArgs { kernel: name, expected: expected.name, given: A::DECL.name });
        }
        if blocks > i32::MAX as u64 || !blocks.is_multiple_of(cluster.into()) {
            return Err(Error::Grid { kernel: name, blocks, cluster });
        }
        if blocks == 0 {
            return Ok(());
        }
        if self.gpu.driver() != Driver::Survey {
            tracing::trace!("launching {name}");
        }
        // SAFETY: any value may be viewed as bytes that are possibly uninitialised; the rest is the caller's promise.
        unsafe {
            let args = slice::from_raw_parts(ptr::from_ref(args).cast(), size_of::<A>());
            let function = &*loaded.function;
            self.timeline.queue.submit(Command::Launch { function, blocks: blocks as u32, args, pdl })
        }
    }

    /// Waits for all the work so far. If a kernel reported a fault, returns it once as [`Error::Fault`].
    pub fn synchronize(&self) -> Result<()> {
        self.direct("synchronize")?.synchronize()?;
        self.take_fault()
    }

    /// Like [`synchronize`](Self::synchronize), for the work that happens to have ended. It does not wait.
    pub fn poll(&self) -> Result<()> {
        // Every word is cleared, and the first fault is the one that is returned.
        let mut code = self.fault_word.take();
        for word in self.replayed.borrow().iter() {
            code = code.or(word.take());
        }
        match code {
            Some(code) => Err(Error::Fault(code)),
            None => Ok(()),
        }
    }

    /// Marks the end of the work so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { device: self.gpu.device, fence: self.direct("record an event")?.record()? })
    }

    /// Makes later work wait, on the device, until `event` is reached.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.gpu.device.check_owns("the event", event.device)?;
        self.direct("wait for an event")?.wait(&*event.fence)
    }

    /// The queue, for an action that a graph cannot hold.
    pub(crate) fn direct(&self, action: &'static str) -> Result<&dyn Queue> {
        let is_captured = self.is_capturing() || self.is_captured_by_owner()?;
        if is_captured { Err(Error::DuringCapture(action)) } else { Ok(&*self.timeline.queue) }
    }

    fn is_captured_by_owner(&self) -> Result<bool> {
        Ok(!self.is_capturing() && self.timeline.queue.is_captured_by_owner()?)
    }

    /// The address of a range, which it [holds](Self::hold).
    pub(crate) fn touch(&self, buffer: &Buffer, offset: usize, bytes: usize) -> Result<u64> {
        if self.gpu.device.stands_in_for(buffer.gpu().device) {
            return buffer.address_of(offset, bytes);
        }
        self.gpu.device.check_owns("the buffer", buffer.gpu().device)?;
        let address = buffer.address_of(offset, bytes)?;
        self.hold(buffer);
        Ok(address)
    }

    /// Keeps the memory from being reused until this stream, or the graph it is capturing, is done with it.
    pub(crate) fn hold(&self, buffer: &Buffer) {
        match &mut *self.capture.borrow_mut() {
            Some(capture) => capture.keep(buffer),
            None => buffer.0.note_use(&self.timeline),
        }
    }

    pub(crate) fn take_refusal(&self) -> Result<()> {
        self.refusal.take().map_or(Ok(()), |error| Err(*error))
    }

    /// After a wait, when no kernel can still write the fault words of replayed graphs.
    fn take_fault(&self) -> Result<()> {
        let fault = self.poll();
        self.replayed.borrow_mut().clear();
        fault
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The fault words go back to the device, so no kernel may still write them.
        if let Err(error) = self.timeline.finish().and_then(|()| self.take_fault()) {
            tracing::warn!(%error, "a stream was dropped with an error that nobody had read");
        }
        self.gpu.device.spare_blas.lock().extend(self.blas.take());
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.timeline.id, self.gpu)
    }
}

//! What ops on the CPU share: threads, scratch memory and vector instructions.

mod arena;
mod floats;
mod host;
pub(crate) mod math;
mod pool;
pub(crate) mod rows;
pub(crate) mod simd;

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

pub(crate) use arena::Allocation;
use arena::Arena;
use bytemuck::Pod;
pub(crate) use floats::{Reader, Writer};
use pool::Pool;
use simd::Isa;

use crate::Result;
use crate::error::Fault;
use crate::tensor::host_bytes::{CACHE_LINE, HostBytes};

/// Several tasks for each thread let the others make up for one that is late.
const TASKS_PER_THREAD: usize = 4;

/// The state of a stream on the CPU.
pub(crate) struct Cpu {
    pub isa: Isa,
    pool: Pool,
    scratch: RefCell<Option<HostBytes>>,
    intermediate: RefCell<Option<HostBytes>>,
    arena: RefCell<Arena>,
    fault: Cell<Option<Fault>>,
}

impl Cpu {
    pub fn new() -> Self {
        Self::with(Isa::best(), host::physical_cores())
    }

    pub fn with(isa: Isa, threads: usize) -> Self {
        Self {
            isa,
            pool: Pool::new(threads),
            scratch: RefCell::new(None),
            intermediate: RefCell::new(None),
            arena: RefCell::default(),
            fault: Cell::new(None),
        }
    }

    /// Threads beyond those that can run at once would only take turns, so they are not started.
    pub fn set_threads(&mut self, threads: usize) {
        self.pool = Pool::new(threads.min(host::logical_cores()));
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Calls `work` once for each of `0..tasks`, on the stream's threads.
    pub fn run(&self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.pool.run(tasks, &|task, _| work(task));
    }

    /// Like [`run`](Self::run), and lends each task `len` floats of the stream's scratch memory.
    pub fn run_with_room(&self, tasks: usize, len: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
        // Threads share no cache line, nor the pair of lines that a core fetches.
        let line = CACHE_LINE / size_of::<f32>();
        let stride = len.next_multiple_of(line) + 2 * line;
        let mut rooms = self.scratch::<f32>(stride.saturating_mul(if tasks > 1 { self.threads() } else { 1 }))?;
        let first = AtomicPtr::new(rooms.as_mut_ptr());
        self.pool.run(tasks, &|task, thread| {
            let first = first.load(Ordering::Relaxed);
            // SAFETY: `rooms` is borrowed throughout and has one for this thread, which runs one task at a time. A
            // single task runs on thread 0.
            work(task, unsafe { std::slice::from_raw_parts_mut(first.add(thread * stride), len) });
        });
        Ok(())
    }

    /// Shares out `0..items` in ranges of at least about `least`, each with `len` floats of scratch memory.
    pub fn run_ranges(
        &self,
        items: usize,
        least: usize,
        len: usize,
        work: impl Fn(Range<usize>, &mut [f32]) + Sync,
    ) -> Result<()> {
        let tasks = items.div_ceil(self.share(items, least));
        self.run_with_room(tasks, len, |task, room| work(part(&(0..items), tasks, task), room))
    }

    /// How many of `items` to give each task, when fewer than `least` are not worth handing to another thread.
    pub fn share(&self, items: usize, least: usize) -> usize {
        items.div_ceil(self.pool.threads() * TASKS_PER_THREAD).max(least).max(1)
    }

    /// Calls `work` with the index and the contents of each chunk of `len` items, on the stream's threads.
    pub fn run_chunks<T: Send>(&self, items: &mut [T], len: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let count = items.len();
        let first = AtomicPtr::new(items.as_mut_ptr());
        self.run(count.div_ceil(len.max(1)), |task| {
            let first = first.load(Ordering::Relaxed);
            let start = task * len;
            // SAFETY: the chunk lies in `items`, which is borrowed throughout, and no other task has this index.
            work(task, unsafe { std::slice::from_raw_parts_mut(first.add(start), len.min(count - start)) });
        });
    }

    /// The stream's scratch memory, with whatever the last op left in it. It grows and never shrinks.
    pub fn scratch<T: Pod>(&self, len: usize) -> Result<RefMut<'_, [T]>> {
        lend(&self.scratch, len)
    }

    /// The same, for what one pass of an op hands to the next, while each has the scratch memory to itself.
    pub fn intermediate(&self, len: usize) -> Result<RefMut<'_, [f32]>> {
        lend(&self.intermediate, len)
    }

    /// Zeroed memory for a weight.
    pub fn alloc_weight(&self, len: usize) -> Result<Allocation> {
        self.arena.borrow_mut().zeros(len)
    }

    /// Sets the error word, so that a bad index is reported at the same point as on a GPU.
    pub fn report(&self, fault: Fault) {
        self.fault.set(Some(fault));
    }

    pub fn take_fault(&self) -> Result<()> {
        self.fault.take().map_or(Ok(()), |fault| Err(Fault::error(fault as u32)))
    }
}

fn lend<T: Pod>(scratch: &RefCell<Option<HostBytes>>, len: usize) -> Result<RefMut<'_, [T]>> {
    let mut scratch = scratch.borrow_mut();
    let bytes = len.saturating_mul(size_of::<T>());
    let memory = match scratch.take().filter(|memory| memory.len() >= bytes) {
        Some(memory) => memory,
        None => HostBytes::zeros(bytes)?,
    };
    Ok(RefMut::map(scratch, |scratch| bytemuck::cast_slice_mut(&mut scratch.insert(memory)[..bytes])))
}

/// One of `count` nearly equal parts of a range.
pub(crate) fn part(whole: &Range<usize>, count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| whole.start + index * (whole.len() / count) + index.min(whole.len() % count);
    start(index)..start(index + 1)
}

pub(crate) fn description() -> String {
    let threads = host::physical_cores();
    let plural = if threads == 1 { "" } else { "s" };
    format!("{}, {}, {threads} thread{plural}", host::processor_name(), Isa::best().name())
}

//! The simulator's streams, events and graphs.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::library::{Program, Workspace};
use super::memory::Range;
use super::{Sim, pointer};
use crate::driver::{Command, Fence, Opaque, Queue, own};
use crate::{Result, WaveOrder};

pub(super) struct Stream {
    sim: &'static Sim,
    order: WaveOrder,
    capture: Mutex<Option<Vec<Step>>>,
    /// Made at the first launch, so that a stream that only copies needs no compiler.
    workspace: Mutex<Option<Workspace>>,
}

/// A [`Command`] that owns its arguments.
enum Step {
    Copy { from: u64, to: u64, bytes: usize },
    Fill { to: u64, bytes: usize, value: u8 },
    Launch { program: &'static Program, blocks: u32, args: Vec<Line>, args_bytes: usize },
}

/// Storage that is aligned for any argument.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([MaybeUninit<u8>; 64]);

impl From<Command<'_>> for Step {
    fn from(command: Command<'_>) -> Self {
        match command {
            Command::Copy { from, to, bytes } => Self::Copy { from, to, bytes },
            Command::Fill { to, bytes, value } => Self::Fill { to, bytes, value },
            Command::Launch { function, blocks, args, .. } => {
                let line = |bytes: &[_]| Line(std::array::from_fn(|i| *bytes.get(i).unwrap_or(&MaybeUninit::uninit())));
                let lines = args.chunks(size_of::<Line>()).map(line).collect();
                Self::Launch { program: own(function), blocks, args: lines, args_bytes: args.len() }
            }
        }
    }
}

impl Stream {
    pub fn new(sim: &'static Sim, order: WaveOrder) -> Self {
        Self { sim, order, capture: Mutex::default(), workspace: Mutex::default() }
    }

    /// # Safety
    /// Both ranges are valid.
    unsafe fn transfer(&self, from: *const u8, to: *mut u8, bytes: usize) -> Result<()> {
        let _transfer = self.sim.memory.lock();
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(from, to, bytes) };
        Ok(())
    }

    /// # Safety
    /// The memory that the step touches is valid.
    unsafe fn run(&self, step: &Step) -> Result<()> {
        match *step {
            // SAFETY: the caller's promise.
            Step::Copy { from, to, bytes } => unsafe { self.transfer(pointer(from), pointer(to), bytes) },
            Step::Fill { to, bytes, value } => {
                let _transfer = self.sim.memory.lock();
                // SAFETY: the caller's promise.
                unsafe { pointer(to).write_bytes(value, bytes) };
                Ok(())
            }
            Step::Launch { program, blocks, ref args, args_bytes } => {
                let mut slot = self.workspace.lock();
                let workspace = slot.take().map_or_else(Workspace::new, Ok)?;
                let args = Range::new(args.as_ptr().expose_provenance() as u64, args_bytes);
                let buffers = self.sim.memory.lock().allowed();
                // SAFETY: the caller's promise.
                unsafe { program.run(blocks, args, &buffers, self.order, slot.insert(workspace)) }
            }
        }
    }
}

impl Queue for Stream {
    unsafe fn upload(&self, from: &[u8], to: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(from.as_ptr(), pointer(to), from.len()) }
    }

    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(pointer(from), to.as_mut_ptr(), to.len()) }
    }

    unsafe fn submit(&self, command: Command<'_>) -> Result<()> {
        if let Some(steps) = &mut *self.capture.lock() {
            steps.push(command.into());
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.run(&command.into()) }
    }

    unsafe fn replay(&self, graph: &Opaque) -> Result<()> {
        // SAFETY: the caller's promise.
        own::<Vec<Step>>(graph).iter().try_for_each(|step| unsafe { self.run(step) })
    }

    fn begin_capture(&self) -> Result<()> {
        *self.capture.lock() = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<Opaque>> {
        Ok(Box::new(self.capture.lock().take().unwrap_or_default()))
    }

    fn record(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(Instant::now()))
    }

    fn wait(&self, _fence: &dyn Fence) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

impl Fence for Instant {
    fn is_reached(&self) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn since(&self, earlier: &dyn Fence) -> Result<Duration> {
        Ok(self.saturating_duration_since(*own(earlier)))
    }
}

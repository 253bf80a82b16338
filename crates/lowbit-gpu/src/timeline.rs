//! Points in a stream's work.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::driver::{Fence, Opaque, Queue};
use crate::gpu::Device;
use crate::{Error, Result};

/// A point in a stream's work, from [`Stream::record`](crate::Stream::record).
pub struct Event {
    pub(crate) device: &'static Device,
    pub(crate) fence: Box<dyn Fence>,
}

impl Event {
    /// Waits until the stream has reached this point.
    pub fn synchronize(&self) -> Result<()> {
        self.fence.synchronize()
    }

    /// Waits for both events, and returns the device's time from `earlier` to this one, or zero if that is negative.
    pub fn elapsed_since(&self, earlier: &Event) -> Result<Duration> {
        self.device.check_owns("the event", earlier.device)?;
        earlier.synchronize()?;
        self.synchronize()?;
        self.fence.since(&*earlier.fence)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(on {})", self.device)
    }
}

/// The part of a stream that its buffers keep, so that any thread that drops one can learn when it falls idle.
pub(crate) struct Timeline {
    /// Unique in the process, and never zero.
    pub id: u64,
    pub queue: Box<dyn Queue>,
    phase: Mutex<Phase>,
}

enum Phase {
    Running,
    /// A fence recorded now would become part of the graph, so one from just before stands in for it.
    Capturing(Arc<dyn Fence>),
    Finished,
    /// The stream is gone, and its work may not have ended.
    Lost,
}

impl Timeline {
    pub fn new(queue: Box<dyn Queue>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), queue, phase: Mutex::new(Phase::Running) }
    }

    /// A fence behind all the work so far, or `None` if it is known to be done.
    pub fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(match &*self.phase.lock() {
            Phase::Running if self.queue.is_captured_by_owner()? => {
                return Err(Error::DuringCapture("record an event"));
            }
            Phase::Running => Some(self.queue.record()?.into()),
            Phase::Capturing(before) => Some(before.clone()),
            Phase::Finished => None,
            Phase::Lost => return Err(Error::Driver { call: "dropping a stream", message: "its work is lost".into() }),
        })
    }

    pub fn begin_capture(&self) -> Result<()> {
        let mut phase = self.phase.lock();
        let before = self.queue.record()?;
        self.queue.begin_capture()?;
        *phase = Phase::Capturing(before.into());
        Ok(())
    }

    pub fn end_capture(&self) -> Result<Box<Opaque>> {
        let mut phase = self.phase.lock();
        *phase = Phase::Running;
        self.queue.end_capture()
    }

    /// Waits for the last of the work.
    pub fn finish(&self) -> Result<()> {
        let waited = self.queue.synchronize();
        // Even after a failure: a borrowed queue may now be destroyed.
        *self.phase.lock() = if waited.is_ok() { Phase::Finished } else { Phase::Lost };
        waited
    }

    pub fn is_finished(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Finished)
    }
}

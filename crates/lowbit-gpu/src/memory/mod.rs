//! Device memory: buffers, and the pool behind them.

mod heap;
mod peer;
mod pool;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::heap::Block;
pub use self::peer::{MemoryHandle, PeerBuffer};
pub(crate) use self::pool::{Pool, ReleaseBan};
use crate::driver::Contents;
use crate::timeline::Timeline;
use crate::{Error, Gpu, Result};

/// Bytes on a device, from [`Stream::alloc`](crate::Stream::alloc).
///
/// It may be dropped at any time: its memory is reused only after the streams and graphs that used it are done.
pub struct Buffer(pub(crate) Arc<Allocation>);

/// What a buffer shares with the graphs that use it.
pub(crate) struct Allocation {
    gpu: Gpu,
    address: u64,
    len: usize,
    /// `None` if the memory is not the pool's.
    block: Option<Block>,
    /// Whether it is from the driver's `reserve_shared`.
    is_shared: bool,
    users: Mutex<Vec<Arc<Timeline>>>,
    /// The id of one of `users`, which spares most launches the lock.
    last_user: AtomicU64,
}

impl Buffer {
    pub(crate) fn alloc(gpu: &Gpu, len: usize) -> Result<Self> {
        let block = gpu.device.pool.take(len)?;
        Ok(Self::new(gpu, block.address, len, Some(block), false))
    }

    /// Wraps another library's memory, which is not freed when the buffer drops.
    ///
    /// # Safety
    /// `len` bytes at `address` are memory of `gpu` that may be read and written, and stay so until the buffer and
    /// every graph that uses it are dropped and their work is done.
    pub unsafe fn borrowed(gpu: &Gpu, address: u64, len: usize) -> Self {
        Self::new(gpu, address, len, None, false)
    }

    fn new(gpu: &Gpu, address: u64, len: usize, block: Option<Block>, is_shared: bool) -> Self {
        let contents = if block.is_some() { Contents::Uninitialised } else { Contents::Borrowed };
        // SAFETY: the range is fresh from the pool or the driver, or the caller of `borrowed` has vouched for it.
        unsafe { gpu.device.backend.buffer_created(address, len, contents) };
        let users = Mutex::default();
        let last_user = AtomicU64::new(0);
        Self(Arc::new(Allocation { gpu: gpu.clone(), address, len, block, is_shared, users, last_user }))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The device that holds it.
    pub fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    /// The address of a range, if it lies inside the buffer.
    pub(crate) fn address_of(&self, offset: usize, bytes: usize) -> Result<u64> {
        match offset.checked_add(bytes) {
            Some(end) if end <= self.len() => Ok(self.0.address + offset as u64),
            _ => Err(Error::OutOfBounds { offset, bytes, len: self.len() }),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len(), self.gpu())
    }
}

impl Allocation {
    pub fn note_use(&self, timeline: &Arc<Timeline>) {
        // Only the pool asks who has used memory, and borrowed memory never goes there.
        if self.block.is_none() || self.last_user.load(Ordering::Relaxed) == timeline.id {
            return;
        }
        let mut users = self.users.lock();
        if users.iter().all(|user| user.id != timeline.id) {
            users.retain(|user| !user.is_finished());
            users.push(timeline.clone());
        }
        self.last_user.store(timeline.id, Ordering::Relaxed);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let device = self.gpu.device;
        device.backend.buffer_dropped(self.address, self.len);
        let Some(block) = self.block else { return };
        match self.users.get_mut().iter().filter_map(|user| user.fence().transpose()).collect() {
            Ok(fences) => device.pool.retire(block, fences),
            Err(error) => tracing::debug!(%error, "cannot tell when a buffer falls idle, so it is never reused"),
        }
    }
}

/// A stream's workspace, from [`Stream::scratch`](crate::Stream::scratch).
#[derive(Debug)]
pub struct Scratch(pub(crate) Buffer);

impl Deref for Scratch {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.0
    }
}

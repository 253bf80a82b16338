//! The little that the runtime needs from a driver. Pooling, caching, bounds and lifetimes are all above this line.

pub(crate) mod cuda;
pub(crate) mod hip;
pub(crate) mod sim;
pub(crate) mod survey;

use std::any::Any;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use crate::compile::{Compiled, Toolchain};
use crate::{Arch, MemoryHandle, Pdl, Result, TensorMap, TensorMapSpec, WaveOrder};

/// A driver's own object, which only the driver that made it looks into.
pub(crate) type Opaque = dyn Any + Send + Sync;

fn own<T: Any>(object: &dyn Any) -> &T {
    object.downcast_ref().expect("the runtime gives a driver only its own objects")
}

/// Zeroed words that are never freed, and the address of the first.
fn host_words(count: usize) -> (&'static [AtomicU32], u64) {
    let words = &*Vec::from_iter((0..count).map(|_| AtomicU32::new(0))).leak();
    (words, words.as_ptr().expose_provenance() as u64)
}

/// The facts about an open device.
pub(crate) struct Description {
    pub name: String,
    /// The release of the vendor's driver, if there is one.
    pub release: Option<String>,
    pub arch: &'static Arch,
    pub sm_count: u32,
    /// `None` if the device runs nothing.
    pub toolchain: Option<Toolchain>,
    /// Unused bytes to leave after each buffer.
    pub guard_bytes: usize,
}

/// One open device. It stays open until the process ends.
pub(crate) trait Backend: Send + Sync {
    /// Free and total bytes.
    fn memory(&self) -> Result<(usize, usize)>;

    /// Memory aligned to 256 bytes, or `None` if the device is full.
    fn reserve(&self, bytes: usize) -> Result<Option<u64>>;

    /// # Safety
    /// `address` came from `reserve`, and nothing will touch that memory again.
    unsafe fn release(&self, address: u64) -> Result<()>;

    /// Says that a buffer now covers this range.
    ///
    /// # Safety
    /// The range is valid, and if it is uninitialised, nothing else uses it.
    unsafe fn buffer_created(&self, _address: u64, _bytes: usize, _contents: Contents) {}

    /// Says that a buffer no longer covers this range.
    fn buffer_dropped(&self, _address: u64, _bytes: usize) {}

    /// Zeroed host words that kernels can write, and the device's address of the first.
    fn mapped_words(&self, count: usize) -> Result<(&'static [AtomicU32], u64)>;

    /// Loads a kernel whose entry has that name.
    fn load(&self, entry: &str, compiled: &Compiled) -> Result<Box<Opaque>>;

    fn queue(&'static self, order: WaveOrder) -> Result<Box<dyn Queue>>;

    /// Wraps a stream of the vendor's driver without owning it. `None` if there is no such driver.
    ///
    /// # Safety
    /// As for [`Gpu::borrow_stream`](crate::Gpu::borrow_stream).
    unsafe fn borrow_queue(&'static self, _handle: usize) -> Option<Box<dyn Queue>> {
        None
    }

    /// Runs another library's calls with the device current, and with what a capture would forbid allowed.
    fn enter(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// Lets kernels reach the memory of the driver's device with that ordinal. False if they cannot.
    fn enable_peer(&self, _ordinal: usize) -> Result<bool> {
        Ok(false)
    }

    /// Like [`reserve`](Self::reserve), for memory that stays coherent between GPUs while their kernels run, and that can be
    /// exported. It is never released.
    fn reserve_shared(&self, bytes: usize) -> Result<Option<u64>> {
        self.reserve(bytes)
    }

    /// How another process finds memory from `reserve_shared`. `None` if the driver has no way.
    fn export(&self, _address: u64) -> Option<Result<MemoryHandle>> {
        None
    }

    /// Maps another process's memory for good, and gives its address and its size. `None` if the driver has no way.
    fn import(&self, _handle: MemoryHandle) -> Option<Result<(u64, usize)>> {
        None
    }

    /// `None` if the device has no TMA.
    fn tensor_map(&self, _spec: &TensorMapSpec) -> Option<Result<TensorMap>> {
        None
    }
}

/// What a new buffer holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Uninitialised,
    Borrowed,
}

/// Work that a graph can hold.
#[derive(Clone, Copy)]
pub(crate) enum Command<'a> {
    Copy { from: u64, to: u64, bytes: usize },
    Fill { to: u64, bytes: usize, value: u8 },
    Launch { function: &'static Opaque, blocks: u32, args: &'a [std::mem::MaybeUninit<u8>], pdl: Pdl },
}

/// A driver's stream.
///
/// # Safety
/// Every `unsafe` method needs the device memory that its work touches to stay valid until the work is done.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait Queue: Send + Sync {
    /// Returns once `from` may be changed.
    unsafe fn upload(&self, from: &[u8], to: u64) -> Result<()>;

    /// Returns once `to` is filled.
    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result<()>;

    unsafe fn submit(&self, command: Command<'_>) -> Result<()>;

    unsafe fn replay(&self, graph: &Opaque) -> Result<()>;

    /// The vendor's handle, if there is one.
    fn handle(&self) -> Option<usize> {
        None
    }

    /// Whether it is borrowed, and is being captured.
    fn is_captured_by_owner(&self) -> Result<bool> {
        Ok(false)
    }

    fn begin_capture(&self) -> Result<()>;

    /// Leaves capture mode even when it fails.
    fn end_capture(&self) -> Result<Box<Opaque>>;

    fn record(&self) -> Result<Box<dyn Fence>>;

    fn wait(&self, fence: &dyn Fence) -> Result<()>;

    fn synchronize(&self) -> Result<()>;
}

/// A point in a queue's work.
pub(crate) trait Fence: Any + Send + Sync {
    fn is_reached(&self) -> Result<bool>;

    fn synchronize(&self) -> Result<()>;

    /// The time between two fences that have been reached; zero if `earlier` is the later one.
    fn since(&self, earlier: &dyn Fence) -> Result<Duration>;
}

//! A device's memory pool. A dropped block waits behind a fence on each stream that used it, then serves any stream.

use std::sync::Arc;

use parking_lot::Mutex;

use super::heap::{Block, Heap};
use crate::driver::{Backend, Fence};
use crate::{Error, Result};

const ALIGNMENT: u64 = 256;
/// Drivers hand out memory in pages of this size.
const PAGE: u64 = 2 << 20;
/// More than any device has, and little enough that no sum here overflows.
const LARGEST_REQUEST: u64 = 1 << 48;

pub(crate) struct Pool {
    backend: &'static dyn Backend,
    layout: Layout,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
enum Layout {
    Packed {
        guard_bytes: u64,
    },
    /// One allocation of the driver's for each buffer, so that the vendor's memory checker sees its true bounds.
    Exact,
}

#[derive(Default)]
struct State {
    heap: Heap,
    retired: Vec<Retired>,
    release_bans: usize,
}

struct Retired {
    block: Block,
    fences: Vec<Arc<dyn Fence>>,
}

/// Keeps the pool from releasing memory, which synchronizes the device and so would break a capture.
pub(crate) struct ReleaseBan(&'static Pool);

impl Pool {
    pub fn new(backend: &'static dyn Backend, guard_bytes: usize) -> Self {
        Self { backend, layout: Layout::Packed { guard_bytes: guard_bytes as u64 }, state: Mutex::default() }
    }

    pub fn exact(backend: &'static dyn Backend) -> Self {
        Self { backend, layout: Layout::Exact, state: Mutex::default() }
    }

    pub(super) fn take(&self, len: usize) -> Result<Block> {
        let bytes = (len as u64).clamp(1, LARGEST_REQUEST);
        let block = match self.layout {
            Layout::Packed { guard_bytes } => self.take_packed((bytes + guard_bytes).next_multiple_of(ALIGNMENT))?,
            Layout::Exact => self.trim().and_then(|()| self.grow(bytes, bytes))?,
        };
        let Some(block) = block else {
            let (free, total) = self.backend.memory()?;
            return Err(Error::OutOfMemory { requested: len, free, total });
        };
        Ok(block)
    }

    pub(super) fn retire(&self, block: Block, fences: Vec<Arc<dyn Fence>>) {
        self.state.lock().retired.push(Retired { block, fences });
    }

    pub fn trim(&self) -> Result<()> {
        self.await_retired()?;
        self.release_empty_slabs()
    }

    pub fn ban_release(&'static self) -> ReleaseBan {
        self.state.lock().release_bans += 1;
        ReleaseBan(self)
    }

    /// Tries each source of memory, from the cheapest.
    fn take_packed(&self, bytes: u64) -> Result<Option<Block>> {
        if let Some(block) = self.reuse(bytes)? {
            return Ok(Some(block));
        }
        // Growing instead would let a host that runs ahead of the device fill it with dropped buffers.
        if self.state.lock().retired.iter().map(|retired| retired.block.bytes).sum::<u64>() >= bytes {
            self.await_retired()?;
            if let Some(block) = self.reuse(bytes)? {
                return Ok(Some(block));
            }
        }
        self.release_empty_slabs()?;
        if let Some(block) = self.grow(slab_for(bytes), bytes)? {
            return Ok(Some(block));
        }
        self.trim()?;
        if let Some(block) = self.reuse(bytes)? {
            return Ok(Some(block));
        }
        self.grow(bytes, bytes)
    }

    fn reuse(&self, bytes: u64) -> Result<Option<Block>> {
        let mut state = self.state.lock();
        state.collect_idle()?;
        Ok(state.heap.take(bytes))
    }

    fn grow(&self, slab_bytes: u64, bytes: u64) -> Result<Option<Block>> {
        let address = self.backend.reserve(slab_bytes as usize)?;
        Ok(address.map(|address| self.state.lock().heap.grow(Block { address, bytes: slab_bytes }, bytes)))
    }

    fn await_retired(&self) -> Result<()> {
        let fences: Vec<_> = self.state.lock().retired.iter().flat_map(|retired| retired.fences.clone()).collect();
        fences.iter().try_for_each(|fence| fence.synchronize())
    }

    fn release_empty_slabs(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.collect_idle()?;
        if state.release_bans > 0 {
            return Ok(());
        }
        // SAFETY: each slab came from `reserve`, and all its blocks have come back past their fences.
        state.heap.remove_empty_slabs().into_iter().try_for_each(|slab| unsafe { self.backend.release(slab.address) })
    }
}

impl State {
    fn collect_idle(&mut self) -> Result<()> {
        for index in (0..self.retired.len()).rev() {
            let fences = &mut self.retired[index].fences;
            while let Some(fence) = fences.last()
                && fence.is_reached()?
            {
                fences.pop();
            }
            if fences.is_empty() {
                self.heap.give_back(self.retired.swap_remove(index).block);
            }
        }
        Ok(())
    }
}

impl Drop for ReleaseBan {
    fn drop(&mut self) {
        self.0.state.lock().release_bans -= 1;
    }
}

/// The fewest pages that blocks of this size fill to fifteen sixteenths: a model has many weights of each size.
fn slab_for(bytes: u64) -> u64 {
    let mut slab = bytes.next_multiple_of(PAGE);
    while slab % bytes > slab / 16 {
        slab += PAGE;
    }
    slab
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    use super::*;
    use crate::Arch;
    use crate::driver::sim;

    /// Work that ends only when someone waits for it.
    #[derive(Default)]
    struct Busy(AtomicBool);

    impl Fence for Busy {
        fn is_reached(&self) -> Result<bool> {
            Ok(self.0.load(Ordering::Relaxed))
        }

        fn synchronize(&self) -> Result<()> {
            self.0.store(true, Ordering::Relaxed);
            Ok(())
        }

        fn since(&self, _earlier: &dyn Fence) -> Result<Duration> {
            Ok(Duration::ZERO)
        }
    }

    fn pool() -> &'static Pool {
        let (backend, _) = sim::open(Arch::named("sm_80").unwrap()).unwrap();
        Box::leak(Box::new(Pool::new(Box::leak(backend), 0)))
    }

    fn reserved(pool: &Pool) -> usize {
        let (free, total) = pool.backend.memory().unwrap();
        total - free
    }

    #[test]
    fn a_block_is_reused_only_after_every_stream() {
        let pool = pool();
        let streams: [Arc<Busy>; 2] = Default::default();
        let block = pool.take(1000).unwrap();
        pool.retire(block, streams.iter().map(|stream| stream.clone() as _).collect());
        for stream in streams.iter().rev() {
            assert_ne!(pool.take(1000).unwrap(), block);
            stream.synchronize().unwrap();
        }
        assert_eq!(pool.take(1000).unwrap(), block);
    }

    #[test]
    fn it_waits_for_a_dropped_block_rather_than_grow() {
        let pool = pool();
        let stream = Arc::new(Busy::default());
        let block = pool.take(8 << 20).unwrap();
        pool.retire(block, vec![stream.clone()]);
        assert_eq!(pool.take(8 << 20).unwrap(), block);
        assert!(stream.is_reached().unwrap());
    }

    #[test]
    fn awkward_sizes_waste_little() {
        for len in [300_000, 1_100_000, 2_200_000, 4_300_000, 33_600_000] {
            let pool = pool();
            let count = 400_000_000 / len;
            (0..count).for_each(|_| _ = pool.take(len).unwrap());
            // The last slab may be nearly empty.
            assert!(reserved(pool) < count * len / 15 * 16 + 16 * PAGE as usize, "{len}: {}", reserved(pool));
        }
    }

    #[test]
    fn nothing_is_released_during_a_capture() {
        let pool = pool();
        pool.retire(pool.take(1).unwrap(), Vec::new());
        let ban = pool.ban_release();
        pool.trim().unwrap();
        assert_eq!(reserved(pool), PAGE as usize);
        drop(ban);
        pool.trim().unwrap();
        assert_eq!(reserved(pool), 0);
    }
}

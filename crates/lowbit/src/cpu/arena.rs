//! Host memory for packed weights.
//!
//! A step reads every weight once, so with small pages it waits for a walk of the page tables every 4 KiB. Weights are
//! therefore laid end to end in mappings that are large enough for huge pages.

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};

use crate::Result;
use crate::tensor::host_bytes::CACHE_LINE;

/// The first mapping is too small for a huge page, so a few small weights cost no more than their size.
const FIRST_MAPPING: usize = 1 << 20;
const MAPPING: usize = 32 << 20;
/// A larger weight has a mapping to itself.
const MAX_SHARED_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Arena {
    /// The latest shared mapping, which only its allocations keep alive, and how much of it has been given out.
    open: Weak<MmapRaw>,
    used: usize,
}

/// Bytes of a mapping that nothing else refers to. They start on a cache line.
pub(crate) struct Allocation {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    pub fn zeros(&mut self, len: usize) -> Result<Allocation> {
        let map = |size| -> Result<_> {
            let mapping = MmapMut::map_anon(size).map_err(|_| crate::Error::no_host_memory(len))?;
            // A system without huge pages refuses, which costs only speed.
            #[cfg(target_os = "linux")]
            let _ = mapping.advise(memmap2::Advice::HugePage);
            Ok(Arc::new(MmapRaw::from(mapping)))
        };
        if len > MAX_SHARED_BYTES {
            return Ok(Allocation { mapping: map(len)?, range: 0..len });
        }
        let (mapping, start) = match self.open.upgrade() {
            Some(open) if self.used + len <= open.len() => (open, self.used),
            Some(_) => (map(MAPPING)?, 0),
            None => (map(FIRST_MAPPING.max(len))?, 0),
        };
        self.open = Arc::downgrade(&mapping);
        self.used = (start + len).next_multiple_of(CACHE_LINE);
        Ok(Allocation { mapping, range: start..start + len })
    }
}

impl Deref for Allocation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping, which this keeps alive, and the arena gave it out once.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Allocation {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.range.start), self.range.len()) }
    }
}

/// Gives back the whole pages, so that a weight which stays does not hold its neighbours' memory.
#[cfg(target_os = "linux")]
impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it only asks.
        let Ok(page @ 1..) = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }) else { return };
        let pages = self.range.start.next_multiple_of(page)..self.range.end / page * page;
        if !pages.is_empty() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the pages lie within this allocation, which nothing reads again.
            let _ = unsafe { self.mapping.unchecked_advise_range(advice, pages.start, pages.len()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_start_as_zeros_and_outlive_their_neighbours() {
        let mut arena = Arena::default();
        let mut kept = Vec::new();
        for (mark, len) in (1..).zip([0, 1, 70_001, 300_000, 9_999, FIRST_MAPPING, 5, MAX_SHARED_BYTES + 1].repeat(3)) {
            let mut bytes = arena.zeros(len).unwrap();
            assert!(
                bytes.len() == len && bytes.as_ptr().addr() % CACHE_LINE == 0 && bytes.iter().all(|&byte| byte == 0)
            );
            bytes.fill(mark);
            kept.push((mark, bytes));
        }
        kept.retain(|(mark, _)| mark % 3 == 0);
        assert!(kept.iter().all(|(mark, bytes)| bytes.iter().all(|byte| byte == mark)));
        assert!(arena.zeros(usize::MAX).is_err());
    }
}

//! A simulated GPU's memory: host pages, and the exact ranges in them that kernels may touch.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use memmap2::{MmapOptions, MmapRaw};

pub(super) const CAPACITY: usize = 16 << 30;

/// `Range` in device/sim/block.cpp.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub(super) struct Range {
    start: u64,
    end: u64,
}

impl Range {
    pub fn new(start: u64, bytes: usize) -> Self {
        Self { start, end: start + bytes as u64 }
    }
}

#[derive(Default)]
pub(super) struct Memory {
    slabs: BTreeMap<u64, MmapRaw>,
    /// How many buffers cover each range: borrowed ones may overlap others.
    buffers: BTreeMap<Range, usize>,
}

impl Memory {
    pub fn free_bytes(&self) -> usize {
        CAPACITY - self.slabs.values().map(MmapRaw::len).sum::<usize>()
    }

    pub fn reserve(&mut self, bytes: usize) -> Option<u64> {
        if bytes > self.free_bytes() {
            return None;
        }
        let slab = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?);
        let address = slab.as_mut_ptr().expose_provenance() as u64;
        self.slabs.insert(address, slab);
        Some(address)
    }

    pub fn release(&mut self, address: u64) {
        self.slabs.remove(&address);
    }

    pub fn allow(&mut self, range: Range) {
        *self.buffers.entry(range).or_default() += 1;
    }

    pub fn forbid(&mut self, range: Range) {
        if let Entry::Occupied(entry) = self.buffers.entry(range).and_modify(|count| *count -= 1)
            && *entry.get() == 0
        {
            entry.remove();
        }
    }

    /// The ranges that kernels may touch, sorted and disjoint.
    pub fn allowed(&self) -> Vec<Range> {
        let mut ranges: Vec<_> = self.buffers.keys().copied().collect();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end;
            if overlaps {
                kept.end = kept.end.max(next.end);
            }
            overlaps
        });
        ranges
    }
}

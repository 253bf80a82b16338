//! Carves slabs into blocks: the best fit is split, and free neighbours are joined.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block {
    pub address: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Heap {
    /// The size of each slab, by address. A block never spans two, even where they touch.
    slabs: BTreeMap<u64, u64>,
    free_by_address: BTreeMap<u64, u64>,
    free_by_size: BTreeSet<(u64, u64)>,
}

impl Heap {
    /// Adds a slab, and takes its first `bytes`.
    pub fn grow(&mut self, slab: Block, bytes: u64) -> Block {
        self.slabs.insert(slab.address, slab.bytes);
        self.split(slab, bytes)
    }

    pub fn take(&mut self, bytes: u64) -> Option<Block> {
        let &(size, address) = self.free_by_size.range((bytes, 0)..).next()?;
        let free = Block { address, bytes: size };
        self.unlist(free);
        Some(self.split(free, bytes))
    }

    pub fn give_back(&mut self, mut block: Block) {
        let end = block.address + block.bytes;
        if !self.slabs.contains_key(&end)
            && let Some(&bytes) = self.free_by_address.get(&end)
        {
            self.unlist(Block { address: end, bytes });
            block.bytes += bytes;
        }
        if !self.slabs.contains_key(&block.address)
            && let Some((&address, &bytes)) = self.free_by_address.range(..block.address).next_back()
            && address + bytes == block.address
        {
            self.unlist(Block { address, bytes });
            block = Block { address, bytes: bytes + block.bytes };
        }
        self.list(block);
    }

    /// Forgets the slabs that are wholly free, and returns them.
    pub fn remove_empty_slabs(&mut self) -> Vec<Block> {
        let empty = self.slabs.extract_if(.., |address, bytes| self.free_by_address.get(address) == Some(bytes));
        let empty: Vec<_> = empty.map(|(address, bytes)| Block { address, bytes }).collect();
        empty.iter().for_each(|&slab| self.unlist(slab));
        empty
    }

    fn split(&mut self, whole: Block, bytes: u64) -> Block {
        if whole.bytes > bytes {
            self.list(Block { address: whole.address + bytes, bytes: whole.bytes - bytes });
        }
        Block { address: whole.address, bytes }
    }

    fn list(&mut self, block: Block) {
        self.free_by_address.insert(block.address, block.bytes);
        self.free_by_size.insert((block.bytes, block.address));
    }

    fn unlist(&mut self, block: Block) {
        self.free_by_address.remove(&block.address);
        self.free_by_size.remove(&(block.bytes, block.address));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SLAB: u64 = 64;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn blocks_never_overlap_and_all_come_back(steps in prop::collection::vec((1..=SLAB, 0..24usize), 1..200)) {
            let mut heap = Heap::default();
            let mut live = Vec::<Block>::new();
            let mut slabs = 0;
            for (bytes, victim) in steps {
                let block = heap.take(bytes).unwrap_or_else(|| {
                    slabs += 1;
                    heap.grow(Block { address: slabs * SLAB, bytes: SLAB }, bytes)
                });
                let end = block.address + bytes;
                prop_assert_eq!(block.address / SLAB, (end - 1) / SLAB);
                prop_assert!(live.iter().all(|old| end <= old.address || old.address + old.bytes <= block.address));
                live.push(block);
                if victim < live.len() {
                    heap.give_back(live.swap_remove(victim));
                }
            }
            live.into_iter().for_each(|block| heap.give_back(block));
            prop_assert_eq!(heap.remove_empty_slabs().len() as u64, slabs);
            prop_assert_eq!(heap.take(1), None);
        }
    }
}

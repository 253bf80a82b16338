//! The pages of a [`Session`](super::Session)'s layers with a window, which are used again as the window moves on.

use std::ops::Range;

#[derive(Clone)]
pub(super) struct WindowPages {
    window: usize,
    page_len: usize,
    /// For each page of the sequence, its number in the cache, or 0 if it has been given up.
    pub table: Vec<u32>,
    free: Vec<u32>,
    /// The numbers that have been handed out are 1 to this.
    count: usize,
}

impl WindowPages {
    pub fn new(window: usize, page_len: usize) -> Self {
        Self { window, page_len, table: Vec::new(), free: Vec::new(), count: 0 }
    }

    /// The most pages that a sequence needs whose passes have up to `tokens`: those of the pass, and of two windows.
    pub fn most_needed(&self, tokens: usize) -> usize {
        2 * (self.window.div_ceil(self.page_len) + 1) + tokens.div_ceil(self.page_len) + 1
    }

    /// Whether the sequence can go on from this length.
    pub fn reaches(&self, len: usize) -> bool {
        self.table[self.seen_after(len)].iter().all(|&page| page != 0)
    }

    /// Finds pages for a pass over `positions`. It gives up the others, but for those to go on from the length `kept`.
    pub fn prepare(&mut self, positions: Range<usize>, kept: usize) {
        let (needed, kept) = (self.seen_after(positions.start), self.seen_after(kept));
        for (index, page) in self.table.iter_mut().enumerate() {
            let stays = index < needed.end && (needed.contains(&index) || kept.contains(&index));
            if *page != 0 && !stays {
                self.free.push(std::mem::take(page));
            }
        }
        self.table.truncate(needed.end);
        while self.table.len() * self.page_len < positions.end {
            self.count += usize::from(self.free.is_empty());
            self.table.push(self.free.pop().unwrap_or(self.count as u32));
        }
    }

    /// The pages of the first `len` tokens that the next one sees, or is written to.
    fn seen_after(&self, len: usize) -> Range<usize> {
        (len + 1).saturating_sub(self.window) / self.page_len..len.div_ceil(self.page_len)
    }
}

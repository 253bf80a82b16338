//! Who has which part of the cache, and how much of its start a new sequence can take over from earlier ones.
//!
//! A sequence can take over a whole number of pages, if three things are still there: all those pages for the layers
//! of full attention, the last of them for the layers with a window, and a snapshot of the recurrent layers' states at
//! their end.

use super::pages::{Pages, Stamp};

/// How many of a prompt's last tokens a chat's next prompt may lack, as templates drop what opened the reasoning.
pub(super) const PROMPT_TAIL: usize = 16;

/// Stands for the tokens from a sequence's start to the end of one of its pages. The default is no tokens.
type Prefix = Stamp;

/// How much there is of each part of the cache.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub page_len: usize,
    pub pages: usize,
    /// The tokens in a window, and the pages for such layers. Those are enough for all that run.
    pub window: Option<(usize, usize)>,
    /// Zero for a model without recurrent layers.
    pub snapshots: usize,
}

/// What one running sequence has.
#[derive(Default)]
pub(super) struct Holding {
    pub pages: Vec<u32>,
    /// Its first entries are zeros, for the pages that the window has left behind.
    pub window_pages: Vec<u32>,
    window_start: usize,
    /// Those that its published pages end.
    prefixes: Vec<Prefix>,
    /// The lengths from which others are likely to go on, the next one last.
    stops: Vec<usize>,
}

/// How a sequence begins to run.
pub(super) struct Start {
    pub holding: Holding,
    /// The tokens that it takes over.
    pub cached: usize,
    /// The snapshot that has the state after them. It stays whole until the end of the next pass.
    pub snapshot: Option<usize>,
}

pub(super) struct Allocator {
    capacity: Capacity,
    /// A page's tokens and those before them are compared whole, so no collision can share a wrong page.
    pages: Pages<(Prefix, Box<[u32]>)>,
    window_pages: Pages<Prefix>,
    snapshots: Pages<Prefix>,
    /// The snapshots that the latest step takes, which nobody can start from before that step is over.
    saved: Vec<(u32, Prefix)>,
}

impl Allocator {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            pages: Pages::new(capacity.pages),
            window_pages: Pages::new(capacity.window.map_or(0, |(_, pages)| pages)),
            snapshots: Pages::new(capacity.snapshots),
            saved: Vec::new(),
        }
    }

    /// The tokens that the pages of running sequences have room for.
    pub fn used_tokens(&self) -> usize {
        self.pages.used() * self.capacity.page_len
    }

    /// Finds pages for a sequence of `len` tokens, if there are enough. It may take over any of `known`, its first.
    pub fn start(&mut self, known: &[u32], len: usize) -> Option<Start> {
        let page_len = self.capacity.page_len;
        let (mut pages, mut prefixes) = (Vec::new(), Vec::new());
        for tokens in known.chunks_exact(page_len) {
            let before = prefixes.last().copied().unwrap_or_default();
            let Some((page, prefix)) = self.pages.find(&(before, tokens.into())) else { break };
            pages.push(page);
            prefixes.push(prefix);
        }
        let matched = pages.len();
        let rest = (1..=matched).rev().find_map(|count| Some((count, self.find_rest(&prefixes[..count])?)));
        let (shared, (window, snapshot)) = rest.unwrap_or_default();
        pages.truncate(shared);
        prefixes.truncate(shared);

        pages.iter().for_each(|&page| self.pages.share(page));
        let needed = len.div_ceil(page_len);
        if needed - shared > self.pages.available() {
            self.pages.release(&pages);
            return None;
        }
        pages.extend((shared..needed).map_while(|_| self.pages.allocate()));
        window.iter().for_each(|&page| self.window_pages.share(page));
        let window_start = self.capacity.window.map_or(0, |_| shared - window.len());
        let window_pages = [vec![0; window_start], window].concat();
        self.favour(&prefixes);

        // Where the chat's next turn will go on, and where this prompt parts from an earlier one, as others may too.
        let mut stops = vec![known.len().saturating_sub(PROMPT_TAIL) / page_len * page_len, matched * page_len];
        stops.retain(|&stop| stop > shared * page_len);
        stops.sort_by(|a, b| b.cmp(a));
        stops.dedup();
        let holding = Holding { pages, window_pages, window_start, prefixes, stops };
        Some(Start { holding, cached: shared * page_len, snapshot: snapshot.map(snapshot_row) })
    }

    /// The window's pages and the snapshot that it takes to go on after the pages with these prefixes, if all are there.
    fn find_rest(&self, prefixes: &[Prefix]) -> Option<(Vec<u32>, Option<u32>)> {
        let snapshot = match self.capacity.snapshots {
            0 => None,
            _ => Some(self.snapshots.find(prefixes.last()?)?.0),
        };
        let first = self.first_in_window(prefixes.len() * self.capacity.page_len).unwrap_or(prefixes.len());
        let window = prefixes[first..].iter().map(|prefix| Some(self.window_pages.find(prefix)?.0));
        Some((window.collect::<Option<_>>()?, snapshot))
    }

    /// Keeps those as long as it can.
    fn favour(&mut self, prefixes: &[Prefix]) {
        let first = self.first_in_window(prefixes.len() * self.capacity.page_len).unwrap_or(prefixes.len());
        prefixes[first..].iter().for_each(|prefix| self.window_pages.favour(prefix));
        prefixes.last().inspect(|prefix| self.snapshots.favour(prefix));
    }

    /// Gives a sequence room for `len` tokens, if there is any.
    pub fn grow(&mut self, holding: &mut Holding, len: usize) -> bool {
        len <= holding.pages.len() * self.capacity.page_len
            || self.pages.allocate().map(|page| holding.pages.push(page)).is_some()
    }

    /// Between two steps, lets sequences start from the snapshots that the first has taken.
    pub fn publish_snapshots(&mut self) {
        for (snapshot, prefix) in self.saved.drain(..) {
            self.snapshots.publish(snapshot, prefix);
            self.snapshots.favour(&prefix);
            self.snapshots.release(&[snapshot]);
        }
    }

    /// Between two steps, frees the pages that no token sees from the start of the page of `position` on.
    pub fn slide_window(&mut self, holding: &mut Holding, position: usize) {
        let Some(first) = self.first_in_window(position - position % self.capacity.page_len) else { return };
        let behind = &mut holding.window_pages[holding.window_start..first];
        self.window_pages.release(behind);
        behind.fill(0);
        holding.window_start = first;
    }

    /// Prepares a step that takes a sequence to a length of `end`, and publishes the pages that this fills with `known`
    /// tokens. A sequence that starts later in the same step may share them, as each layer writes all its keys and values
    /// before it reads any.
    ///
    /// Gives the snapshot that is to take the sequence's state after the step, if one is.
    pub fn advance(&mut self, holding: &mut Holding, known: &[u32], end: usize) -> Option<usize> {
        let page_len = self.capacity.page_len;
        while self.capacity.window.is_some() && holding.window_pages.len() * page_len < end {
            holding.window_pages.push(self.window_pages.allocate().expect("there are enough for all that run"));
        }
        for index in holding.prefixes.len()..end.min(known.len()) / page_len {
            let before = holding.prefixes.last().copied().unwrap_or_default();
            let prefix =
                self.pages.publish(holding.pages[index], (before, known[index * page_len..][..page_len].into()));
            holding.prefixes.push(prefix);
            if let Some(&page) = holding.window_pages.get(index).filter(|&&page| page != 0) {
                self.window_pages.publish(page, prefix);
            }
        }
        while let Some(stop) = holding.stops.pop_if(|stop| *stop < end) {
            self.favour(&holding.prefixes[..stop / page_len]);
        }
        holding.stops.pop_if(|stop| *stop == end)?;
        self.favour(&holding.prefixes[..end / page_len]);
        let prefix = holding.prefixes[end / page_len - 1];
        let is_taken = self.snapshots.find(&prefix).is_some() || self.saved.iter().any(|&(_, saved)| saved == prefix);
        let snapshot = if is_taken { None } else { self.snapshots.allocate() }?;
        self.saved.push((snapshot, prefix));
        Some(snapshot_row(snapshot))
    }

    pub fn release(&mut self, holding: Holding) {
        self.favour(&holding.prefixes);
        self.pages.release(&holding.pages);
        self.window_pages.release(&holding.window_pages[holding.window_start..]);
    }

    /// The length at which a sequence's next piece must end at the latest, for a snapshot to be taken.
    pub fn next_stop(&self, holding: &Holding) -> usize {
        holding.stops.last().copied().filter(|_| self.capacity.snapshots > 0).unwrap_or(usize::MAX)
    }

    /// The first page that the token at `position` sees through the window, if there is one.
    fn first_in_window(&self, position: usize) -> Option<usize> {
        let (window, _) = self.capacity.window?;
        Some((position + 1).saturating_sub(window) / self.capacity.page_len)
    }
}

/// A pool counts from one.
fn snapshot_row(number: u32) -> usize {
    number as usize - 1
}

//! Decides what each step computes: first come, first served, within a budget of tokens and the pages that there are.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::pages::{Pages, Prefix};
use super::{Request, RequestId};

/// A request, and how far it has come.
pub(super) struct Sequence {
    pub id: RequestId,
    /// Its `prompt` grows by each token that is drawn.
    pub request: Request,
    pub prompt_len: usize,
    /// The length at which it ends.
    pub limit: usize,
    /// The row of the latest draw that has its next token, while the host has not read that.
    pub unread: Option<usize>,
    /// The tokens of the prompt that it found in the cache when it first ran.
    pub cached_tokens: usize,
    /// The rest holds while it runs. This is its row of the sampler's tables.
    pub slot: usize,
    pub pages: Vec<u32>,
    /// The tokens whose keys and values are in `pages`, or will be after the steps that have been started.
    computed: usize,
    /// How many of its pages are published, and the prefix that they make.
    published: (usize, Prefix),
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, limit: usize) -> Self {
        let (prompt_len, pages, published) = (request.prompt.len(), Vec::new(), Default::default());
        Self { id, request, prompt_len, limit, unread: None, cached_tokens: 0, slot: 0, pages, computed: 0, published }
    }

    /// Those that the host knows.
    pub fn tokens(&self) -> &[u32] {
        &self.request.prompt
    }

    pub fn len(&self) -> usize {
        self.tokens().len() + usize::from(self.unread.is_some())
    }

    fn uncomputed(&self) -> usize {
        self.len() - self.computed
    }
}

/// A running sequence's share of a step.
pub(super) struct Work {
    /// Its place in [`Scheduler::running`].
    pub index: usize,
    pub positions: Range<usize>,
    /// Whether it has just begun to run, for the first time or again.
    pub is_new: bool,
}

pub(super) struct Scheduler {
    pub waiting: VecDeque<Sequence>,
    /// The oldest first.
    pub running: Vec<Sequence>,
    pub pages: Pages,
    pub preemptions: u64,
    free_slots: Vec<usize>,
    page_len: usize,
    step_tokens: usize,
}

impl Scheduler {
    /// `step_tokens` is at least `parallel`, so that every sequence can decode in every step.
    pub fn new(pages: usize, page_len: usize, parallel: usize, step_tokens: usize) -> Self {
        let (waiting, running, free_slots) = (VecDeque::new(), Vec::new(), (0..parallel).rev().collect());
        Self { waiting, running, pages: Pages::new(pages), preemptions: 0, free_slots, page_len, step_tokens }
    }

    /// Takes a token of each sequence that decodes, and fills the rest of the budget with pieces of prompts.
    ///
    /// A prompt that takes more than a step leaves half of what it finds to shorter ones, which may then pass the long
    /// ones in the queue. Those wait for it to end, as they may share its pages.
    pub fn schedule(&mut self) -> Vec<Work> {
        let has_room = self.grow_or_preempt();
        let mut order = Vec::from_iter(0..self.running.len());
        order.retain(|&index| self.running[index].len() < self.running[index].limit);
        order.sort_by_key(|&index| self.running[index].uncomputed() > 1);

        let mut order = order.into_iter();
        let mut budget = self.step_tokens;
        let mut step = Vec::new();
        let mut long = None;
        while budget > 0 {
            let longest = if long.is_some() { self.step_tokens } else { usize::MAX };
            let (index, is_new) = match order.next() {
                Some(index) => (index, false),
                None if has_room && self.admit(longest) => (self.running.len() - 1, true),
                None => break,
            };
            if long.is_none() && self.running[index].uncomputed() > self.step_tokens {
                long = Some((index, is_new, budget.div_ceil(2)));
                budget /= 2;
            } else {
                let work = self.advance(index, is_new, budget);
                budget -= work.positions.len();
                step.push(work);
            }
        }
        step.extend(long.map(|(index, is_new, share)| self.advance(index, is_new, share + budget)));
        step
    }

    fn advance(&mut self, index: usize, is_new: bool, most_tokens: usize) -> Work {
        let sequence = &mut self.running[index];
        let positions = sequence.computed..sequence.len().min(sequence.computed + most_tokens);
        sequence.computed = positions.end;
        publish(sequence, &mut self.pages, self.page_len);
        Work { index, positions, is_new }
    }

    pub fn find(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == id)
    }

    /// Says whether there was such a sequence.
    pub fn remove(&mut self, id: RequestId) -> bool {
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.stop(index);
            return true;
        }
        let index = self.waiting.iter().position(|sequence| sequence.id == id);
        index.and_then(|index| self.waiting.remove(index)).is_some()
    }

    /// Gives each running sequence a page for its next token. Where there is none, the youngest goes back to wait, and
    /// will be computed again. Says whether all could stay.
    fn grow_or_preempt(&mut self) -> bool {
        let (before, mut index) = (self.preemptions, 0);
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.len() <= sequence.pages.len() * self.page_len || sequence.len() == sequence.limit {
                index += 1;
            } else if let Some(page) = self.pages.allocate() {
                sequence.pages.push(page);
            } else {
                let youngest = self.stop(self.running.len() - 1);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        self.preemptions == before
    }

    /// Starts the first sequence that waits with at most `longest` tokens, if there are a slot and pages for them all.
    fn admit(&mut self, longest: usize) -> bool {
        let first = self.waiting.iter().position(|sequence| sequence.len() <= longest);
        let Some(first) = first.filter(|_| !self.free_slots.is_empty()) else { return false };
        let sequence = &mut self.waiting[first];
        let (mut pages, mut prefix) = (Vec::new(), Prefix::default());
        // The last token is always computed, for its logits.
        for tokens in sequence.tokens()[..sequence.len() - 1].chunks_exact(self.page_len) {
            let Some((page, longer)) = self.pages.share(prefix, tokens) else { break };
            pages.push(page);
            prefix = longer;
        }
        let (shared, needed) = (pages.len(), sequence.len().div_ceil(self.page_len));
        if needed - shared > self.pages.available() {
            self.pages.release(&pages);
            return false;
        }
        pages.extend((shared..needed).map_while(|_| self.pages.allocate()));
        sequence.pages = pages;
        sequence.computed = shared * self.page_len;
        sequence.published = (shared, prefix);
        sequence.slot = self.free_slots.pop().expect("there is one");
        if sequence.len() == sequence.prompt_len {
            sequence.cached_tokens = sequence.computed;
        }
        self.running.extend(self.waiting.remove(first));
        true
    }

    fn stop(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        self.pages.release(&mem::take(&mut sequence.pages));
        self.free_slots.push(sequence.slot);
        sequence
    }
}

/// Publishes the pages that are full of known tokens. A sequence that starts later in the same step may share them, as
/// each layer writes all its keys and values before it reads any.
fn publish(sequence: &mut Sequence, pages: &mut Pages, page_len: usize) {
    let (first, mut prefix) = sequence.published;
    let full = sequence.computed.min(sequence.tokens().len()) / page_len;
    for index in first..full {
        prefix = pages.publish(sequence.pages[index], prefix, &sequence.tokens()[index * page_len..][..page_len]);
    }
    sequence.published = (full, prefix);
}

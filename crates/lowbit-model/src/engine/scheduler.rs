//! Decides what each step computes: first come, first served, within a budget of tokens and the pages that there are.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::allocator::{Allocator, Capacity, Holding, Start};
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
    /// The rest holds while it runs. This is its row of the sampler's tables, and of the recurrent states.
    pub slot: usize,
    pub holding: Holding,
    /// The tokens that are in the cache, or will be after the steps that have been started.
    computed: usize,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, limit: usize) -> Self {
        let (prompt_len, holding) = (request.prompt.len(), Holding::default());
        Self { id, request, prompt_len, limit, unread: None, cached_tokens: 0, slot: 0, holding, computed: 0 }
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
    /// If it has just begun to run, for the first time or again.
    pub admission: Option<Admission>,
    /// The snapshot that takes its state after the step.
    pub snapshot: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Admission {
    /// The one that has the state to go on from, unless the sequence begins at its first token.
    pub snapshot: Option<usize>,
}

pub(super) struct Scheduler {
    pub waiting: VecDeque<Sequence>,
    /// The oldest first.
    pub running: Vec<Sequence>,
    pub allocator: Allocator,
    pub preemptions: u64,
    free_slots: Vec<usize>,
    step_tokens: usize,
}

impl Scheduler {
    /// `step_tokens` is at least `parallel`, so that every sequence can decode in every step.
    pub fn new(capacity: Capacity, parallel: usize, step_tokens: usize) -> Self {
        let (waiting, running, free_slots) = (VecDeque::new(), Vec::new(), (0..parallel).rev().collect());
        Self { waiting, running, allocator: Allocator::new(capacity), preemptions: 0, free_slots, step_tokens }
    }

    /// Takes a token of each sequence that decodes, and fills the rest of the budget with pieces of prompts.
    ///
    /// A prompt that takes more than a step leaves half of what it finds to shorter ones, which may then pass the long
    /// ones in the queue. Those wait for it to end, as they may share its pages.
    pub fn schedule(&mut self) -> Vec<Work> {
        self.allocator.publish_snapshots();
        for sequence in &mut self.running {
            self.allocator.slide_window(&mut sequence.holding, sequence.computed);
        }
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
            let (index, admission) = match order.next() {
                Some(index) => (index, None),
                None if has_room && let Some(admission) = self.admit(longest) => {
                    (self.running.len() - 1, Some(admission))
                }
                None => break,
            };
            if long.is_none() && self.running[index].uncomputed() > self.step_tokens {
                long = Some((index, admission, budget.div_ceil(2)));
                budget /= 2;
            } else {
                let work = self.advance(index, admission, budget);
                budget -= work.positions.len();
                step.push(work);
            }
        }
        step.extend(long.map(|(index, admission, share)| self.advance(index, admission, share + budget)));
        step
    }

    fn advance(&mut self, index: usize, admission: Option<Admission>, most_tokens: usize) -> Work {
        let sequence = &mut self.running[index];
        let end = sequence.len().min(sequence.computed + most_tokens).min(self.allocator.next_stop(&sequence.holding));
        let positions = mem::replace(&mut sequence.computed, end)..end;
        let snapshot = self.allocator.advance(&mut sequence.holding, &sequence.request.prompt, end);
        Work { index, positions, admission, snapshot }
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
            let len = sequence.len();
            if len == sequence.limit || self.allocator.grow(&mut sequence.holding, len) {
                index += 1;
            } else {
                let youngest = self.stop(self.running.len() - 1);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        self.preemptions == before
    }

    /// Starts the first sequence that waits with at most `longest` tokens, if there are a slot and pages for them all.
    fn admit(&mut self, longest: usize) -> Option<Admission> {
        let first = self.waiting.iter().position(|sequence| sequence.len() <= longest)?;
        let (sequence, slot) = (&mut self.waiting[first], *self.free_slots.last()?);
        // The last token is always computed, for its logits.
        let known = &sequence.tokens()[..sequence.len() - 1];
        let Start { holding, cached, snapshot } = self.allocator.start(known, sequence.len())?;
        self.free_slots.pop();
        (sequence.holding, sequence.computed, sequence.slot) = (holding, cached, slot);
        if sequence.len() == sequence.prompt_len {
            sequence.cached_tokens = cached;
        }
        self.running.extend(self.waiting.remove(first));
        Some(Admission { snapshot })
    }

    fn stop(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        self.allocator.release(mem::take(&mut sequence.holding));
        self.free_slots.push(sequence.slot);
        sequence
    }
}

//! One sequence of a batch, and the keys that its rows see.

use std::ops::Range;

use crate::View;
use crate::error::Fault;
use crate::ops::attention::flash::problem::Problem;

#[derive(Clone, Copy)]
pub(super) struct Sequence<'a> {
    pub problem: &'a Problem<'a>,
    index: usize,
    /// Where its queries start in a ragged batch.
    start: usize,
    queries: usize,
    key_len: usize,
}

impl<'a> Sequence<'a> {
    pub fn new(problem: &'a Problem<'a>, index: usize) -> Result<Self, Fault> {
        let start_of = |starts: View, index: usize| starts.host::<u32>()[index * starts.strides()[0]] as usize;
        let [start, end] =
            problem.starts.map_or([0, problem.queries], |of| [index, index + 1].map(|i| start_of(of, i)));
        let queries =
            end.checked_sub(start).filter(|&queries| queries <= problem.queries && end <= problem.q.shape()[2]);
        let queries = queries.ok_or(Fault::QueryStart)?;
        let key_len = problem.key_len.of(index) + if problem.adds_queries { queries } else { 0 };
        (key_len <= problem.capacity)
            .then_some(Self { problem, index, start, queries, key_len })
            .ok_or(Fault::KeyLength)
    }

    /// The keys that the window and causality leave to any of some rows.
    pub fn keys(&self, rows: &Range<usize>) -> Range<usize> {
        let later = |row: usize| self.queries - 1 - row / self.problem.group;
        let begin = self.key_len.saturating_sub(1 + later(rows.start) + self.problem.before);
        begin..self.key_len.saturating_sub(later(rows.end - 1).saturating_sub(self.problem.after))
    }

    /// A key's page and its place there, unless the page is out of range.
    pub fn locate(&self, key: usize) -> Option<[usize; 2]> {
        let Problem { table, page_bits, k, .. } = self.problem;
        let Some(table) = table else { return Some([self.index, key]) };
        let entry = self.index * table.strides()[0] + (key >> page_bits) * table.strides()[1];
        let page = table.host::<u32>()[entry] as usize;
        (page < k.shape()[0]).then_some([page, key & ((1 << page_bits) - 1)])
    }

    /// The rows of each head of the keys.
    pub fn rows(&self) -> usize {
        self.queries * self.problem.group
    }

    /// Its queries, among those of a ragged batch.
    pub fn span(&self) -> Range<usize> {
        self.start..self.start + self.queries
    }

    /// An element of a row, in the queries, the mask or an output.
    pub fn index(&self, kv_head: usize, row: usize, column: usize) -> [usize; 4] {
        let &Problem { group, starts, .. } = self.problem;
        let outer = if starts.is_some() { 0 } else { self.index };
        [outer, kv_head * group + row % group, self.start + row / group, column]
    }
}

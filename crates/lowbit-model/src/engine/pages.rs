//! Who has which page of the KV cache. Sequences that start alike share the full pages of that start.
//!
//! A page that nobody uses keeps its contents until it is needed for others, the least recently used first.

use std::collections::{BTreeMap, HashMap};

/// Stands for the tokens from a sequence's start to the end of one of its pages. The default is no tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u64);

/// A full page's tokens and those before them. They are compared whole, so no collision can share a wrong page.
type Contents = (Prefix, Box<[u32]>);

#[derive(Clone, Default)]
struct Page {
    users: usize,
    /// If others may share it, what it holds, and the prefix that it ends.
    published: Option<(Contents, Prefix)>,
    /// Its key in `idle`, while it is there.
    idle_since: u64,
}

pub(super) struct Pages {
    pages: Vec<Page>,
    /// Those without users or contents.
    empty: Vec<u32>,
    /// Those without users that are published, by age.
    idle: BTreeMap<u64, u32>,
    by_contents: HashMap<Contents, u32>,
    /// Gives ages and prefixes their numbers.
    clock: u64,
}

impl Pages {
    /// Pages 1 to `count`. Page 0 is for a graph's padding.
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count + 1],
            empty: (1..=count as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_contents: HashMap::new(),
            clock: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    pub fn used(&self) -> usize {
        self.pages.len() - 1 - self.available()
    }

    /// A page for one sequence to write.
    pub fn allocate(&mut self) -> Option<u32> {
        let number = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let page = &mut self.pages[number as usize];
        if let Some((contents, _)) = page.published.take() {
            self.by_contents.remove(&contents);
        }
        page.users = 1;
        Some(number)
    }

    /// Joins the users of the page that has `tokens` after `before`, if there is one.
    pub fn share(&mut self, before: Prefix, tokens: &[u32]) -> Option<(u32, Prefix)> {
        let (number, prefix) = self.find(&(before, tokens.into()))?;
        let page = &mut self.pages[number as usize];
        if page.users == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.users += 1;
        Some((number, prefix))
    }

    /// Lets others share a page that is now full, unless another has the same. Gives the prefix that it ends.
    pub fn publish(&mut self, number: u32, before: Prefix, tokens: &[u32]) -> Prefix {
        let contents = (before, tokens.into());
        if let Some((_, prefix)) = self.find(&contents) {
            return prefix;
        }
        self.clock += 1;
        self.by_contents.insert(contents.clone(), number);
        self.pages[number as usize].published = Some((contents, Prefix(self.clock)));
        Prefix(self.clock)
    }

    /// Leaves a sequence's pages. The last are the first to be reused, as they are of no use without those before them.
    pub fn release(&mut self, numbers: &[u32]) {
        for &number in numbers.iter().rev() {
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            if page.users == 0 && page.published.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, number);
            } else if page.users == 0 {
                self.empty.push(number);
            }
        }
    }

    fn find(&self, contents: &Contents) -> Option<(u32, Prefix)> {
        let number = *self.by_contents.get(contents)?;
        Some((number, self.pages[number as usize].published.as_ref()?.1))
    }
}

//! A pool of pages, which sequences can share by what they hold.
//!
//! A page that nobody uses keeps its contents until it is needed for others, the least recently used first,
//! but those that are [favoured](Pages::favour) last.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

/// Names one publication of a page, and is never used for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Stamp(u64);

#[derive(Clone)]
struct Page<Contents> {
    users: usize,
    /// What it holds, if others may share it.
    published: Option<Contents>,
    is_favoured: bool,
    idle_since: u64,
}

pub(super) struct Pages<Contents> {
    pages: Vec<Page<Contents>>,
    /// Those without users or contents.
    empty: Vec<u32>,
    /// Those without users that are published, by favour and then by age.
    idle: BTreeMap<(bool, u64), u32>,
    by_contents: HashMap<Contents, (u32, Stamp)>,
    /// Gives ages and stamps their numbers.
    clock: u64,
}

impl<Contents: Clone + Eq + Hash> Pages<Contents> {
    /// Pages 1 to `count`. In a page table, 0 stands for none.
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page { users: 0, published: None, is_favoured: false, idle_since: 0 }; count + 1],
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
        if let Some(contents) = page.published.take() {
            self.by_contents.remove(&contents);
        }
        page.users = 1;
        page.is_favoured = false;
        Some(number)
    }

    pub fn find(&self, contents: &Contents) -> Option<(u32, Stamp)> {
        self.by_contents.get(contents).copied()
    }

    /// Joins the users of a page that was [found](Self::find).
    pub fn share(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        if page.users == 0 {
            self.idle.remove(&(page.is_favoured, page.idle_since));
        }
        page.users += 1;
    }

    /// Makes the page with these contents, if there is one, the last to be reused.
    pub fn favour(&mut self, contents: &Contents) {
        let Some((number, _)) = self.find(contents) else { return };
        self.share(number);
        self.pages[number as usize].is_favoured = true;
        self.release(&[number]);
    }

    /// Lets others share a page that is now full, unless another has the same. Gives the stamp of whichever they find.
    pub fn publish(&mut self, number: u32, contents: Contents) -> Stamp {
        if let Some((_, stamp)) = self.find(&contents) {
            return stamp;
        }
        self.clock += 1;
        self.by_contents.insert(contents.clone(), (number, Stamp(self.clock)));
        self.pages[number as usize].published = Some(contents);
        Stamp(self.clock)
    }

    /// Leaves a sequence's pages. The last are the first to be reused, as they are of no use without those before them.
    pub fn release(&mut self, numbers: &[u32]) {
        for &number in numbers.iter().rev() {
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            if page.users == 0 && page.published.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert((page.is_favoured, self.clock), number);
            } else if page.users == 0 {
                self.empty.push(number);
            }
        }
    }
}

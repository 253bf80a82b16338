//! Seeded samples, for when compiling every kernel would take too long.

use std::collections::HashSet;
use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// All of `items`, unless `LOWBIT_TEST_SAMPLE` holds a seed: then a few that between them have every tag.
///
/// Equally useful items rank by a hash of their name, so a new item changes little else in the sample.
pub fn sample<T>(items: Vec<T>, name: impl Fn(&T) -> String, tags: impl Fn(&T) -> Vec<String>) -> Vec<T> {
    let Ok(seed) = env::var("LOWBIT_TEST_SAMPLE") else { return items };
    let rank = |item| BuildHasherDefault::<DefaultHasher>::new().hash_one((&seed, name(item)));
    let mut candidates: Vec<_> =
        items.iter().enumerate().map(|(index, item)| (index, rank(item), tags(item))).collect();
    candidates.retain(|(_, _, tags)| !tags.is_empty());
    let mut chosen = HashSet::new();
    while let Some((index, _, covered)) = candidates.iter().max_by_key(|(_, rank, tags)| (tags.len(), *rank)).cloned() {
        chosen.insert(index);
        candidates.retain_mut(|(_, _, tags)| {
            tags.retain(|tag| !covered.contains(tag));
            !tags.is_empty()
        });
    }
    eprintln!("a sample of {} of {}, from the seed {seed}; the rest is not run", chosen.len(), items.len());
    items.into_iter().enumerate().filter(|(index, _)| chosen.contains(index)).map(|(_, item)| item).collect()
}

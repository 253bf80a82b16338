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

/// Whether `name` is in the seed's half of all names. The next seed has the other half.
#[allow(dead_code, reason = "only the conformance suite has edge cases")]
pub fn is_in_half(name: &str) -> bool {
    let seed = env::var("LOWBIT_TEST_SAMPLE").ok().and_then(|seed| seed.parse::<u64>().ok()).unwrap_or(0);
    (BuildHasherDefault::<DefaultHasher>::new().hash_one(name) ^ seed).is_multiple_of(2)
}

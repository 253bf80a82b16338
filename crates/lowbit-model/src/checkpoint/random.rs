//! Random weights in a model's shapes, made without encoding each one.

use lowbit_formats::Format;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::Entry;
use crate::schema::Role;
use crate::{Error, Result};

/// Encoders are searches, so only this many values are encoded, and their blocks are drawn again and again.
const DISTINCT: usize = 1 << 16;
/// The blocks by which a tensor's start is past that of the one before it.
const STAGGER: usize = 257;

/// Tensors of one kind are overlapping stretches of one pool, so the host holds little more than the largest.
pub(super) struct Pools(Vec<(Kind, Vec<u8>)>);

/// A format, and the least and greatest value.
type Kind = (Format, [f32; 2]);

/// A block's update is small beside an embedding. Otherwise attention would make the tokens alike, and they would all
/// go to the same few experts.
fn kind(entry: &Entry) -> Kind {
    match entry.slot.role {
        // A delta rule's state must decay.
        Role::Vector if entry.slot.stem == "ssm_a" => (entry.format, [-0.11, -0.09]),
        Role::Vector if !entry.slot.is_bias => (entry.format, [0.9, 1.1]),
        Role::Embedding => (entry.format, [-2.0, 2.0]),
        _ => (entry.format, [-0.007, 0.007]),
    }
}

impl Pools {
    pub fn new(entries: &[Entry]) -> Result<Self> {
        let (mut pools, mut random) = (Vec::new(), SmallRng::seed_from_u64(0));
        for wanted @ (format, [low, high]) in entries.iter().map(kind) {
            if pools.iter().any(|(known, _)| *known == wanted) {
                continue;
            }
            let values = Vec::from_iter((0..DISTINCT).map(|_| random.random_range(low..high)));
            let (mut blocks, size) = (vec![0; format.row_bytes(DISTINCT)?], format.block_bytes());
            format.encode(&values, &mut blocks)?;
            let largest = entries.iter().filter(|entry| kind(entry) == wanted).map(Entry::bytes).max().unwrap_or(0);
            let (mut pool, len) = (Vec::new(), largest + entries.len() * STAGGER * size);
            let refused = |_| Error::Argument(format!("the host has no room for a random tensor of {largest} bytes"));
            pool.try_reserve_exact(len).map_err(refused)?;
            while pool.len() < len {
                pool.extend_from_slice(&blocks[random.random_range(0..DISTINCT / format.block_len()) * size..][..size]);
            }
            pools.push((wanted, pool));
        }
        Ok(Self(pools))
    }

    /// The bytes of one of the entries that the pools were made for, which was at `index` among them.
    pub fn tensor(&self, entry: &Entry, index: usize) -> &[u8] {
        let (_, pool) = self.0.iter().find(|(known, _)| *known == kind(entry)).expect("each kind has a pool");
        &pool[index * STAGGER * entry.format.block_bytes()..][..entry.bytes()]
    }
}

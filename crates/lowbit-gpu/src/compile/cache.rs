//! Compiled kernels on disk. The cache only ever saves time: whatever is wrong with it costs one compilation.
//!
//! An entry is a checksum of the rest (seeded by the key), the length of the log, the log and the binary.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::Output;
use crate::installed::variable;

pub(super) struct Cache {
    directory: PathBuf,
}

pub(super) fn key<'a>(parts: impl IntoIterator<Item = &'a str>) -> u128 {
    let mut hash = Xxh3::new();
    for part in parts {
        hash.update(&part.len().to_le_bytes());
        hash.update(part.as_bytes());
    }
    hash.digest128()
}

/// Where compiled kernels are kept, if the user has a home or has named a folder.
pub fn cache_folder() -> Option<PathBuf> {
    let standard = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("LOWBIT_CACHE").or_else(|| Some(standard()?.join("lowbit").join("kernels")))
}

impl Cache {
    pub fn of_user() -> Option<Self> {
        Some(Self { directory: cache_folder()? })
    }

    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into() }
    }

    pub fn load(&self, key: u128) -> Option<Output> {
        let entry = fs::read(self.path(key)).ok()?;
        let (sum, body) = entry.split_first_chunk()?;
        if *sum != checksum(key, body) {
            return None;
        }
        let (log_len, rest) = body.split_first_chunk()?;
        let (log, binary) = rest.split_at_checked(u64::from_le_bytes(*log_len).try_into().ok()?)?;
        Some(Output { binary: binary.to_vec(), log: String::from_utf8_lossy(log).into_owned() })
    }

    /// Another process sees the whole entry or none.
    pub fn store(&self, key: u128, output: &Output) -> io::Result<()> {
        let body = [&(output.log.len() as u64).to_le_bytes(), output.log.as_bytes(), &output.binary].concat();
        fs::create_dir_all(&self.directory)?;
        // With the usual permissions, not a temporary file's, so that another user can run from the folder.
        let mut file = tempfile::Builder::new().make_in(&self.directory, |path| fs::File::create_new(path))?;
        file.write_all(&checksum(key, &body))?;
        file.write_all(&body)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn path(&self, key: u128) -> PathBuf {
        self.directory.join(format!("{key:032x}"))
    }
}

fn checksum(key: u128, body: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(body, key as u64).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_a_miss() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache { directory: directory.path().join("new") };
        let output = Output { binary: vec![1, 2, 3], log: "said".into() };
        cache.store(7, &output).unwrap();
        assert_eq!(cache.load(7), Some(output));

        let entry = fs::read(cache.path(7)).unwrap();
        for at in 0..entry.len() {
            let mut flipped = entry.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &entry[..at]] {
                fs::write(cache.path(7), damaged).unwrap();
                assert_eq!(cache.load(7), None);
            }
        }
        fs::write(cache.path(8), entry).unwrap();
        assert_eq!(cache.load(8), None);
    }

    #[test]
    fn a_key_keeps_its_parts_apart() {
        assert_ne!(key(["ab", "c"]), key(["a", "bc"]));
    }
}

//! One repository's folder in the cache, laid out and locked as `huggingface_hub` does it.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/FILE` links to it, `refs/REVISION` names a commit, and an empty
//! `.no_exist/COMMIT/FILE` records that a commit lacks a file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::client::Absence;
use super::name::is_hash;
use crate::folder::is_plain;
use crate::{Error, Result};

const ABSENT: &str = ".no_exist";
/// Our own record, for a 404 that does not name the commit, as a mirror's may not. Other clients do not trust those.
const ABSENT_UNCONFIRMED: &str = ".no_exist_lowbit";

/// Our own record of the commits whose GGUF files are all one model.
const ONE_GGUF: &str = ".one_gguf_lowbit";

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    /// The commit that `revision` stood for when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_hash(revision, 40) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        is_plain(commit.trim()).then(|| commit.trim().into())
    }

    pub fn record_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        create(&path, || {
            let mut temporary = tempfile::Builder::new().make_in(&self.root, |path| File::create_new(path))?;
            io::Write::write_all(&mut temporary, commit.as_bytes())?;
            Ok(temporary.persist(&path).map(drop)?)
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// Whether the commit has `file`, if the cache knows.
    pub fn has(&self, commit: &str, file: &str) -> Option<bool> {
        if self.snapshot(commit).join(file).exists() {
            return Some(true);
        }
        let is_recorded = |record: &&str| self.root.join(record).join(commit).join(file).exists();
        [ABSENT, ABSENT_UNCONFIRMED].iter().any(is_recorded).then_some(false)
    }

    /// A cache that cannot be written to costs only the same request next time, so that is no error.
    pub fn record_absent(&self, commit: &str, file: &str, absence: Absence) {
        let record = match absence {
            Absence::Confirmed => ABSENT,
            Absence::Unconfirmed => ABSENT_UNCONFIRMED,
            Absence::Doubtful => return,
        };
        let path = self.root.join(record).join(commit).join(file);
        let _ = create(&path, || File::create(&path));
    }

    pub fn has_one_gguf_model(&self, commit: &str) -> bool {
        self.root.join(ONE_GGUF).join(commit).exists()
    }

    pub fn record_one_gguf_model(&self, commit: &str) {
        let path = self.root.join(ONE_GGUF).join(commit);
        let _ = create(&path, || File::create(&path));
    }

    /// The path for a blob, and a lock that keeps other clients off it.
    pub fn lock_blob(&self, etag: &str) -> Result<(PathBuf, File)> {
        let blob = self.root.join("blobs").join(etag);
        create(&blob, || Ok(()))?;
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = create(&path, || File::create(&path))?;
        lock.lock().map_err(|cause| Error::file(&path, cause))?;
        Ok((blob, lock))
    }

    /// Makes a snapshot's entry stand for a blob: by a link where the file system has them, and else by a move.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let link = self.snapshot(commit).join(file);
        let target = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(etag);
        create(&link, || {
            // A link whose blob was deleted may be in the way.
            let _ = fs::remove_file(&link);
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink(target, &link);
            #[cfg(windows)]
            let linked = std::os::windows::fs::symlink_file(target, &link);
            linked.or_else(|_| fs::rename(self.root.join("blobs").join(etag), &link))
        })
    }
}

/// Makes the folder of `path`, and then runs `make`. An error names the path.
fn create<T>(path: &Path, make: impl FnOnce() -> io::Result<T>) -> Result<T> {
    fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| make()).map_err(|cause| Error::file(path, cause))
}

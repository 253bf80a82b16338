//! Outputs that appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The temporary paths of all that are being written.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file or a folder under a temporary name, beside the path that it is meant for. Dropping it removes it.
///
/// It has the owner and permissions of what it will replace, from before anything is written to it.
#[derive(Debug)]
pub struct Partial {
    temporary: PathBuf,
    target: PathBuf,
}

impl Partial {
    /// An empty file, open for writing.
    pub fn file(target: &Path) -> io::Result<(Self, File)> {
        Self::new(target, |path| File::create_new(path))
    }

    /// An empty folder.
    pub fn folder(target: &Path) -> io::Result<Self> {
        Ok(Self::new(target, |path| fs::create_dir(path))?.0)
    }

    fn new<T>(target: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(".lowbit-").suffix(".partial").disable_cleanup(true);
        let mut unfinished = unfinished();
        let (created, temporary) = builder.make_in(target.parent().unwrap_or(target), create)?.into_parts();
        let partial = Self { temporary: temporary.to_path_buf(), target: target.into() };
        unfinished.push(partial.temporary.clone());
        drop(unfinished);

        if let Ok(old) = fs::metadata(target) {
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, chown};
                // Only root may give a file away, and only a member may give it to a group.
                let _ = chown(&partial.temporary, None, Some(old.gid()));
                let _ = chown(&partial.temporary, Some(old.uid()), None);
            }
            fs::set_permissions(&partial.temporary, old.permissions())?;
        }
        Ok((partial, created))
    }

    /// Where it is for now.
    pub fn path(&self) -> &Path {
        &self.temporary
    }

    /// Moves it into place.
    pub fn finish(self) -> io::Result<()> {
        let _not_during_removal = unfinished();
        fs::rename(&self.temporary, &self.target)
    }

    /// Removes all that this process is writing, and then calls `exit`. Until that returns, no other can be started or
    /// finished. It is for a program that has been told to stop.
    pub fn remove_all(exit: impl FnOnce()) {
        let unfinished = unfinished();
        unfinished.iter().for_each(|path| remove(path));
        exit();
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        remove(&self.temporary);
        unfinished().retain(|path| *path != self.temporary);
    }
}

fn remove(path: &Path) {
    // It is gone already if it was finished.
    let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
}

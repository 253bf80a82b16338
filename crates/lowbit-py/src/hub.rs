//! Models by name.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{panic, thread};

use lowbit_model::{Hub, Progress, Unit};
use pyo3::prelude::*;

use crate::error::Result;

/// The time between two looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);

/// The bytes of the files that have begun to arrive.
#[derive(Default)]
struct Bytes {
    fetched: AtomicU64,
    total: AtomicU64,
}

impl Progress for Bytes {
    fn begin(&self, _: &str, total: u64, _: Unit) {
        self.total.fetch_add(total, Relaxed);
    }

    fn advance(&self, bytes: u64) {
        self.fetched.fetch_add(bytes, Relaxed);
    }

    fn end(&self) {}
}

/// The file or folder that a `MODEL` of the `lowbit` command stands for. During a download, `report` is called with the
/// bytes that have arrived and their total.
///
/// A download has a thread of its own, so that Ctrl-C returns at once. It then goes on into the cache.
#[pyfunction]
pub fn resolve_model(py: Python, model: PathBuf, report: &Bound<PyAny>) -> Result<PathBuf> {
    let bytes = Arc::new(Bytes::default());
    let (progress, caller) = (bytes.clone(), thread::current());
    let download = thread::spawn(move || {
        let path = Hub::from_env().resolve(model, &*progress);
        caller.unpark();
        path
    });
    while !download.is_finished() {
        py.detach(|| thread::park_timeout(POLL));
        py.check_signals()?;
        if bytes.total.load(Relaxed) > 0 {
            report.call1((bytes.fetched.load(Relaxed), bytes.total.load(Relaxed)))?;
        }
    }
    Ok(download.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?)
}

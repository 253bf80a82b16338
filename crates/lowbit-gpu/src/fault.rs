//! The words in which kernels report bad input. They are host memory, so reading one costs no copy.

use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::driver::Backend;
use crate::{Out, Result};

/// One page: mapping host memory is slow, and unmapping it stalls the device.
const BATCH: usize = 1024;

/// A device's unused words.
pub(crate) struct FaultWords {
    backend: &'static dyn Backend,
    unused: Mutex<Vec<(&'static AtomicU32, Out)>>,
}

/// A word in use. Its owner drops it only when no kernel can still write it.
pub(crate) struct FaultWord {
    home: &'static FaultWords,
    host: &'static AtomicU32,
    pub device: Out,
}

impl FaultWords {
    pub fn new(backend: &'static dyn Backend) -> Self {
        Self { backend, unused: Mutex::default() }
    }

    pub fn lend(&'static self) -> Result<FaultWord> {
        let mut unused = self.unused.lock();
        loop {
            if let Some((host, device)) = unused.pop() {
                return Ok(FaultWord { home: self, host, device });
            }
            let (words, first) = self.backend.mapped_words(BATCH)?;
            unused.extend(words.iter().zip((first..).step_by(size_of::<u32>()).map(Out)));
        }
    }
}

impl FaultWord {
    /// Clears the word, and returns the code that it held.
    pub fn take(&self) -> Option<u32> {
        Some(self.host.swap(0, Ordering::AcqRel)).filter(|&code| code != 0)
    }
}

impl Drop for FaultWord {
    fn drop(&mut self) {
        self.take();
        self.home.unused.lock().push((self.host, self.device));
    }
}

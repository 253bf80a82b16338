//! What ops on the CPU share.

mod bytes;
pub(crate) mod rows;

use std::cell::Cell;

pub(crate) use bytes::HostBytes;

use crate::Result;
use crate::error::Fault;

/// The state of a stream on the CPU.
pub(crate) struct Cpu {
    fault: Cell<Option<Fault>>,
}

impl Cpu {
    pub fn new() -> Self {
        Self { fault: Cell::new(None) }
    }

    /// Sets the error word, so that a bad index is reported at the same point as on a GPU.
    pub fn report(&self, fault: Fault) {
        self.fault.set(Some(fault));
    }

    pub fn take_fault(&self) -> Result<()> {
        self.fault.take().map_or(Ok(()), |fault| Err(Fault::error(fault as u32)))
    }
}

pub(crate) fn description() -> String {
    std::env::consts::ARCH.to_owned()
}

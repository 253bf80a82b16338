//! The class `Link`.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use lowbit::{LinkOffer, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Result, require};
use crate::named::Where;
use crate::streams::Lease;

/// One end of an all-reduce between two processes of one machine, for `Producer.summed_over`. It has room for `tokens`
/// rows of `columns`, and keeps that memory until the process ends.
///
/// Send `handle` to the other process, and `join` with its handle. Both then make the same calls in the same order, each
/// on one stream at a time. If the other is more than `patience` seconds late, or its rows differ in shape or type, the
/// results are NaN from then on, and `check_errors` or a later op raises `RuntimeError`.
#[pyclass(frozen, module = "lowbit")]
pub struct Link {
    handle: [u8; 128],
    offer: Mutex<Option<LinkOffer>>,
    joined: OnceLock<Joined>,
}

/// An end that has met the other.
#[derive(Clone)]
pub struct Joined(Arc<Mutex<lowbit::Link>>);

#[pymethods]
impl Link {
    #[new]
    #[pyo3(signature = (device, tokens, columns, patience = 60.0))]
    fn new(py: Python, device: Where, tokens: usize, columns: usize, patience: f64) -> Result<Self> {
        let patience = Duration::try_from_secs_f64(patience)
            .map_err(|_| PyValueError::new_err(format!("the patience is {patience}, not a number of seconds")))?;
        let offer = Lease::new(py, &device.0)?.detach(|stream| LinkOffer::new(stream, [tokens, columns], patience))?;
        Ok(Self { handle: offer.handle(), offer: Mutex::new(Some(offer)), joined: OnceLock::new() })
    }

    /// The bytes that the other process needs. Any process that has them can read and write the rows that are summed.
    #[getter]
    fn handle(&self) -> &[u8] {
        &self.handle
    }

    /// Opens the other process's end, whose room must be the same. This can be tried once.
    fn join(&self, py: Python, handle: &[u8]) -> Result<()> {
        require!(handle.len() == self.handle.len(), PyValueError, "a link's handle is 128 bytes, not {}", handle.len());
        let offer = self.offer.lock().unwrap_or_else(PoisonError::into_inner).take();
        let offer = offer.ok_or_else(|| PyValueError::new_err("join was already called on this link"))?;
        let link = py.detach(|| offer.join(handle.as_chunks().0[0]))?;
        self.joined.get_or_init(|| Joined(Arc::new(Mutex::new(link))));
        Ok(())
    }
}

impl Link {
    pub fn joined(&self) -> Result<Joined> {
        Ok(self.joined.get().cloned().ok_or_else(|| PyValueError::new_err("the link has not joined the other end"))?)
    }
}

impl Joined {
    /// The end, for one call. That runs on whichever stream the array's library has made current.
    pub fn on(&self, stream: &Stream) -> lowbit::Result<MutexGuard<'_, lowbit::Link>> {
        let mut link = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        link.move_to(stream)?;
        Ok(link)
    }
}

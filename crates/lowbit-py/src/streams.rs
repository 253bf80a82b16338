//! The streams and threads that calls run on. A call has its stream to itself, and leaves it for the next.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use lowbit::{Device, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;

#[derive(Default)]
struct Idle {
    /// Each with the handle that it borrows. None is ever dropped: a graph of PyTorch's may use its scratch memory.
    streams: Vec<(Option<usize>, Box<Stream>)>,
    encoders: Option<Arc<ThreadPool>>,
}

/// Taking `Python` keeps the lock free whenever the interpreter forks.
fn with_idle<T>(_: Python, work: impl FnOnce(&mut Idle) -> T) -> T {
    static IDLE: Mutex<Idle> = Mutex::new(Idle { streams: Vec::new(), encoders: None });
    work(&mut IDLE.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A forked child has none of its parent's threads, and would wait for them forever.
pub fn forget_at_fork(py: Python) -> PyResult<()> {
    #[pyfunction]
    fn forget(py: Python) {
        mem::forget(with_idle(py, mem::take));
    }
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        register.call((), Some(&[("after_in_child", wrap_pyfunction!(forget, py)?)].into_py_dict(py)?))?;
    }
    Ok(())
}

/// A stream, until this is dropped.
pub struct Lease<'py> {
    py: Python<'py>,
    handle: Option<usize>,
    stream: Option<Box<Stream>>,
}

impl<'py> Lease<'py> {
    /// One of lowbit's own.
    pub fn new(py: Python<'py>, device: &Device) -> Result<Self> {
        Self::take(py, device, None, || device.stream())
    }

    /// # Safety
    /// `handle` is a stream of `device` for as long as the lease is used.
    pub unsafe fn borrowed(py: Python<'py>, device: &Device, handle: usize) -> Result<Self> {
        // SAFETY: the caller's promise. An idle stream is used again only under the same promise.
        Self::take(py, device, Some(handle), || unsafe { device.borrow_stream(handle) })
    }

    fn take(
        py: Python<'py>,
        device: &Device,
        handle: Option<usize>,
        make: impl FnOnce() -> lowbit::Result<Stream>,
    ) -> Result<Self> {
        let found = with_idle(py, |idle| {
            let at = idle.streams.iter().rposition(|(its, stream)| *its == handle && stream.device() == device)?;
            Some(idle.streams.remove(at).1)
        });
        Ok(Self { py, handle, stream: Some(found.map_or_else(|| make().map(Box::new), Ok)?) })
    }

    /// Calls `work` while other Python threads run.
    pub fn detach<T: Send>(&mut self, work: impl FnOnce(&Stream) -> lowbit::Result<T> + Send) -> Result<T> {
        let (py, stream) = (self.py, &mut **self);
        Ok(py.detach(move || work(stream))?)
    }

    /// Like [`detach`](Self::detach), for encoding and packing, which use Rayon.
    pub fn detach_with_encoders<T: Send>(
        &mut self,
        work: impl FnOnce(&Stream) -> lowbit::Result<T> + Send,
    ) -> Result<T> {
        let encoders = with_idle(self.py, |idle| match &idle.encoders {
            Some(pool) => Ok(pool.clone()),
            None => ThreadPoolBuilder::new().build().map(|pool| idle.encoders.insert(pool.into()).clone()),
        });
        let encoders = encoders.map_err(|error| PyRuntimeError::new_err(format!("cannot start threads: {error}")))?;
        let (py, stream) = (self.py, &mut **self);
        Ok(py.detach(move || encoders.install(move || work(stream)))?)
    }
}

impl Deref for Lease<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.stream.as_ref().expect("it is there until the drop")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Stream {
        self.stream.as_mut().expect("it is there until the drop")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        with_idle(self.py, |idle| idle.streams.extend(self.stream.take().map(|stream| (self.handle, stream))));
    }
}

/// Raises `IndexError` if an op that has ended on a GPU met an index out of range.
///
/// Wait for the array library first, as with `torch.cuda.synchronize()`. Without this call, the error comes from a later
/// op on the same stream.
#[pyfunction]
pub fn check_errors(py: Python) -> Result<()> {
    Ok(with_idle(py, |idle| idle.streams.iter().try_for_each(|(_, stream)| stream.poll()))?)
}

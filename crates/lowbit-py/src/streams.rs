//! The streams and threads that calls run on. A call has its stream to itself, and leaves it for the next.

use std::mem;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use lowbit::{Device, DeviceKind, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;

#[derive(Default)]
struct Idle {
    /// None of a GPU is ever dropped: a graph of PyTorch's may use its scratch memory.
    streams: Vec<(Purpose, Box<Stream>)>,
    /// With the number of threads that was asked for.
    encoders: Option<(Option<NonZeroUsize>, Arc<ThreadPool>)>,
}

/// What a stream was made for, besides its device.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// It is lowbit's own. One of the CPU may have been given a number of threads.
    Own(Option<NonZeroUsize>),
    /// It is another library's, with this handle.
    Borrowed(usize),
}

/// What `torch.set_num_threads` last set, if the program uses PyTorch.
fn chosen_threads(py: Python) -> PyResult<Option<NonZeroUsize>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let Some(torch) = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))? else { return Ok(None) };
    // Another thread may be halfway through importing it.
    let Some(get) = torch.getattr_opt(intern!(py, "get_num_threads"))? else { return Ok(None) };
    Ok(NonZeroUsize::new(get.call0()?.extract()?))
}

/// The threads that an op on the CPU uses. Once PyTorch is imported, they follow `torch.set_num_threads`.
#[pyfunction]
pub fn threads(py: Python) -> Result<usize> {
    Ok(Lease::new(py, &Device::cpu())?.threads())
}

/// The threads that encode and pack weights.
pub fn encoders(py: Python) -> Result<Arc<ThreadPool>> {
    let threads = chosen_threads(py)?;
    with_idle(py, |idle| {
        if let Some((_, pool)) = idle.encoders.as_ref().filter(|(made_for, _)| *made_for == threads) {
            return Ok(pool.clone());
        }
        // To Rayon, zero means one for each core.
        let pool = ThreadPoolBuilder::new().num_threads(threads.map_or(0, NonZeroUsize::get)).build();
        let pool = Arc::new(pool.map_err(|error| PyRuntimeError::new_err(format!("cannot start threads: {error}")))?);
        idle.encoders = Some((threads, pool.clone()));
        Ok(pool)
    })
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
    purpose: Purpose,
    stream: Option<Box<Stream>>,
}

impl<'py> Lease<'py> {
    /// One of lowbit's own.
    pub fn new(py: Python<'py>, device: &Device) -> Result<Self> {
        let threads = if device.kind() == DeviceKind::Cpu { chosen_threads(py)? } else { None };
        Self::take(py, device, Purpose::Own(threads), || match threads {
            Some(threads) => device.stream()?.with_threads(threads),
            None => device.stream(),
        })
    }

    /// # Safety
    /// `handle` is a stream of `device` for as long as the lease is used.
    pub unsafe fn borrowed(py: Python<'py>, device: &Device, handle: usize) -> Result<Self> {
        // SAFETY: the caller's promise. An idle stream is used again only under the same promise.
        Self::take(py, device, Purpose::Borrowed(handle), || unsafe { device.borrow_stream(handle) })
    }

    fn take(
        py: Python<'py>,
        device: &Device,
        purpose: Purpose,
        make: impl FnOnce() -> lowbit::Result<Stream>,
    ) -> Result<Self> {
        let found = with_idle(py, |idle| {
            let at = idle.streams.iter().rposition(|(its, stream)| *its == purpose && stream.device() == device)?;
            Some(idle.streams.remove(at).1)
        });
        Ok(Self { py, purpose, stream: Some(found.map_or_else(|| make().map(Box::new), Ok)?) })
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
        let encoders = encoders(self.py)?;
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
        with_idle(self.py, |idle| idle.streams.extend(self.stream.take().map(|stream| (self.purpose, stream))));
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

//! Calls into NVIDIA's driver that fail with an error where cudarc would panic.

use std::ffi::CStr;
use std::ptr;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::{Error, Result};

/// The oldest driver that has every call used here.
const OLDEST_VERSION: (i32, i32) = (12, 0);

/// Calls a driver function if the driver has it, and gives its raw status.
macro_rules! status {
    ($name:ident($($arg:expr),* $(,)?)) => {{
        static PRESENT: std::sync::LazyLock<$crate::Result<()>> =
            std::sync::LazyLock::new(|| $crate::driver::cuda::api::require(stringify!($name)));
        PRESENT.clone().map(|()| cudarc::driver::sys::$name($($arg),*))
    }};
}

/// Calls a driver function, and makes an error of any status but success.
macro_rules! call {
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::driver::cuda::api::status!($name($($arg),*))
            .and_then(|status| $crate::driver::cuda::api::check(stringify!($name), status))
    };
}

/// Calls a driver function that returns a value through its first parameter. All zeros must be such a value.
macro_rules! get {
    ($name:ident(_ $(, $arg:expr)* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        $crate::driver::cuda::api::call!($name(value.as_mut_ptr() $(, $arg)*)).map(|()| value.assume_init())
    }};
}

pub(super) use {call, get, status};

pub(super) fn require(symbol: &str) -> Result<()> {
    // The names are in cudarc's order, so that both find the same file.
    static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
        // SAFETY: the driver's initialisers have no preconditions.
        ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
    });
    let library = LIBRARY.as_ref().ok_or_else(|| Error::NoDriver("NVIDIA's driver (libcuda) was not found".into()))?;
    // SAFETY: the symbol is only looked up, not used.
    let found = unsafe { library.get::<*const ()>(symbol) };
    found.map(drop).map_err(|_| Error::NoDriver(format!("NVIDIA's driver lacks {symbol}; install a newer one")))
}

pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver stores null or a pointer to a static C string.
    let text = unsafe {
        status!(cuGetErrorString(status, &mut text))?;
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::Driver { call, message: format!("{} (CUDA error {})", text.to_string_lossy(), status as u32) })
}

/// The major and minor version of the newest CUDA that the driver runs.
pub(crate) fn version() -> Result<(i32, i32)> {
    // SAFETY: this call needs no initialisation.
    let version = unsafe { get!(cuDriverGetVersion(_)) }?;
    Ok((version / 1000, version % 1000 / 10))
}

/// Starts the driver and counts its devices.
pub(crate) fn device_count() -> Result<usize> {
    // SAFETY: the driver may be initialised any number of times.
    match unsafe { status!(cuInit(0)) }? {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        status => check("cuInit", status).map_err(|error| Error::NoDriver(error.to_string()))?,
    }
    let (major, minor) = version()?;
    if (major, minor) < OLDEST_VERSION {
        return Err(Error::NoDriver(format!("NVIDIA's driver runs CUDA {major}.{minor}, and 12.0 is needed")));
    }
    // SAFETY: the driver is initialised.
    Ok(unsafe { get!(cuDeviceGetCount(_)) }? as usize)
}

/// A device's primary context, which other libraries in the process share. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context(pub sys::CUcontext);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(device: sys::CUdevice) -> Result<Self> {
        // SAFETY: the driver checks the device.
        unsafe { get!(cuDevicePrimaryCtxRetain(_, device)) }.map(Self)
    }

    /// Runs `work` in this context, then restores any other that the thread's owner had chosen.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: this reads the thread's own state.
        let previous = unsafe { get!(cuCtxGetCurrent(_)) }?;
        if previous == self.0 {
            return work();
        }
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(self.0)) }?;
        let result = work();
        if !previous.is_null() {
            // SAFETY: it was current on this thread a moment ago.
            unsafe { call!(cuCtxSetCurrent(previous)) }?;
        }
        result
    }

    /// Like [`run`](Self::run), for calls that no stream sees. Another library's capture would else forbid them.
    pub fn run_aside<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run(|| {
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: this swaps the thread's own state with a live value.
            let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
            exchange()?;
            let result = work();
            exchange().and(result)
        })
    }

    /// Destroys an object from its `drop`, where a failure can only be logged.
    pub fn destroy(self, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.run(work) {
            tracing::debug!(%error, "cannot destroy a CUDA object");
        }
    }
}

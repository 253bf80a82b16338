//! Checked calls into AMD's runtime.

use std::ffi::{CStr, c_int};

use crate::rocm::Rocm;
use crate::rocm::sys::{Runtime, hipError_t, hipStreamCaptureModeRelaxed, hipSuccess};
use crate::{Error, Result};

/// Calls a function, and gives its raw status.
macro_rules! status {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $api.settle(($api.0.$name)($($arg),*))
    };
}

/// Calls a function, and makes an error of any status but success.
macro_rules! call {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $api.check(stringify!($name), $crate::driver::hip::api::status!($api, $name($($arg),*)))
    };
}

/// Calls a function that returns a value through its first parameter.
macro_rules! get {
    ($api:expr, $name:ident(_ $(, $arg:expr)* $(,)?)) => {{
        let mut value = Default::default();
        $crate::driver::hip::api::call!($api, $name(&raw mut value $(, $arg)*)).map(|()| value)
    }};
}

pub(super) use {call, get, status};

#[derive(Clone, Copy)]
pub(super) struct Api(pub &'static Runtime);

impl Api {
    pub fn get() -> Result<Self> {
        Ok(Self(&Rocm::get()?.runtime))
    }

    /// Clears a failure from the thread's last error, where another library would take it for its own.
    pub fn settle(self, status: hipError_t) -> hipError_t {
        if status != hipSuccess {
            // SAFETY: this touches only the thread's own state.
            unsafe { (self.0.hipGetLastError)() };
        }
        status
    }

    pub fn check(self, call: &'static str, status: hipError_t) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: the runtime gives a static C string for any number.
        let text = unsafe { CStr::from_ptr((self.0.hipGetErrorString)(status)) };
        Err(Error::Driver { call, message: format!("{} (HIP error {status})", text.to_string_lossy()) })
    }
}

/// One GPU.
#[derive(Clone, Copy)]
pub(super) struct HipGpu {
    pub api: Api,
    pub ordinal: c_int,
}

impl HipGpu {
    /// Runs `work` with this GPU as the thread's own, then restores the one that the thread's owner had chosen.
    pub fn run<T>(self, work: impl FnOnce(Api) -> Result<T>) -> Result<T> {
        // SAFETY: this reads the thread's own state.
        let previous = unsafe { get!(self.api, hipGetDevice(_)) }?;
        if previous == self.ordinal {
            return work(self.api);
        }
        // SAFETY: the runtime checks the number.
        let choose = |ordinal| unsafe { call!(self.api, hipSetDevice(ordinal)) };
        choose(self.ordinal)?;
        let result = work(self.api);
        choose(previous).and(result)
    }

    /// Like [`run`](Self::run), for calls that no stream sees. Another library's capture would else forbid them.
    pub fn run_aside<T>(self, work: impl FnOnce(Api) -> Result<T>) -> Result<T> {
        let mut mode = hipStreamCaptureModeRelaxed;
        // SAFETY: this swaps the thread's own state with a live value.
        let mut exchange = || unsafe { call!(self.api, hipThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = self.run(work);
        exchange().and(result)
    }

    /// Destroys an object from its `drop`, where a failure can only be logged.
    pub fn destroy(self, work: impl FnOnce(Api) -> Result<()>) {
        if let Err(error) = self.run(work) {
            tracing::debug!(%error, "cannot destroy a HIP object");
        }
    }
}

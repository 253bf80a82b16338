//! All-reduce over several GPUs, through NCCL or RCCL. The two have one interface, and are loaded when first needed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use crate::installed::{cuda_folders, open_library, variable};
use crate::rocm::Rocm;
use crate::{Buffer, Driver, Error, Gpu, Result, Stream};

/// What the ranks of one group know it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct GroupId(pub [u8; 128]);

/// The type of what is summed, with the numbers of `ncclDataType_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "they are Rust's names")]
pub enum Summand {
    U8 = 1,
    I32 = 2,
    U32 = 3,
    I64 = 4,
    F16 = 6,
    F32 = 7,
    F64 = 8,
    Bf16 = 9,
}

const SUM: c_int = 0;
type Handle = usize;

struct Api {
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut GroupId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, GroupId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, Summand, c_int, Handle, *mut c_void) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    _library: libloading::Library,
}

impl Api {
    fn get(gpu: &Gpu) -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Api>> = LazyLock::new(|| {
            Api::load(
                "NCCL",
                [PathBuf::new()].into_iter().chain(cuda_folders()).map(|folder| folder.join("libnccl.so.2")),
            )
        });
        static RCCL: LazyLock<Result<Api>> = LazyLock::new(|| {
            let rocm = Rocm::get()?;
            Api::load("RCCL", ["librccl.so.1", "librccl.so"].map(|name| rocm.beside(name)).into_iter())
        });
        let api = match gpu.driver() {
            Driver::Cuda => &NCCL,
            Driver::Hip => &RCCL,
            _ => return Err(Error::Unsupported { device: gpu.to_string(), what: "groups of GPUs".into() }),
        };
        api.as_ref().map_err(Error::clone)
    }

    fn load(name: &str, mut files: impl Iterator<Item = PathBuf>) -> Result<Self> {
        let failed = |why: String| Error::Driver {
            call: "loading the library for groups of GPUs",
            message: format!("{why}. Install {name}, or set LOWBIT_NCCL to its file"),
        };
        let library = match variable("LOWBIT_NCCL") {
            Some(file) => open_library(&file).map_err(failed)?,
            None => files.find_map(|file| open_library(&file).ok()).ok_or_else(|| failed("it was not found".into()))?,
        };
        // SAFETY: these are the types of nccl.h, and the result keeps the library loaded.
        let bind = || unsafe {
            Ok(Self {
                describe: *library.get("ncclGetErrorString")?,
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                destroy: *library.get("ncclCommDestroy")?,
                _library: library,
            })
        };
        bind().map_err(|error: libloading::Error| failed(error.to_string()))
    }

    /// Makes a call with the GPU current, as the library expects.
    fn call(&self, gpu: &Gpu, call: &'static str, mut work: impl FnMut() -> c_int) -> Result<()> {
        gpu.device.backend.enter(&mut || match work() {
            0 => Ok(()),
            status => Err(Error::Driver {
                call,
                // SAFETY: any status has a static text.
                message: unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into(),
            }),
        })
    }
}

impl GroupId {
    /// A new one, for GPUs of this one's vendor.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let api = Api::get(gpu)?;
        let mut id = Self([0; 128]);
        // SAFETY: the pointer is to a live id.
        api.call(gpu, "ncclGetUniqueId", || unsafe { (api.unique_id)(&mut id) }).map(|()| id)
    }
}

/// One GPU's membership of a group.
pub struct Group {
    api: &'static Api,
    gpu: Gpu,
    handle: Handle,
}

impl Group {
    /// Waits, for at most `patience`, until all `ranks` have joined.
    pub fn join(gpu: &Gpu, id: GroupId, rank: u16, ranks: u16, patience: Duration) -> Result<Self> {
        const CALL: &str = "ncclCommInitRank";
        let api = Api::get(gpu)?;
        let gpu = gpu.clone();
        let (sender, joined) = mpsc::channel();
        // The library would wait forever, and cannot be interrupted, so its thread is left behind.
        let waiter = thread::Builder::new().spawn(move || {
            let mut handle = 0;
            // SAFETY: the pointer is to a live handle, and the library checks the rest.
            let result =
                api.call(&gpu, CALL, || unsafe { (api.init_rank)(&mut handle, ranks.into(), id, rank.into()) });
            drop(sender.send(result.map(|()| Self { api, gpu, handle })));
        });
        let failed = |message| Error::Driver { call: CALL, message };
        waiter.map_err(|error| failed(error.to_string()))?;
        joined
            .recv_timeout(patience)
            .map_err(|_| failed(format!("not all {ranks} ranks joined within {patience:?}")))?
    }

    /// Replaces `count` values at `offset` with their sums over the ranks.
    pub fn all_reduce(&mut self, stream: &Stream, at: (&Buffer, usize), count: usize, kind: Summand) -> Result<()> {
        self.gpu.device.check_owns("the stream", stream.gpu().device)?;
        let size = match kind {
            Summand::U8 => 1,
            Summand::F16 | Summand::Bf16 => 2,
            Summand::I32 | Summand::U32 | Summand::F32 => 4,
            Summand::I64 | Summand::F64 => 8,
        };
        let address = stream.touch(at.0, at.1, count.saturating_mul(size))?;
        let queue = std::ptr::with_exposed_provenance_mut(stream.handle().expect("a vendor's stream has a handle"));
        // SAFETY: `touch` checked the range and holds it for this stream, which is of the group's GPU.
        let sum = || unsafe { (self.api.all_reduce)(address, address, count, kind, SUM, self.handle, queue) };
        self.api.call(&self.gpu, "ncclAllReduce", sum)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use; the library lets its work finish.
        if let Err(error) = self.api.call(&self.gpu, "ncclCommDestroy", || unsafe { (self.api.destroy)(self.handle) }) {
            tracing::warn!(%error, "a group was not closed");
        }
    }
}

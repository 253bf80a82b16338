//! AMD GPUs, through ROCm's HIP runtime.

mod api;
mod queue;

use std::ffi::{CString, c_int, c_void};
use std::slice;
use std::sync::atomic::AtomicU32;

use self::api::{Api, HipGpu, call, get, status};
use super::{Backend, Description, Opaque, Queue};
use crate::compile::{Compiled, Shape, Toolchain};
use crate::rocm::Rocm;
use crate::rocm::sys::{self, hipDeviceProp_tR0600, hipFunction_t, hipIpcMemHandle_t};
use crate::{Arch, Error, MemoryHandle, Result, WaveOrder};

/// A kernel in a module that is never unloaded.
struct Function {
    handle: hipFunction_t,
    shape: Shape,
    /// The runtime may read a module's image for as long as the module is loaded.
    _image: Vec<u8>,
}

fn device_count(api: Api) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    match unsafe { status!(api, hipGetDeviceCount(&mut count)) } {
        sys::hipErrorNoDevice => Ok(0),
        status => api.check("hipGetDeviceCount", status).map(|()| count as usize),
    }
    .map_err(|error| Error::NoDriver(error.to_string()))
}

/// A GPU's properties, and its target without the features that follow it, as in `gfx90a:sramecc+:xnack-`.
///
/// Code that is compiled for the bare target runs with those features on or off.
fn describe(api: Api, ordinal: usize) -> Result<(hipDeviceProp_tR0600, String)> {
    // SAFETY: the runtime checks the number.
    let properties: hipDeviceProp_tR0600 = unsafe { get!(api, hipGetDevicePropertiesR0600(_, ordinal as c_int)) }?;
    let target = properties.text(sys::TARGET_AT).split(':').next().unwrap_or_default().to_owned();
    Ok((properties, target))
}

pub(crate) fn ordinals() -> Result<Vec<usize>> {
    let api = Api::get()?;
    let (mut discrete, mut integrated, mut too_old) = (Vec::new(), Vec::new(), Vec::new());
    for ordinal in 0..device_count(api)? {
        let (properties, target) = describe(api, ordinal)?;
        let is_discrete = properties.int(sys::INTEGRATED_AT) == 0;
        let is_supported = Arch::like_amd_target(&target).is_some();
        match (is_discrete, is_supported) {
            (true, true) => discrete.push(ordinal),
            (false, true) => integrated.push(ordinal),
            (true, false) => too_old.push(ordinal),
            (false, false) => {}
        }
    }
    let usable = [discrete, integrated].concat();
    Ok(if usable.is_empty() { too_old } else { usable })
}

pub(crate) fn open(ordinal: usize) -> Result<(Box<dyn Backend>, Description)> {
    let api = Api::get()?;
    let count = device_count(api)?;
    if ordinal >= count {
        return Err(Error::NoDevice { ordinal, count });
    }
    let (properties, target) = describe(api, ordinal)?;
    let name = properties.text(sys::NAME_AT);
    let sm_count = properties.int(sys::CU_COUNT_AT) as u32;
    let arch = Arch::of_amd_gpu(&target).ok_or_else(|| Error::Unsupported {
        device: format!("{name} ({target})"),
        what: "lowbit's kernels, which need CDNA, or RDNA 2, 3 or 4".into(),
    })?;
    let (major, minor, build) = Rocm::get()?.release;
    let release = Some(format!("HIP {major}.{minor}.{build}"));
    let gpu = HipGpu { api, ordinal: ordinal as c_int };
    Ok((
        Box::new(gpu),
        Description { name, release, arch, sm_count, toolchain: Some(Toolchain::Hiprtc), guard_bytes: 0 },
    ))
}

/// What an allocation's status makes of its address.
fn allocated(api: Api, call: &'static str, status: sys::hipError_t, address: u64) -> Result<Option<u64>> {
    if status == sys::hipErrorOutOfMemory { Ok(None) } else { api.check(call, status).map(|()| Some(address)) }
}

impl Backend for HipGpu {
    fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live integers.
        self.run_aside(|api| unsafe { call!(api, hipMemGetInfo(&mut free, &mut total)) }).map(|()| (free, total))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        let status = self.run_aside(|api| Ok(unsafe { status!(api, hipMalloc(&mut address, bytes)) }))?;
        allocated(self.api, "hipMalloc", status, address)
    }

    unsafe fn release(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run(|api| unsafe { call!(api, hipFree(address)) })
    }

    fn mapped_words(&self, count: usize) -> Result<(&'static [AtomicU32], u64)> {
        let flags = sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        // SAFETY: the memory is page-aligned, large enough, zeroed before it is shared, and never freed.
        self.run_aside(|api| unsafe {
            let host: *mut c_void = get!(api, hipHostMalloc(_, count * size_of::<u32>(), flags))?;
            host.cast::<u32>().write_bytes(0, count);
            Ok((slice::from_raw_parts(host.cast(), count), get!(api, hipHostGetDevicePointer(_, host, 0))?))
        })
    }

    fn load(&self, entry: &str, compiled: &Compiled) -> Result<Box<Opaque>> {
        let entry = CString::new(entry).unwrap_or_default();
        let image = compiled.binary().to_vec();
        // SAFETY: the image is a whole code object, and the name is a C string.
        let handle = self.run_aside(|api| unsafe {
            let module = get!(api, hipModuleLoadData(_, image.as_ptr().cast()))?;
            get!(api, hipModuleGetFunction(_, module, entry.as_ptr()))
        })?;
        Ok(Box::new(Function { handle, shape: compiled.shape, _image: image }))
    }

    fn queue(&'static self, _order: WaveOrder) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::Stream::new(*self)?))
    }

    fn enter(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.run_aside(|_| work())
    }

    fn enable_peer(&self, ordinal: usize) -> Result<bool> {
        let peer = ordinal as c_int;
        // SAFETY: the runtime checks the numbers.
        self.run_aside(|api| unsafe {
            let can_access: c_int = get!(api, hipDeviceCanAccessPeer(_, self.ordinal, peer))?;
            if can_access == 0 {
                return Ok(false);
            }
            match status!(api, hipDeviceEnablePeerAccess(peer, 0)) {
                sys::hipErrorPeerAccessAlreadyEnabled => Ok(true),
                status => api.check("hipDeviceEnablePeerAccess", status).map(|()| true),
            }
        })
    }

    /// Ordinary memory is coarse-grained: another GPU's writes show only once the kernel that reads them has ended.
    fn reserve_shared(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = 0;
        let flags = sys::hipDeviceMallocUncached;
        // SAFETY: the pointer is to a live integer.
        let status =
            self.run_aside(|api| Ok(unsafe { status!(api, hipExtMallocWithFlags(&mut address, bytes, flags)) }))?;
        allocated(self.api, "hipExtMallocWithFlags", status, address)
    }

    fn export(&self, address: u64) -> Option<Result<MemoryHandle>> {
        let mut handle = hipIpcMemHandle_t([0; _]);
        // SAFETY: the runtime checks the address, and the pointer is to a live handle.
        let exported = self.run_aside(|api| unsafe { call!(api, hipIpcGetMemHandle(&mut handle, address)) });
        Some(exported.map(|()| MemoryHandle(handle.0)))
    }

    fn import(&self, handle: MemoryHandle) -> Option<Result<(u64, usize)>> {
        let (handle, flags) = (hipIpcMemHandle_t(handle.0), sys::hipIpcMemLazyEnablePeerAccess);
        let (mut base, mut bytes) = (0, 0);
        // SAFETY: the runtime checks the handle, and the pointers are to live integers.
        Some(self.run_aside(|api| unsafe {
            let address: u64 = get!(api, hipIpcOpenMemHandle(_, handle, flags))?;
            call!(api, hipMemGetAddressRange(&mut base, &mut bytes, address))?;
            Ok((address, bytes - (address - base) as usize))
        }))
    }

    unsafe fn borrow_queue(&'static self, handle: usize) -> Option<Box<dyn Queue>> {
        Some(Box::new(queue::Stream { gpu: *self, handle: sys::Handle(handle), borrowed: true }))
    }
}

//! NVIDIA GPUs, through the CUDA driver API.

mod api;
mod queue;
mod room;

use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicU32;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};

use self::api::{Context, call, check, get, status};
pub(crate) use self::api::{device_count, version};
use self::room::Room;
use super::{Backend, Description, Opaque, Queue};
use crate::compile::{Compiled, Shape, Toolchain};
use crate::{Arch, Error, MemoryHandle, Result, Swizzle, TensorMap, TensorMapSpec, WaveOrder};

/// The first driver that can capture a PDL launch in a graph.
const OLDEST_PDL_VERSION: (i32, i32) = (12, 3);
/// Larger clusters need the kernel's consent.
const PORTABLE_CLUSTER: u32 = 8;
/// The driver packs smaller allocations together, and would export their neighbours with them.
const EXPORTED_BLOCK_BYTES: usize = 2 << 20;

struct Cuda {
    context: Context,
    pdl: bool,
    /// Whether shared memory is carved out of the L1 cache, as it is from Volta on.
    has_carveout: bool,
    sm_count: u32,
    /// The least shared memory with which two blocks do not fit on an SM.
    exclusive_shared_bytes: u32,
    /// Where the GPU stands in for another architecture, the SM of that one.
    room: Option<Room>,
}

/// A kernel in a module that is never unloaded.
struct Function {
    handle: sys::CUfunction,
    shape: Shape,
}

// SAFETY: any thread may launch a function.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

/// With `other`, the GPU stands in for that architecture.
pub(crate) fn open(ordinal: usize, other: Option<&'static Arch>) -> Result<(Box<dyn Backend>, Description)> {
    use CUdevice_attribute::*;

    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::NoDevice { ordinal, count });
    }
    // SAFETY: the driver is initialised.
    let device = unsafe { get!(cuDeviceGet(_, ordinal as i32)) }?;
    // SAFETY: as above.
    let attribute = |which| unsafe { get!(cuDeviceGetAttribute(_, which, device)) }.map(|value| value as u32);
    let mut name = [0u8; 256];
    // SAFETY: the length leaves the array's last zero in place.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)) }?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();

    let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let shared_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)? as usize;
    let own = Arch::of_nvidia_gpu(capability, shared_per_sm).ok_or_else(|| Error::Unsupported {
        device: format!("{name} (sm_{capability})"),
        what: "lowbit's kernels, which need sm_60 or newer".into(),
    })?;
    let own = crate::compile::within_reach(own);
    let arch = match other {
        None => own,
        Some(other) => Box::leak(Box::new(own.standing_in_for(other).ok_or_else(|| Error::Unsupported {
            device: format!("{name} ({})", own.name),
            what: format!("the instructions or the shared memory of {}", other.name),
        })?)),
    };
    let sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let (major, minor) = version()?;
    let release = Some(format!("CUDA {major}.{minor}"));
    let pdl = arch.pdl && (major, minor) >= OLDEST_PDL_VERSION;
    let reserved_bytes = attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?;
    let exclusive_shared_bytes = shared_per_sm as u32 / 2 - reserved_bytes + 1;
    let room = other.map(|_| Room { arch, real_shared_bytes: shared_per_sm as u32, reserved_bytes });
    let context = Context::retain(device)?;
    let has_carveout = capability >= 70;
    let cuda = Cuda { context, pdl, has_carveout, sm_count, exclusive_shared_bytes, room };
    Ok((
        Box::new(cuda),
        Description { name, release, arch, sm_count, toolchain: Some(Toolchain::Nvrtc), guard_bytes: 0 },
    ))
}

impl Backend for Cuda {
    fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live integers.
        self.context.run_aside(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok((free, total))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        match self.context.run_aside(|| unsafe { status!(cuMemAlloc_v2(&mut address, bytes)) })? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => check("cuMemAlloc", status).map(|()| Some(address)),
        }
    }

    unsafe fn release(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.run(|| unsafe { call!(cuMemFree_v2(address)) })
    }

    fn mapped_words(&self, count: usize) -> Result<(&'static [AtomicU32], u64)> {
        // SAFETY: the memory is page-aligned, large enough, zeroed before it is shared, and never freed.
        self.context.run_aside(|| unsafe {
            let host = get!(cuMemHostAlloc(_, count * size_of::<u32>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            host.cast::<u32>().write_bytes(0, count);
            Ok((slice::from_raw_parts(host.cast(), count), get!(cuMemHostGetDevicePointer_v2(_, host, 0))?))
        })
    }

    fn load(&self, entry: &str, compiled: &Compiled) -> Result<Box<Opaque>> {
        use CUfunction_attribute::*;

        let entry = CString::new(entry).unwrap_or_default();
        let shape = self.room.as_ref().map_or(compiled.shape, |room| room.padded(compiled.shape));
        // SAFETY: the image is a whole cubin, which the driver copies, and the name is a C string.
        self.context.run_aside(|| unsafe {
            let module = get!(cuModuleLoadData(_, compiled.binary().as_ptr().cast()))?;
            let handle = get!(cuModuleGetFunction(_, module, entry.as_ptr()))?;
            let set = |attribute, value: u32| call!(cuFuncSetAttribute(handle, attribute, value as i32));
            if self.has_carveout {
                set(
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shape.shared_bytes.max(self.exclusive_shared_bytes),
                )?;
                // Kernels can share an SM only if they split its cache and shared memory alike.
                set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            if shape.cluster > PORTABLE_CLUSTER {
                set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
            }
            Ok(Box::new(Function { handle, shape }) as _)
        })
    }

    fn queue(&'static self, _order: WaveOrder) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::Stream::new(self)?))
    }

    unsafe fn borrow_queue(&'static self, handle: usize) -> Option<Box<dyn Queue>> {
        Some(Box::new(queue::Stream::of(self, ptr::with_exposed_provenance_mut(handle), true)))
    }

    fn enter(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.context.run_aside(work)
    }

    fn enable_peer(&self, ordinal: usize) -> Result<bool> {
        // SAFETY: the driver is initialised, and checks the ordinal.
        let peer = Context::retain(unsafe { get!(cuDeviceGet(_, ordinal as i32)) }?)?;
        // SAFETY: the peer's context is retained for good.
        match self.context.run_aside(|| unsafe { status!(cuCtxEnablePeerAccess(peer.0, 0)) })? {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
            CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Ok(false),
            status => check("cuCtxEnablePeerAccess", status).map(|()| true),
        }
    }

    fn reserve_shared(&self, bytes: usize) -> Result<Option<u64>> {
        bytes.checked_next_multiple_of(EXPORTED_BLOCK_BYTES).map_or(Ok(None), |bytes| self.reserve(bytes))
    }

    fn export(&self, address: u64) -> Option<Result<MemoryHandle>> {
        // SAFETY: the driver checks the address.
        let handle = self.context.run_aside(|| unsafe { get!(cuIpcGetMemHandle(_, address)) });
        Some(handle.map(|handle| MemoryHandle(handle.reserved.map(|byte| byte as _))))
    }

    fn import(&self, handle: MemoryHandle) -> Option<Result<(u64, usize)>> {
        let handle = sys::CUipcMemHandle { reserved: handle.0.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let (mut base, mut bytes) = (0, 0);
        // SAFETY: the driver checks the handle, and the pointers are to live integers.
        Some(self.context.run_aside(|| unsafe {
            let address = get!(cuIpcOpenMemHandle_v2(_, handle, flags))?;
            call!(cuMemGetAddressRange_v2(&mut base, &mut bytes, address))?;
            Ok((address, bytes - (address - base) as usize))
        }))
    }

    fn tensor_map(&self, spec: &TensorMapSpec) -> Option<Result<TensorMap>> {
        use sys::CUtensorMapDataType::*;
        use sys::CUtensorMapSwizzle::*;

        let element = match spec.element_bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match spec.swizzle {
            Swizzle::None => CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes64 => CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let tile = [spec.tile[0], spec.tile[1], 1, 1, 1];
        let element_strides = [1; 5];
        // SAFETY: the spec was checked, so the arrays are as long as its rank needs. The address is only encoded.
        let map = self.context.run(|| unsafe {
            get!(cuTensorMapEncodeTiled(
                _,
                element,
                spec.dims.len() as u32,
                ptr::without_provenance_mut(spec.address as usize),
                spec.dims.as_ptr(),
                spec.stride_bytes.as_ptr(),
                tile.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        });
        Some(map.map(|map| TensorMap(map.opaque)))
    }
}

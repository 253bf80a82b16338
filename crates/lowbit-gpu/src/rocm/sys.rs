//! What lowbit uses of hip_runtime_api.h and hiprtc.h, under the headers' own names. ROCm 6 and 7 agree on all of it.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_float, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use super::binding::{constants, functions};

pub(crate) type hipError_t = c_int;
pub(crate) type hiprtcResult = c_int;
pub(crate) type hipStreamCaptureMode = c_int;
pub(crate) type hipStreamCaptureStatus = c_int;
pub(crate) type hipDeviceptr_t = u64;
pub(crate) type hipStream_t = Handle;
pub(crate) type hipEvent_t = Handle;
pub(crate) type hipGraph_t = Handle;
pub(crate) type hipGraphExec_t = Handle;
pub(crate) type hipModule_t = Handle;
pub(crate) type hipFunction_t = Handle;
pub(crate) type hiprtcProgram = Handle;

/// A pointer to one of ROCm's objects, which belong to no thread.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Handle(pub usize);

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct hipIpcMemHandle_t(pub [u8; 64]);

functions! {
    /// libamdhip64.
    Runtime {
        hipRuntimeGetVersion(*mut c_int) -> hipError_t;
        hipGetErrorString(hipError_t) -> *const c_char;
        hipGetLastError() -> hipError_t;
        hipGetDeviceCount(*mut c_int) -> hipError_t;
        hipGetDevicePropertiesR0600(*mut hipDeviceProp_tR0600, c_int) -> hipError_t;
        hipGetDevice(*mut c_int) -> hipError_t;
        hipSetDevice(c_int) -> hipError_t;
        hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
        hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;

        hipMemGetInfo(*mut usize, *mut usize) -> hipError_t;
        hipMalloc(*mut hipDeviceptr_t, usize) -> hipError_t;
        hipExtMallocWithFlags(*mut hipDeviceptr_t, usize, c_uint) -> hipError_t;
        hipMemGetAddressRange(*mut hipDeviceptr_t, *mut usize, hipDeviceptr_t) -> hipError_t;
        hipIpcGetMemHandle(*mut hipIpcMemHandle_t, hipDeviceptr_t) -> hipError_t;
        hipIpcOpenMemHandle(*mut hipDeviceptr_t, hipIpcMemHandle_t, c_uint) -> hipError_t;
        hipFree(hipDeviceptr_t) -> hipError_t;
        hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipHostGetDevicePointer(*mut hipDeviceptr_t, *mut c_void, c_uint) -> hipError_t;
        hipMemcpyHtoDAsync(hipDeviceptr_t, *const c_void, usize, hipStream_t) -> hipError_t;
        hipMemcpyDtoHAsync(*mut c_void, hipDeviceptr_t, usize, hipStream_t) -> hipError_t;
        hipMemcpyDtoDAsync(hipDeviceptr_t, hipDeviceptr_t, usize, hipStream_t) -> hipError_t;
        hipMemsetD8Async(hipDeviceptr_t, c_uchar, usize, hipStream_t) -> hipError_t;

        hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
        hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
        hipModuleLaunchKernel(
            hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
            *mut *mut c_void, *mut *mut c_void
        ) -> hipError_t;

        hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
        hipStreamSynchronize(hipStream_t) -> hipError_t;
        hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
        hipStreamDestroy(hipStream_t) -> hipError_t;

        hipEventCreate(*mut hipEvent_t) -> hipError_t;
        hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
        hipEventQuery(hipEvent_t) -> hipError_t;
        hipEventSynchronize(hipEvent_t) -> hipError_t;
        hipEventElapsedTime(*mut c_float, hipEvent_t, hipEvent_t) -> hipError_t;
        hipEventDestroy(hipEvent_t) -> hipError_t;

        hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
        hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus) -> hipError_t;
        hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
        hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
        hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
        hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
        hipGraphDestroy(hipGraph_t) -> hipError_t;
        hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
    }
}

constants! {
    runtime_constants {
        hipSuccess: hipError_t = 0;
        hipErrorOutOfMemory: hipError_t = 2;
        hipErrorNoDevice: hipError_t = 100;
        hipErrorNotReady: hipError_t = 600;
        hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
        hipDeviceMallocUncached: c_uint = 3;
        hipIpcMemLazyEnablePeerAccess: c_uint = 1;
        hipStreamNonBlocking: c_uint = 1;
        hipHostMallocMapped: c_uint = 2;
        hipHostMallocCoherent: c_uint = 0x4000_0000;
        hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
        hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;
        HIP_LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
        HIP_LAUNCH_PARAM_BUFFER_SIZE: usize = 2;
        HIP_LAUNCH_PARAM_END: usize = 3;

        PROPERTIES_BYTES: usize = 1472 as "sizeof(hipDeviceProp_tR0600)";
        NAME_AT: usize = 0 as "__builtin_offsetof(hipDeviceProp_tR0600, name)";
        CU_COUNT_AT: usize = 388 as "__builtin_offsetof(hipDeviceProp_tR0600, multiProcessorCount)";
        INTEGRATED_AT: usize = 396 as "__builtin_offsetof(hipDeviceProp_tR0600, integrated)";
        TARGET_AT: usize = 1160 as "__builtin_offsetof(hipDeviceProp_tR0600, gcnArchName)";
    }
}

/// The symbols without this suffix keep ROCm 5's layout.
#[repr(C, align(8))]
pub(crate) struct hipDeviceProp_tR0600([u8; PROPERTIES_BYTES]);

impl Default for hipDeviceProp_tR0600 {
    fn default() -> Self {
        Self([0; _])
    }
}

impl hipDeviceProp_tR0600 {
    pub fn text(&self, at: usize) -> String {
        CStr::from_bytes_until_nul(&self.0[at..]).unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn int(&self, at: usize) -> c_int {
        c_int::from_ne_bytes(std::array::from_fn(|i| self.0[at + i]))
    }
}

functions! {
    /// libhiprtc.
    Compiler {
        hiprtcCreateProgram(
            *mut hiprtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
        ) -> hiprtcResult;
        hiprtcCompileProgram(hiprtcProgram, c_int, *const *const c_char) -> hiprtcResult;
        hiprtcGetProgramLogSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetProgramLog(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcGetCodeSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetCode(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcDestroyProgram(*mut hiprtcProgram) -> hiprtcResult;
    }
}

constants! {
    compiler_constants {
        HIPRTC_SUCCESS: hiprtcResult = 0;
    }
}

//! HIP's streams, events and graphs.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use parking_lot::Mutex;

use super::Function;
use super::api::{Api, HipGpu, call, get, status};
use crate::driver::{Command, Fence, Opaque, Queue, own};
use crate::rocm::sys::{self, hipEvent_t, hipGraphExec_t, hipStream_t};
use crate::{Error, Result};

pub(super) struct Stream {
    pub gpu: HipGpu,
    pub handle: hipStream_t,
    pub borrowed: bool,
}

struct Event {
    gpu: HipGpu,
    handle: hipEvent_t,
}

struct Graph {
    gpu: HipGpu,
    handle: hipGraphExec_t,
    /// The end of the latest replay, which each replay and the graph's destruction wait for: CUDA promises that order,
    /// and HIP does not. The lock also keeps the graph to one thread at a time.
    replayed: Mutex<Option<Box<dyn Fence>>>,
}

impl Stream {
    pub fn new(gpu: HipGpu) -> Result<Self> {
        // SAFETY: this has no preconditions.
        let handle = gpu.run(|api| unsafe { get!(api, hipStreamCreateWithFlags(_, sys::hipStreamNonBlocking)) })?;
        Ok(Self { gpu, handle, borrowed: false })
    }

    /// # Safety
    /// `args` are right for the kernel and this grid.
    unsafe fn launch(&self, api: Api, function: &Function, blocks: u32, args: &[MaybeUninit<u8>]) -> Result<()> {
        let threads = function.shape.threads;
        let shared = function.shape.shared_bytes;
        let mut size = args.len();
        if blocks.checked_mul(threads).is_none() {
            let what = format!("{blocks} blocks of {threads} threads: a launch has fewer than 2^32 threads");
            return Err(Error::Unsupported { device: format!("hip:{}", self.gpu.ordinal), what });
        }
        let mut extra: [*mut c_void; 5] = [
            ptr::without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_POINTER),
            args.as_ptr().cast_mut().cast(),
            ptr::without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_SIZE),
            (&raw mut size).cast(),
            ptr::without_provenance_mut(sys::HIP_LAUNCH_PARAM_END),
        ];
        let kernel = function.handle;
        let stream = self.handle;
        let params = ptr::null_mut();
        let extra = extra.as_mut_ptr();
        // SAFETY: the caller's promise. The runtime copies the arguments before it returns.
        unsafe { call!(api, hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, shared, stream, params, extra)) }
    }
}

impl Queue for Stream {
    unsafe fn upload(&self, from: &[u8], to: u64) -> Result<()> {
        let source = from.as_ptr().cast();
        let bytes = from.len();
        // SAFETY: the caller's promise, and `from` is borrowed until the copy has ended.
        self.gpu.run(|api| unsafe { call!(api, hipMemcpyHtoDAsync(to, source, bytes, self.handle)) })?;
        self.synchronize()
    }

    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result<()> {
        let target = to.as_mut_ptr().cast();
        let bytes = to.len();
        // SAFETY: the caller's promise, and `to` is borrowed until the copy has ended.
        self.gpu.run(|api| unsafe { call!(api, hipMemcpyDtoHAsync(target, from, bytes, self.handle)) })?;
        self.synchronize()
    }

    unsafe fn submit(&self, command: Command<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.run(|api| unsafe {
            match command {
                Command::Copy { from, to, bytes } => call!(api, hipMemcpyDtoDAsync(to, from, bytes, self.handle)),
                Command::Fill { to, bytes, value } => call!(api, hipMemsetD8Async(to, value, bytes, self.handle)),
                Command::Launch { function, blocks, args, .. } => self.launch(api, own(function), blocks, args),
            }
        })
    }

    unsafe fn replay(&self, graph: &Opaque) -> Result<()> {
        let graph = own::<Graph>(graph);
        let mut replayed = graph.replayed.lock();
        if let Some(fence) = &*replayed {
            self.wait(&**fence)?;
        }
        // SAFETY: the caller's promise.
        self.gpu.run(|api| unsafe { call!(api, hipGraphLaunch(graph.handle, self.handle)) })?;
        *replayed = Some(self.record()?);
        Ok(())
    }

    fn handle(&self) -> Option<usize> {
        Some(self.handle.0)
    }

    fn is_captured_by_owner(&self) -> Result<bool> {
        let mut status = sys::hipStreamCaptureStatusNone;
        // The default stream cannot be captured.
        if self.borrowed && self.handle.0 != 0 {
            // SAFETY: the stream and the status are live.
            self.gpu.run(|api| unsafe { call!(api, hipStreamIsCapturing(self.handle, &mut status)) })?;
        }
        Ok(status != sys::hipStreamCaptureStatusNone)
    }

    fn begin_capture(&self) -> Result<()> {
        // The other modes forbid allocating memory until the capture ends.
        let mode = sys::hipStreamCaptureModeRelaxed;
        // SAFETY: the stream is live.
        self.gpu.run(|api| unsafe { call!(api, hipStreamBeginCapture(self.handle, mode)) })
    }

    fn end_capture(&self) -> Result<Box<Opaque>> {
        // SAFETY: the stream is live, and an executable graph does not need the graph that it was made from.
        self.gpu.run(|api| unsafe {
            let mut captured = Default::default();
            call!(api, hipStreamEndCapture(self.handle, &mut captured))?;
            let handle = get!(api, hipGraphInstantiateWithFlags(_, captured, 0));
            let graph = handle.map(|handle| Box::new(Graph { gpu: self.gpu, handle, replayed: Mutex::default() }) as _);
            call!(api, hipGraphDestroy(captured)).and(graph)
        })
    }

    fn record(&self) -> Result<Box<dyn Fence>> {
        // SAFETY: the stream and the new event are live.
        self.gpu.run(|api| unsafe {
            let event = Event { gpu: self.gpu, handle: get!(api, hipEventCreate(_))? };
            call!(api, hipEventRecord(event.handle, self.handle)).map(|()| Box::new(event) as _)
        })
    }

    fn wait(&self, fence: &dyn Fence) -> Result<()> {
        // SAFETY: both are live, and the event may be destroyed while the stream waits.
        self.gpu.run(|api| unsafe { call!(api, hipStreamWaitEvent(self.handle, own::<Event>(fence).handle, 0)) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.gpu.run(|api| unsafe { call!(api, hipStreamSynchronize(self.handle)) })
    }
}

impl Fence for Event {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.gpu.run_aside(|api| match unsafe { status!(api, hipEventQuery(self.handle)) } {
            sys::hipErrorNotReady => Ok(false),
            status => api.check("hipEventQuery", status).map(|()| true),
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.gpu.run_aside(|api| unsafe { call!(api, hipEventSynchronize(self.handle)) })
    }

    fn since(&self, earlier: &dyn Fence) -> Result<Duration> {
        let earlier = own::<Self>(earlier).handle;
        // SAFETY: both events are live.
        let millis: f32 = self.gpu.run(|api| unsafe { get!(api, hipEventElapsedTime(_, earlier, self.handle)) })?;
        Ok(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: this is the handle's last use; the runtime lets its work finish.
            self.gpu.destroy(|api| unsafe { call!(api, hipStreamDestroy(self.handle)) });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        self.gpu.destroy(|api| unsafe { call!(api, hipEventDestroy(self.handle)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.gpu.destroy(|api| {
            if let Some(fence) = self.replayed.get_mut() {
                fence.synchronize()?;
            }
            // SAFETY: this is the handle's last use, and its replays have ended.
            unsafe { call!(api, hipGraphExecDestroy(self.handle)) }
        });
    }
}

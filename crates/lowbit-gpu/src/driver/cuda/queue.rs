//! CUDA's streams, events and graphs.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cudarc::driver::sys::{self, CUlaunchAttributeID, CUresult};
use parking_lot::Mutex;

use super::api::{Context, call, check, get, status};
use super::{Cuda, Function};
use crate::compile::Shape;
use crate::driver::{Command, Fence, Opaque, Queue, own};
use crate::{Pdl, Result};

pub(super) struct Stream {
    cuda: &'static Cuda,
    handle: sys::CUstream,
    borrowed: bool,
    /// Whether the last launch spread a block to every SM.
    is_covered: AtomicBool,
}

struct Event {
    context: Context,
    handle: sys::CUevent,
}

struct Graph {
    context: Context,
    /// The driver does not guard a graph against use from two threads.
    handle: Mutex<sys::CUgraphExec>,
}

macro_rules! thread_safe {
    ($($type:ty),+) => {$(
        // SAFETY: the driver's handles belong to a context, not to a thread.
        unsafe impl Send for $type {}
        // SAFETY: the driver locks streams and events, and a graph has a lock of its own.
        unsafe impl Sync for $type {}
    )+};
}

thread_safe!(Stream, Event, Graph);

impl Stream {
    pub fn new(cuda: &'static Cuda) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current.
        let handle = cuda.context.run(|| unsafe { get!(cuStreamCreate(_, flags)) })?;
        Ok(Self::of(cuda, handle, false))
    }

    pub fn of(cuda: &'static Cuda, handle: sys::CUstream, borrowed: bool) -> Self {
        Self { cuda, handle, borrowed, is_covered: AtomicBool::new(false) }
    }

    /// The shared memory that a launch asks for.
    ///
    /// Blocks that start while an earlier kernel runs go wherever room comes free, so an SM can get two and another
    /// none. Asking for over half an SM prevents that. Where each SM holds a spread block there is no need, and the
    /// smaller block can start beside it.
    fn shared_bytes(&self, shape: Shape, blocks: u32) -> u32 {
        let spreads = shape.spreads && self.cuda.pdl && blocks <= self.cuda.sm_count;
        let was_covered = self.is_covered.swap(spreads && blocks == self.cuda.sm_count, Ordering::Relaxed);
        if spreads && !was_covered {
            shape.shared_bytes.max(self.cuda.exclusive_shared_bytes)
        } else {
            shape.shared_bytes
        }
    }

    /// # Safety
    /// The context is current, and `args` points to arguments that are right for the kernel and this grid.
    unsafe fn launch(&self, function: &Function, blocks: u32, args: *const u8, pdl: Pdl) -> Result<()> {
        use CUlaunchAttributeID::*;

        let shape = function.shape;
        let attribute =
            |id| sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } };
        let mut cluster = attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) = (shape.cluster, 1, 1);
        let mut dependent = attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        dependent.value.programmaticStreamSerializationAllowed = 1;

        let mut both = [cluster, dependent];
        let uses_pdl = self.cuda.pdl && pdl == Pdl::On;
        let attributes = match (shape.cluster > 1, uses_pdl) {
            (true, true) => &mut both[..],
            (true, false) => &mut both[..1],
            (false, true) => &mut both[1..],
            (false, false) => &mut [],
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes(shape, blocks),
            hStream: self.handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut params = [args.cast_mut().cast()];
        // SAFETY: the caller's promise. The kernel has one parameter, which the driver copies before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, function.handle, params.as_mut_ptr(), ptr::null_mut())) }
    }
}

/// Whether the driver knows this host memory, and so would read it after an asynchronous copy has returned.
fn is_pinned(bytes: &[u8]) -> Result<bool> {
    let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut memory_type = 0u32;
    let mut result = (&raw mut memory_type).cast();
    // SAFETY: one attribute is asked for, and it is an unsigned integer. Unknown memory gives zero.
    unsafe { call!(cuPointerGetAttributes(1, &mut attribute, &mut result, bytes.as_ptr() as u64)) }?;
    Ok(memory_type != 0)
}

impl Queue for Stream {
    unsafe fn upload(&self, from: &[u8], to: u64) -> Result<()> {
        self.cuda.context.run(|| {
            let pinned = is_pinned(from)?;
            // SAFETY: the caller's promise. The driver stages pageable memory before it returns.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle)) }?;
            if pinned { self.synchronize() } else { Ok(()) }
        })
    }

    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result<()> {
        self.cuda.context.run(|| {
            // SAFETY: the caller's promise, and `to` is borrowed until the copy has ended.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle)) }?;
            self.synchronize()
        })
    }

    unsafe fn submit(&self, command: Command<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.cuda.context.run(|| unsafe {
            match command {
                Command::Copy { from, to, bytes } => call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle)),
                Command::Fill { to, bytes, value } => call!(cuMemsetD8Async(to, value, bytes, self.handle)),
                Command::Launch { function, blocks, args, pdl } => {
                    self.launch(own(function), blocks, args.as_ptr().cast(), pdl)
                }
            }
        })
    }

    unsafe fn replay(&self, graph: &Opaque) -> Result<()> {
        let graph = own::<Graph>(graph).handle.lock();
        // SAFETY: the caller's promise.
        self.cuda.context.run(|| unsafe { call!(cuGraphLaunch(*graph, self.handle)) })
    }

    fn handle(&self) -> Option<usize> {
        Some(self.handle.expose_provenance())
    }

    fn is_captured_by_owner(&self) -> Result<bool> {
        let idle = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = idle;
        if self.borrowed {
            // SAFETY: the stream and the status are live.
            self.cuda.context.run(|| unsafe { call!(cuStreamIsCapturing(self.handle, &mut status)) })?;
        }
        Ok(status != idle)
    }

    fn begin_capture(&self) -> Result<()> {
        // The other modes forbid allocating memory and loading kernels until the capture ends.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        self.cuda.context.run(|| unsafe { call!(cuStreamBeginCapture_v2(self.handle, mode)) })
    }

    fn end_capture(&self) -> Result<Box<Opaque>> {
        let context = self.cuda.context;
        // SAFETY: the stream is live, and an executable graph does not need the graph that it was made from.
        context.run(|| unsafe {
            let mut captured = ptr::null_mut();
            call!(cuStreamEndCapture(self.handle, &mut captured))?;
            let graph = get!(cuGraphInstantiateWithFlags(_, captured, 0));
            let graph = graph.map(|handle| Box::new(Graph { context, handle: Mutex::new(handle) }) as _);
            call!(cuGraphDestroy(captured)).and(graph)
        })
    }

    fn record(&self) -> Result<Box<dyn Fence>> {
        let context = self.cuda.context;
        // SAFETY: the stream and the new event are live.
        context.run(|| unsafe {
            let event = Event { context, handle: get!(cuEventCreate(_, 0))? };
            call!(cuEventRecord(event.handle, self.handle))?;
            Ok(Box::new(event) as _)
        })
    }

    fn wait(&self, fence: &dyn Fence) -> Result<()> {
        // SAFETY: both are live, and the event may be destroyed while the stream waits.
        self.cuda.context.run(|| unsafe { call!(cuStreamWaitEvent(self.handle, own::<Event>(fence).handle, 0)) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.cuda.context.run(|| unsafe { call!(cuStreamSynchronize(self.handle)) })
    }
}

impl Fence for Event {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match self.context.run_aside(|| unsafe { status!(cuEventQuery(self.handle)) })? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.context.run_aside(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }

    fn since(&self, earlier: &dyn Fence) -> Result<Duration> {
        let earlier = own::<Self>(earlier);
        // SAFETY: both events are live.
        let millis = self.context.run(|| unsafe { get!(cuEventElapsedTime(_, earlier.handle, self.handle)) })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: this is the handle's last use; the driver lets its work finish.
            self.cuda.context.destroy(|| unsafe { call!(cuStreamDestroy_v2(self.handle)) });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        self.context.destroy(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use; the driver lets a replay finish.
        self.context.destroy(|| unsafe { call!(cuGraphExecDestroy(*self.handle.get_mut())) });
    }
}

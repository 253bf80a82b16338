//! candle's memory and streams on CUDA.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaDevice, CudaStorage, Error, Result};

use crate::bridge::{Memory, each_type};

pub struct Borrowed {
    pub stream: lowbit::Stream,
    /// It is dropped after the borrower.
    owner: Arc<CudaStream>,
}

pub fn stream(device: &CudaDevice) -> Result<Rc<Borrowed>> {
    thread_local! {
        static KNOWN: RefCell<Vec<Rc<Borrowed>>> = const { RefCell::new(Vec::new()) };
    }
    let owner = device.cuda_stream();
    KNOWN.with_borrow_mut(|known| {
        if let Some(found) = known.iter().find(|known| Arc::ptr_eq(&known.owner, &owner)) {
            return Ok(found.clone());
        }
        let gpu = lowbit::Device::cuda(owner.context().ordinal()).map_err(Error::wrap)?;
        // SAFETY: candle works in the primary context, and `owner` keeps the stream. Its default stream is the
        // thread's own, and so is this.
        let stream = unsafe { gpu.borrow_stream(owner.cu_stream().expose_provenance()) }.map_err(Error::wrap)?;
        known.retain(|known| Arc::strong_count(&known.owner) > 1);
        known.push(Rc::new(Borrowed { stream, owner }));
        Ok(known[known.len() - 1].clone())
    })
}

/// Dropping the guard tells candle's other streams of the work so far.
pub fn read<'a>(storage: &'a CudaStorage, stream: &'a CudaStream) -> Result<(Memory, SyncOnDrop<'a>)> {
    each_type!(CudaStorageSlice, &storage.slice, |slice, dtype| {
        let len = slice.len();
        let (address, guard) = slice.device_ptr(stream);
        (Memory { address: address as usize, len, dtype }, guard)
    })
}

pub fn write<'a>(storage: &'a mut CudaStorage, stream: &'a CudaStream) -> Result<(Memory, SyncOnDrop<'a>)> {
    each_type!(CudaStorageSlice, &mut storage.slice, |slice, dtype| {
        let len = slice.len();
        let (address, guard) = slice.device_ptr_mut(stream);
        (Memory { address: address as usize, len, dtype }, guard)
    })
}

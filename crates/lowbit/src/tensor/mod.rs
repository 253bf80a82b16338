//! Tensors and views of them.

pub(crate) mod codec;
mod dtype;
mod foreign;
pub(crate) mod host_bytes;
mod layout;
mod transfer;
mod view;

use std::fmt;

pub use dtype::{DType, Element};
pub(crate) use dtype::{Float, with_float};
pub use foreign::Foreign;
use layout::Layout;
pub(crate) use layout::MAX_RANK;
use lowbit_gpu::Buffer;
use view::{Memory, layout_of};
pub use view::{View, ViewMut};

use self::host_bytes::HostBytes;
use crate::stream::Queue;
use crate::{Device, Result, Stream};

/// A contiguous array on a device, which owns its memory. Parts and other orders of it are [`View`]s.
pub struct Tensor {
    storage: Storage,
    dtype: DType,
    layout: Layout,
}

enum Storage {
    Host(HostBytes),
    Gpu(Buffer),
}

impl Tensor {
    /// A tensor of zeros on the stream's device.
    pub fn zeros(stream: &Stream, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = Layout::contiguous("zeros", shape.as_ref())?;
        let bytes = layout.count() * dtype.size();
        let storage = match &stream.queue {
            Queue::Cpu(_) => Storage::Host(HostBytes::zeros(bytes)?),
            Queue::Gpu(stream) => {
                let buffer = stream.alloc(bytes)?;
                stream.fill(&buffer, 0, bytes, 0)?;
                Storage::Gpu(buffer)
            }
        };
        Ok(Self { storage, dtype, layout })
    }

    /// A copy of `values`, which are in row-major order, on the stream's device.
    pub fn from_slice<T: Element>(stream: &Stream, values: &[T], shape: impl AsRef<[usize]>) -> Result<Self> {
        layout_of("from_slice", values.len(), shape.as_ref())?;
        let mut tensor = Self::zeros(stream, T::DTYPE, shape)?;
        tensor.view_mut().copy_from_slice(stream, values)?;
        Ok(tensor)
    }

    /// Like [`from_slice`](Self::from_slice), rounding or encoding to any type whose values f32 holds.
    pub fn from_f32(stream: &Stream, dtype: DType, values: &[f32], shape: impl AsRef<[usize]>) -> Result<Self> {
        layout_of("from_f32", values.len() / dtype.block_len(), shape.as_ref())?;
        let mut tensor = Self::zeros(stream, dtype, shape)?;
        tensor.view_mut().copy_from_f32(stream, values)?;
        Ok(tensor)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, slowest first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.view().device()
    }

    /// All of it, to read.
    pub fn view(&self) -> View<'_> {
        let memory = match &self.storage {
            Storage::Host(bytes) => Memory::Host(&**bytes),
            Storage::Gpu(buffer) => Memory::Gpu(buffer),
        };
        View { memory, dtype: self.dtype, layout: self.layout }
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let memory = match &mut self.storage {
            Storage::Host(bytes) => Memory::Host(&mut **bytes),
            Storage::Gpu(buffer) => Memory::Gpu(buffer),
        };
        ViewMut { memory, dtype: self.dtype, layout: self.layout }
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.view().fmt(f)
    }
}

//! Arrays that another library owns.

use std::ptr::{self, NonNull};
use std::{fmt, slice};

use lowbit_gpu::Buffer;

use super::{DType, Layout, Memory, View, ViewMut};
use crate::error::require;
use crate::{Device, Result};

const OP: &str = "foreign";

/// Another library's array on any device, which ops use in place. Dropping it frees nothing.
///
/// ```
/// use lowbit::{DType, Device, Foreign};
///
/// let (stream, values) = (Device::cpu().stream()?, [1f32, 2.0, 3.0, 4.0]);
/// let address = values.as_ptr().expose_provenance();
/// // SAFETY: `values` outlives it, and is only read.
/// let columns = unsafe { Foreign::new(stream.device(), address, DType::F32, &[2, 2], &[1, 2]) }?;
/// assert_eq!(columns.view().to_vec::<f32>(&stream)?, [1.0, 3.0, 2.0, 4.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct Foreign {
    /// `None` on the host.
    buffer: Option<Buffer>,
    address: usize,
    dtype: DType,
    layout: Layout,
}

impl Foreign {
    /// Wraps the array whose first element is at `address`. Strides count elements, and the address is aligned to one.
    ///
    /// # Safety
    /// The memory from the first element to the last is `device`'s, and initialised. It stays valid until this value
    /// is dropped and the work on it, in graphs too, has ended. Meanwhile nothing else writes it, and if
    /// [`view_mut`](Self::view_mut) is called, it is writable and nothing else reads it. On a GPU, work that is ordered
    /// before or after the ops does not count.
    pub unsafe fn new(
        device: &Device,
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::strided(OP, shape, strides)?;
        let bytes = layout.span().end * dtype.size();
        // Libraries give an empty array any address, or none.
        let address = if bytes == 0 { NonNull::<u128>::dangling().addr().get() } else { address };
        // A block begins with an f16.
        let alignment = if dtype.block_len() > 1 { 2 } else { dtype.size() };
        let is_valid = address != 0 && address.is_multiple_of(alignment) && address.checked_add(bytes).is_some();
        require!(is_valid, Argument, OP, "an array of {dtype} cannot be at the address {address:#x}");
        // SAFETY: the caller's promise.
        let buffer = device.0.as_ref().map(|gpu| unsafe { Buffer::borrowed(gpu, address as u64, bytes) });
        Ok(Self { buffer, address, dtype, layout })
    }

    /// All of it, to read.
    pub fn view(&self) -> View<'_> {
        let (first, len) = self.host_bytes();
        let memory = match &self.buffer {
            // SAFETY: the promise made to `new`, which checked the address.
            None => Memory::Host(unsafe { slice::from_raw_parts(first, len) }),
            Some(buffer) => Memory::Gpu(buffer),
        };
        View { memory, dtype: self.dtype, layout: self.layout }
    }

    /// All of it, to write. It refuses strides under which elements could share memory.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        let shape = self.layout.shape();
        let strides = self.layout.strides();
        require!(self.layout.is_disjoint(), Shape, OP, "an output of {shape:?} overlaps itself at strides {strides:?}");
        let (first, len) = self.host_bytes();
        let memory = match &self.buffer {
            // SAFETY: the promise made to `new`, which checked the address.
            None => Memory::Host(unsafe { slice::from_raw_parts_mut(first, len) }),
            Some(buffer) => Memory::Gpu(buffer),
        };
        Ok(ViewMut { memory, dtype: self.dtype, layout: self.layout })
    }

    fn host_bytes(&self) -> (*mut u8, usize) {
        (ptr::with_exposed_provenance_mut(self.address), self.layout.span().end * self.dtype.size())
    }
}

impl<'a> From<&'a Foreign> for View<'a> {
    fn from(array: &'a Foreign) -> Self {
        array.view()
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.view().fmt(f)
    }
}

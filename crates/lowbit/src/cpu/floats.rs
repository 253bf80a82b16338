//! A view's elements as f32, whatever their type, for the tasks of an op.

use std::marker::PhantomData;
use std::ptr::NonNull;

use half::slice::HalfFloatSliceExt;

use crate::tensor::{Float, codec, with_float};
use crate::{DType, View, ViewMut, f16};

/// Reads a view on the host. Positions count elements from the view's first, as its strides do.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    elements: Elements,
    borrow: PhantomData<&'a [u8]>,
}

/// Writes a view on the host from several threads.
pub(crate) struct Writer<'a> {
    elements: Elements,
    borrow: PhantomData<&'a mut [u8]>,
}

/// The memory of a view, which is aligned for its type. An element of a block type holds several values.
#[derive(Clone, Copy)]
struct Elements {
    bytes: NonNull<[u8]>,
    dtype: DType,
}

// SAFETY: it stands for a `&[u8]`, or for a `&mut [u8]` whose users promise that threads touch different elements.
unsafe impl Sync for Elements {}

impl<'a> Reader<'a> {
    pub fn new(view: &View<'a>) -> Self {
        Self { elements: Elements { bytes: view.host_bytes().into(), dtype: view.dtype() }, borrow: PhantomData }
    }

    /// Fills `out` from the elements at `start`, `start + stride` and so on.
    pub fn read(&self, start: usize, stride: usize, out: &mut [f32]) {
        // SAFETY: the memory is borrowed, so nothing writes it.
        unsafe { self.elements.read(start, stride, out) }
    }

    /// The elements themselves, if they are f32.
    pub fn as_f32(&self) -> Option<&'a [f32]> {
        // SAFETY: as for `read`.
        (self.elements.dtype == DType::F32).then(|| bytemuck::cast_slice(unsafe { self.elements.bytes.as_ref() }))
    }
}

impl<'a> Writer<'a> {
    pub fn new(view: &'a mut ViewMut) -> Self {
        Self { elements: Elements { dtype: view.dtype(), bytes: view.host_bytes().into() }, borrow: PhantomData }
    }

    /// Like [`Reader::read`].
    ///
    /// # Safety
    /// No other thread may write those elements meanwhile.
    pub unsafe fn read(&self, start: usize, stride: usize, out: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.elements.read(start, stride, out) }
    }

    /// Rounds `values` into the elements at `start`, `start + stride` and so on.
    ///
    /// # Safety
    /// No other thread may touch those elements meanwhile. Different indices of a view never share an element.
    #[inline(always)]
    pub unsafe fn write(&self, start: usize, stride: usize, values: &[f32]) {
        // SAFETY: the elements are of the type that they are taken as, and ours by the caller's promise.
        unsafe {
            match (self.elements.dtype, stride) {
                (DType::F32, 1) => self.elements.stretch(start, values.len()).as_mut().copy_from_slice(values),
                _ => self.round(start, stride, values),
            }
        }
    }

    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn round(&self, start: usize, stride: usize, values: &[f32]) {
        let elements = self.elements;
        let dtype = self.elements.dtype;
        let len = values.len();
        // SAFETY: as in `write`.
        unsafe {
            match (dtype, stride) {
                (DType::F16, 1) => elements.stretch::<f16>(start, len).as_mut().convert_from_f32_slice(values),
                _ if dtype.is_float() => with_float!(dtype, T => if stride == 1 {
                    let out = elements.stretch::<T>(start, len).as_mut();
                    out.iter_mut().zip(values).for_each(|(out, &value)| *out = Float::from_f32(value));
                } else {
                    for (i, &value) in values.iter().enumerate() {
                        elements.stretch::<T>(start + i * stride, 1).as_mut()[0] = Float::from_f32(value);
                    }
                }),
                _ => values.chunks(dtype.block_len()).enumerate().for_each(|(i, values)| {
                    codec::encode(dtype, values, elements.bytes_of(start + i * stride).as_mut());
                }),
            }
        }
    }
}

impl Elements {
    /// Panics unless `len` values of `T` from number `start` on lie within the memory.
    #[inline(always)]
    fn stretch<T>(self, start: usize, len: usize) -> NonNull<[T]> {
        let start = if len == 0 { 0 } else { start };
        assert!(start.saturating_add(len) <= self.bytes.len() / size_of::<T>(), "an access past the end of a view");
        // SAFETY: it is in bounds, as just checked.
        NonNull::slice_from_raw_parts(unsafe { self.bytes.cast::<T>().add(start) }, len)
    }

    fn bytes_of(self, element: usize) -> NonNull<[u8]> {
        self.stretch(element * self.dtype.size(), self.dtype.size())
    }

    /// # Safety
    /// Nothing may write the elements that are read meanwhile.
    unsafe fn read(self, start: usize, stride: usize, out: &mut [f32]) {
        let dtype = self.dtype;
        let len = out.len();
        // SAFETY: the elements are of the type that they are taken as, and stay as they are by the caller's promise.
        unsafe {
            match (dtype, stride) {
                // Only whole slices reach the processor's conversions.
                (DType::F16, 1) => self.stretch::<f16>(start, len).as_ref().convert_to_f32_slice(out),
                (DType::F32, 1) => out.copy_from_slice(self.stretch(start, len).as_ref()),
                _ if dtype.is_float() => with_float!(dtype, T => if stride == 1 {
                    let elements = self.stretch::<T>(start, len).as_ref();
                    out.iter_mut().zip(elements).for_each(|(out, &element)| *out = Float::to_f32(element));
                } else {
                    for (i, out) in out.iter_mut().enumerate() {
                        *out = Float::to_f32(self.stretch::<T>(start + i * stride, 1).as_ref()[0]);
                    }
                }),
                _ => out.chunks_mut(dtype.block_len()).enumerate().for_each(|(i, out)| {
                    codec::decode(dtype, self.bytes_of(start + i * stride).as_ref(), out);
                }),
            }
        }
    }
}

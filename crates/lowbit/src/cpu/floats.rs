//! A view's elements as f32, whatever their type, for the tasks of an op.

use std::marker::PhantomData;
use std::ptr::NonNull;

use half::slice::HalfFloatSliceExt;

use crate::tensor::{Float, with_float};
use crate::{DType, View, ViewMut, f16};

/// Reads a float view on the host. Positions count elements from the view's first, as its strides do.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

/// Writes a float view on the host from several threads.
pub(crate) struct Writer<'a> {
    bytes: NonNull<[u8]>,
    dtype: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]`, and callers of `write` promise that threads touch different elements.
unsafe impl Sync for Writer<'_> {}

impl<'a> Reader<'a> {
    pub fn new(view: &View<'a>) -> Self {
        Self { bytes: with_float!(view.dtype(), T => bytemuck::cast_slice(view.host::<T>())), dtype: view.dtype() }
    }

    /// Fills `out` from the elements at `start`, `start + stride` and so on.
    #[inline(always)]
    pub fn read(&self, start: usize, stride: usize, out: &mut [f32]) {
        if stride == 1 && self.dtype == DType::F16 {
            // Only whole slices reach the processor's conversions.
            return bytemuck::cast_slice::<_, f16>(self.bytes)[start..][..out.len()].convert_to_f32_slice(out);
        }
        with_float!(self.dtype, T => {
            let elements = &bytemuck::cast_slice::<_, T>(self.bytes)[start..];
            if stride == 1 {
                elements[..out.len()].iter().zip(out).for_each(|(&element, out)| *out = Float::to_f32(element));
            } else {
                out.iter_mut().enumerate().for_each(|(i, out)| *out = Float::to_f32(elements[i * stride]));
            }
        })
    }
}

impl<'a> Writer<'a> {
    pub fn new(view: &'a mut ViewMut) -> Self {
        let dtype = view.dtype();
        let bytes: &mut [u8] = with_float!(dtype, T => bytemuck::cast_slice_mut(view.host::<T>()));
        Self { bytes: bytes.into(), dtype, borrow: PhantomData }
    }

    /// Rounds `values` into the elements at `start`, `start + stride` and so on.
    ///
    /// # Safety
    /// No other thread may touch those elements meanwhile. Different indices of a view never share an element.
    #[inline(always)]
    pub unsafe fn write(&self, start: usize, stride: usize, values: &[f32]) {
        let Some(last) = values.len().checked_sub(1) else { return };
        let end = last.saturating_mul(stride).saturating_add(start);
        assert!(end < self.bytes.len() / self.dtype.size(), "a write past the end of a view");
        if stride == 1 && self.dtype == DType::F16 {
            // SAFETY: the elements are of this type, in bounds as just checked, and ours by the caller's promise.
            let out = unsafe { NonNull::slice_from_raw_parts(self.bytes.cast::<f16>().add(start), last + 1).as_mut() };
            return out.convert_from_f32_slice(values);
        }
        with_float!(self.dtype, T => {
            // SAFETY: as above.
            let put = |at: usize, value| unsafe { self.bytes.cast::<T>().add(start + at).write(Float::from_f32(value)) };
            if stride == 1 {
                values.iter().enumerate().for_each(|(i, &value)| put(i, value));
            } else {
                values.iter().enumerate().for_each(|(i, &value)| put(i * stride, value));
            }
        })
    }
}

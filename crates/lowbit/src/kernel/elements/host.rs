//! A view's elements on the CPU, converted to and from the type that an op computes in.

use std::marker::PhantomData;
use std::slice;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;

use super::walk::Walk;
use crate::cpu::Cpu;
use crate::tensor::codec::{fp8_code, fp8_value};
use crate::{DType, Element, View, ViewMut, f16};

/// Elements at a time: few enough that several operands stay in the first cache.
pub(crate) const PIECE: usize = 512;
/// Fewer elements are not worth handing to another thread.
pub(crate) const TASK: usize = 32 * PIECE;

/// f32, f64 or i64. The conversions are Rust's casts.
pub(crate) trait Compute: Element + PartialOrd + Default {
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    fn to_i64(self) -> i64;
    #[inline]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
    /// Integers wrap.
    fn plus(self, other: Self) -> Self;
}

macro_rules! casts {
    ($($type:ident: $from:ident, $to:ident;)*) => {$(
        #[inline]
        fn $from(value: $type) -> Self {
            value as Self
        }
        #[inline]
        fn $to(self) -> $type {
            self as $type
        }
    )*};
}

macro_rules! computes {
    ($($type:ty: $plus:expr),*) => {$(
        impl Compute for $type {
            casts!(f32: from_f32, to_f32; f64: from_f64, to_f64; i64: from_i64, to_i64;);
            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}
computes!(f32: std::ops::Add::add, f64: std::ops::Add::add, i64: i64::wrapping_add);

/// Calls a function that is generic over [`Compute`], for a result of `compute_type`.
macro_rules! in_compute_type {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F32 => $function::<f32>($($argument),*),
            $crate::DType::F64 => $function::<f64>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}
pub(crate) use in_compute_type;

/// Calls `work` with the first index and the length of each piece of `0..count`, on the stream's threads.
pub(crate) fn in_pieces(cpu: &Cpu, count: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    let share = cpu.share(count, TASK).next_multiple_of(PIECE);
    cpu.run(count.div_ceil(share), |task| {
        let end = count.min((task + 1) * share);
        (task * share..end).step_by(PIECE).for_each(|first| work(first, PIECE.min(end - first)));
    });
}

/// Rounds to nearest even. Unlike `bf16::from_f32` it has no branch, so a loop over it becomes vector code.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) };
    (rounded >> 16) as u16
}

/// The memory of a view of numbers. Positions count elements from its first, as its strides do.
#[derive(Clone, Copy)]
pub(crate) struct Elements<'a> {
    start: *mut u8,
    len: usize,
    dtype: DType,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a borrowed slice, and callers of `write` promise that threads touch different elements.
unsafe impl Sync for Elements<'_> {}

impl<'a> Elements<'a> {
    pub fn input(view: View<'a>) -> Self {
        let bytes = view.host_bytes();
        let dtype = view.dtype();
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() / dtype.size(), dtype, borrow: PhantomData }
    }

    pub fn output(view: &'a mut ViewMut) -> Self {
        let dtype = view.dtype();
        let bytes = view.host_bytes();
        Self { start: bytes.as_mut_ptr(), len: bytes.len() / dtype.size(), dtype, borrow: PhantomData }
    }

    /// The first of `count` elements, which must all be in the view.
    #[inline]
    fn first<T>(&self, at: usize, step: usize, count: usize) -> *mut T {
        assert!((count - 1).saturating_mul(step).saturating_add(at) < self.len && size_of::<T>() == self.dtype.size());
        self.start.cast::<T>().wrapping_add(at)
    }

    #[inline(always)]
    fn read_as<T: Copy, C: Copy>(&self, at: usize, step: usize, values: &mut [C], convert: impl Fn(T) -> C) {
        let first = self.first::<T>(at, step, values.len());
        // SAFETY: `first` checked the bounds, a view is aligned, and `write`'s callers keep off these elements.
        let get = |offset: usize| convert(unsafe { first.add(offset).read() });
        match step {
            0 => values.fill(get(0)),
            1 => values.iter_mut().enumerate().for_each(|(i, value)| *value = get(i)),
            _ => values.iter_mut().enumerate().for_each(|(i, value)| *value = get(i * step)),
        }
    }

    /// Fills `values` from the elements at `at`, `at + step` and so on.
    pub fn read<C: Compute>(&self, at: usize, step: usize, values: &mut [C]) {
        match self.dtype {
            _ if values.is_empty() => {}
            // Only whole slices reach the processor's conversions.
            DType::F16 if step == 1 && C::DTYPE != DType::I64 => {
                // SAFETY: as in `read_as`.
                let halves: &[f16] = unsafe { slice::from_raw_parts(self.first(at, 1, values.len()), values.len()) };
                match C::DTYPE {
                    DType::F32 => halves.convert_to_f32_slice(cast_slice_mut(values)),
                    _ => halves.convert_to_f64_slice(cast_slice_mut(values)),
                }
            }
            DType::F64 => self.read_as(at, step, values, C::from_f64),
            DType::F32 => self.read_as(at, step, values, C::from_f32),
            DType::F16 => self.read_as(at, step, values, |x: f16| C::from_f32(x.to_f32())),
            DType::Bf16 => self.read_as(at, step, values, |x: u16| C::from_f32(f32::from_bits(u32::from(x) << 16))),
            DType::Fp8 => self.read_as(at, step, values, |x| C::from_f32(fp8_value(x))),
            DType::U8 => self.read_as(at, step, values, |x: u8| C::from_i64(x.into())),
            DType::U32 => self.read_as(at, step, values, |x: u32| C::from_i64(x.into())),
            DType::I16 => self.read_as(at, step, values, |x: i16| C::from_i64(x.into())),
            DType::I32 => self.read_as(at, step, values, |x: i32| C::from_i64(x.into())),
            DType::I64 => self.read_as(at, step, values, C::from_i64),
            DType::Q8_0 | DType::Q4_0 => unreachable!("a block is no number"),
        }
    }

    pub fn get<C: Compute>(&self, at: usize) -> C {
        let mut value = [C::default()];
        self.read(at, 0, &mut value);
        value[0]
    }

    /// Fills `values` from the element of a walk with the number `first` onwards.
    pub fn read_along<C: Compute>(&self, walk: &Walk<1>, first: usize, values: &mut [C]) {
        walk.runs(first..first + values.len())
            .for_each(|([at], part)| self.read(at, walk.steps()[0], &mut values[part]));
    }

    #[inline(always)]
    unsafe fn write_as<T, C: Copy>(&self, at: usize, step: usize, values: &[C], convert: impl Fn(C) -> T) {
        let first = self.first::<T>(at, step, values.len());
        // SAFETY: `first` checked the bounds, a view is aligned, and the rest is the promise of `write`'s caller.
        let put = |offset: usize, value| unsafe { first.add(offset).write(convert(value)) };
        match step {
            1 => values.iter().enumerate().for_each(|(i, &value)| put(i, value)),
            _ => values.iter().enumerate().for_each(|(i, &value)| put(i * step, value)),
        }
    }

    /// Converts `values` into the elements at `at`, `at + step` and so on.
    ///
    /// # Safety
    /// This is an [`output`](Self::output), and no other thread touches those elements meanwhile. Different indices of
    /// an output never share an element.
    pub unsafe fn write<C: Compute>(&self, at: usize, step: usize, values: &[C]) {
        // SAFETY: the caller's promise, and `first` checks the slice's bounds.
        unsafe {
            match self.dtype {
                _ if values.is_empty() => {}
                DType::F16 if step == 1 && C::DTYPE == DType::F32 => {
                    slice::from_raw_parts_mut(self.first::<f16>(at, 1, values.len()), values.len())
                        .convert_from_f32_slice(cast_slice(values));
                }
                DType::F64 => self.write_as(at, step, values, C::to_f64),
                DType::F32 => self.write_as(at, step, values, C::to_f32),
                DType::F16 => self.write_as(at, step, values, |x| f16::from_f32(x.to_f32())),
                DType::Bf16 => self.write_as(at, step, values, |x| bf16_bits(x.to_f32())),
                DType::Fp8 => self.write_as(at, step, values, |x| fp8_code(x.to_f32())),
                DType::U8 => self.write_as(at, step, values, |x| x.to_i64() as u8),
                DType::I16 => self.write_as(at, step, values, |x| x.to_i64() as i16),
                DType::U32 | DType::I32 => self.write_as(at, step, values, |x| x.to_i64() as i32),
                DType::I64 => self.write_as(at, step, values, C::to_i64),
                DType::Q8_0 | DType::Q4_0 => unreachable!("a block is no number"),
            }
        }
    }

    /// The converse of [`read_along`](Self::read_along).
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    pub unsafe fn write_along<C: Compute>(&self, walk: &Walk<1>, first: usize, values: &[C]) {
        for ([at], part) in walk.runs(first..first + values.len()) {
            // SAFETY: the caller's promise.
            unsafe { self.write(at, walk.steps()[0], &values[part]) };
        }
    }
}

//! A view as a kernel's argument. strided.cuh reads and writes through it.

use lowbit_gpu::{In, Out, Param, Stream, kernel_args};

use super::VECTOR_BYTES;
use crate::{DType, View, ViewMut};

/// The values that a thread moves at once.
pub(crate) const CHUNK: usize = 8;

kernel_args! {
    pub(crate) struct Strided {
        data: In,
        /// Of the dimensions before the last, in bytes.
        strides: [u64; 3],
        step: u64,
        element: u32,
        /// Whether rows are contiguous and start on multiples of 16 bytes.
        aligned: u32,
    }
}

impl Strided {
    pub const ABSENT: Self = Self { data: In::NULL, strides: [0; 3], step: 0, element: 0, aligned: 0 };

    pub fn input(stream: &Stream, view: View) -> Self {
        Self::new(view.input(stream), view)
    }

    pub fn optional(stream: &Stream, view: Option<View>) -> Self {
        view.map_or(Self::ABSENT, |view| Self::input(stream, view))
    }

    pub fn output(stream: &Stream, view: &ViewMut) -> Self {
        Self::new(view.output(stream).into(), view.view())
    }

    /// Scratch memory as contiguous f32 of four dimensions, of which these are the last three.
    pub fn packed_f32(data: Out, [j, k, len]: [usize; 3]) -> Self {
        let strides = [j * k * len, k * len, len].map(|stride| (stride * size_of::<f32>()) as u64);
        Self { data: data.into(), strides, step: 1, ..Self::ABSENT }
    }

    /// The type of the operands that are present, if they have one and are all aligned.
    pub fn common_type(operands: &[Self]) -> Option<Param> {
        let mut present = operands.iter().filter(|operand| operand.data != In::NULL).peekable();
        let element = present.peek().map_or(0, |operand| operand.element);
        let alike = present.all(|operand| operand.element == element && operand.aligned != 0);
        alike.then(|| DType::ALL[element as usize].into())
    }

    /// The view has one to four dimensions.
    fn new(data: In, view: View) -> Self {
        let (&step, leading) = view.strides().split_last().expect("the view has rows");
        let mut strides = [0; 3];
        for (dim, &stride) in leading.iter().enumerate().filter(|&(dim, _)| view.shape()[dim] > 1) {
            strides[dim] = (stride * view.dtype().size()) as u64;
        }
        let starts_aligned =
            [data.address()].iter().chain(&strides).all(|bytes| bytes.is_multiple_of(VECTOR_BYTES as u64));
        let aligned = step == 1 && starts_aligned;
        Self { data, strides, step: step as u64, element: view.dtype().code(), aligned: aligned.into() }
    }
}

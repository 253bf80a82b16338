//! Walks and views of numbers as a kernel's arguments. elements.cuh is their other side.

use lowbit_gpu::{In, Param, Stream, kernel_args};

use super::walk::Walk;
use crate::kernel::VECTOR_BYTES;
use crate::tensor::MAX_RANK;
use crate::{DType, View, ViewMut};

/// Below this many elements, a kernel learns its function and its operands' types when it runs, so that few need compiling.
pub(crate) const FEW: usize = 512;

kernel_args! {
    /// `n / size` is `(n + the top half of n · magic) >> shift`, for any n below 2⁶³.
    pub(crate) struct Divisor { size: u64, magic: u64, shift: u32 }

    pub(crate) struct WalkDim { by: Divisor, strides: [u64; 4] }

    /// Its unit is a vector: a stretch of a row, which has `row_len` elements.
    pub(crate) struct DeviceWalk { count: u64, row_len: u64, rank: u32, dims: [WalkDim; MAX_RANK] }

    pub(crate) struct Operand {
        data: In,
        /// Between the elements of a vector.
        step: u64,
        element: u32,
        /// Whether a whole vector moves in one access.
        aligned: u32,
    }
}

impl Divisor {
    pub fn new(size: usize) -> Self {
        let shift = size.next_power_of_two().ilog2();
        let size = size.max(1) as u128;
        Self { size: size as u64, magic: ((((1 << shift) - size) << 64) / size + 1) as u64, shift }
    }
}

impl<const N: usize> Walk<N> {
    /// In vectors of `width` elements.
    pub fn on_device(&self, width: usize) -> DeviceWalk {
        let mut dims = [WalkDim { by: Divisor::new(1), strides: [0; 4] }; MAX_RANK];
        let mut count = 1;
        for (index, &(size, strides)) in self.dims().iter().enumerate() {
            let unit = if index == 0 { width } else { 1 };
            dims[index].by = Divisor::new(size.div_ceil(unit));
            for (scaled, stride) in dims[index].strides.iter_mut().zip(strides) {
                *scaled = (stride * unit) as u64;
            }
            count *= size.div_ceil(unit) as u64;
        }
        DeviceWalk { count, row_len: self.row_len() as u64, rank: self.dims().len() as u32, dims }
    }
}

impl Operand {
    pub const ABSENT: Self = Self { data: In::NULL, step: 0, element: 0, aligned: 0 };

    /// For single elements.
    pub fn new(data: impl Into<In>, dtype: DType) -> Self {
        Self { data: data.into(), element: dtype.code(), ..Self::ABSENT }
    }

    pub fn input(stream: &Stream, view: View) -> Self {
        Self::new(view.input(stream), view.dtype())
    }

    pub fn optional(stream: &Stream, view: Option<View>) -> Self {
        view.map_or(Self::ABSENT, |view| Self::input(stream, view))
    }

    pub fn output(stream: &Stream, view: &ViewMut) -> Self {
        Self::new(view.output(stream), view.dtype())
    }

    /// For vectors of `width` elements that are `step` apart, and that also move by each of `strides`.
    pub fn in_vectors(self, width: usize, step: usize, mut strides: impl Iterator<Item = usize>) -> Self {
        let bytes = (width * DType::ALL[self.element as usize].size()).min(VECTOR_BYTES);
        let aligned = step == 1 && self.data.address().is_multiple_of(bytes as u64);
        let aligned = aligned && strides.all(|stride| stride.is_multiple_of(width));
        Self { step: step as u64, aligned: aligned.into(), ..self }
    }

    /// For vectors of `width` elements, as the operand with this number in a walk.
    pub fn along<const N: usize>(self, walk: &Walk<N>, operand: usize, width: usize) -> Self {
        self.in_vectors(width, walk.steps()[operand], walk.dims()[1..].iter().map(|(_, strides)| strides[operand]))
    }

    /// The template argument for its type, if the compiler is to know it.
    pub fn param(&self, known: bool) -> Param {
        if !known {
            "Any".into()
        } else if self.data == In::NULL {
            "Absent".into()
        } else {
            DType::ALL[self.element as usize].into()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Divisor;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn multiplying_divides(n in 0..1u64 << 63, size in 0..1u64 << 58, shorter in 0..58, rest in 0..2u64) {
            let Divisor { size, magic, shift } = Divisor::new((size >> shorter) as usize);
            for n in [n, (n / size * size).saturating_sub(rest)] {
                prop_assert_eq!((n + ((u128::from(n) * u128::from(magic)) >> 64) as u64) >> shift, n / size);
            }
        }
    }
}

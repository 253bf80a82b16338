//! One dimension of a convolution.
//!
//! In a transposed one, the places of the output that are a stride apart meet the same taps. Each such phase is a plain
//! convolution, so that no zero between the inputs is ever multiplied.

use crate::Result;
use crate::error::require;
use crate::ops::tensor::gemm::{Axis, SIZE_LIMIT};

#[derive(Clone, Copy)]
pub(super) struct Window {
    /// The sizes of the input, the weight and the output.
    pub len: usize,
    pub taps: usize,
    pub places: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    pub transposed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Phase {
    /// Its steps count indices of the input, the weight and the output.
    pub axis: Axis,
    pub first_tap: usize,
    pub first_place: usize,
}

impl Window {
    pub fn check(&self, op: &'static str) -> Result<()> {
        let Self { len, taps, places, stride, padding, dilation, transposed } = *self;
        let reach = (taps - 1) * dilation + 1;
        let padded = 2 * padding + if transposed { places } else { len };
        require!(len > 0, Shape, op, "x has no pixels");
        require!(reach <= padded, Shape, op, "a window of {reach} is longer than the padded length of {padded}");
        require!(padded < SIZE_LIMIT, Shape, op, "the padded length of {padded} is not below 2^30");
        if transposed {
            let least = ((len - 1) * stride + reach) as isize - 2 * padding as isize;
            let sizes = least..least + stride.max(dilation) as isize;
            require!(sizes.contains(&(places as isize)), Shape, op, "out has a length of {places}, not in {sizes:?}");
        } else {
            let size = (padded - reach) / stride + 1;
            require!(places == size, Shape, op, "out has a length of {places}, not {size}");
        }
        Ok(())
    }

    pub fn phases(self) -> impl Iterator<Item = Phase> {
        let count = if self.transposed { self.stride.min(self.places) } else { 1 };
        (0..count).map(move |place| self.phase(place))
    }

    fn phase(self, first_place: usize) -> Phase {
        let Self { len, taps, places, stride, padding, dilation, transposed } = self;
        if !transposed {
            let origin = -(padding as isize);
            let dilation = dilation as isize;
            let axis = Axis { places, taps, origin, stride, dilation, len, steps: [1; 3] };
            return Phase { axis, first_tap: 0, first_place };
        }
        // Input i and tap t reach the place i · stride + t · dilation − padding.
        let reached = first_place + padding;
        let mut own = (0..taps).filter(|tap| tap * dilation % stride == reached % stride);
        let (first_tap, second) = (own.next(), own.next());
        let apart = first_tap.zip(second).map_or(taps, |(first, second)| second - first);
        let axis = Axis {
            places: (places - first_place).div_ceil(stride),
            taps: first_tap.map_or(0, |first| (taps - first).div_ceil(apart)),
            origin: (reached as isize - (first_tap.unwrap_or(0) * dilation) as isize) / stride as isize,
            stride: 1,
            dilation: -((apart * dilation / stride) as isize),
            len,
            steps: [1, apart, stride],
        };
        Phase { axis, first_tap: first_tap.unwrap_or(0), first_place }
    }
}

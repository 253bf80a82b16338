//! Stretches of a view's last dimension, as f32.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::tensor::{Float, codec, with_float};
use crate::{DType, View, ViewMut};

/// Independent sums, so that the compiler can keep them in vectors.
const LANES: usize = 16;

/// The offset of the element `at`, and the step to the next one in its row.
pub(crate) fn locate(strides: &[usize], at: &[usize]) -> (usize, usize) {
    (at.iter().zip(strides).map(|(index, stride)| index * stride).sum(), strides[at.len() - 1])
}

/// Fills `values` from the element `at` onwards.
pub(crate) fn load(view: &View, at: &[usize], values: &mut [f32]) {
    let (start, step) = locate(view.strides(), at);
    if (view.dtype(), step) == (DType::F16, 1) {
        return view.host::<f16>()[start..][..values.len()].convert_to_f32_slice(values);
    }
    if !view.dtype().is_float() {
        let (dtype, bytes) = (view.dtype(), view.host_bytes());
        for (i, values) in values.chunks_mut(dtype.block_len()).enumerate() {
            codec::decode(dtype, &bytes[(start + i * step) * dtype.size()..][..dtype.size()], values);
        }
        return;
    }
    with_float!(view.dtype(), T => {
        let (source, widen) = (view.host::<T>()[start..].iter(), |(to, &from): (&mut f32, &T)| *to = Float::to_f32(from));
        match step {
            0 => values.iter_mut().zip(source.take(1).cycle()).for_each(widen),
            1 => values.iter_mut().zip(source).for_each(widen),
            _ => values.iter_mut().zip(source.step_by(step)).for_each(widen),
        }
    })
}

/// Rounds `values` into the view, from the element `at` onwards.
pub(crate) fn store(view: &mut ViewMut, at: &[usize], values: &[f32]) {
    let (start, step) = locate(view.strides(), at);
    if (view.dtype(), step) == (DType::F16, 1) {
        return view.host::<f16>()[start..][..values.len()].convert_from_f32_slice(values);
    }
    if !view.dtype().is_float() {
        let (dtype, bytes) = (view.dtype(), view.host_bytes());
        for (i, values) in values.chunks(dtype.block_len()).enumerate() {
            codec::encode(dtype, values, &mut bytes[(start + i * step) * dtype.size()..][..dtype.size()]);
        }
        return;
    }
    with_float!(view.dtype(), T => {
        let round = |(to, &from): (&mut T, &f32)| *to = Float::from_f32(from);
        let target = view.host::<T>()[start..].iter_mut();
        match step {
            1 => target.zip(values).for_each(round),
            _ => target.step_by(step).zip(values).for_each(round),
        }
    })
}

/// All of a view of one dimension.
pub(crate) fn vector(view: View) -> Vec<f32> {
    let mut values = vec![0.0; view.shape()[0]];
    load(&view, &[0], &mut values);
    values
}

/// The sum of `term` over the pairs of two slices of one length, in a fixed order.
#[inline(always)]
pub(crate) fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|i| sums[i] += term(a[i], b[i]));
    }
    let quarters: [f32; 4] = std::array::from_fn(|i| (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]));
    quarters.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b))).sum()
}

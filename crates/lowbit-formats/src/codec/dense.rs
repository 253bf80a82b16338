//! Plain floats, in bytes that need not be aligned.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{MAX_BLOCK, all_finite};

/// A float of `BYTES` bytes. The slices have equal lengths of at most [`MAX_BLOCK`].
pub(crate) trait Float<const BYTES: usize> {
    fn widen(bytes: &[[u8; BYTES]], out: &mut [f32]);
    fn narrow(values: &[f32], out: &mut [[u8; BYTES]]);
}

impl Float<4> for f32 {
    fn widen(bytes: &[[u8; 4]], out: &mut [f32]) {
        out.iter_mut().zip(bytes).for_each(|(out, &bytes)| *out = f32::from_le_bytes(bytes));
    }

    fn narrow(values: &[f32], out: &mut [[u8; 4]]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
    }
}

impl Float<2> for bf16 {
    fn widen(bytes: &[[u8; 2]], out: &mut [f32]) {
        out.iter_mut().zip(bytes).for_each(|(out, &[low, high])| *out = f32::from_le_bytes([0, 0, low, high]));
    }

    fn narrow(values: &[f32], out: &mut [[u8; 2]]) {
        out.iter_mut().zip(values).for_each(|(out, &value)| *out = bf16::from_f32(value).to_le_bytes());
    }
}

/// Goes through an aligned copy, because only slices reach the processor's vector conversions.
impl Float<2> for f16 {
    fn widen(bytes: &[[u8; 2]], out: &mut [f32]) {
        let halves = &mut [f16::ZERO; MAX_BLOCK][..out.len()];
        halves.iter_mut().zip(bytes).for_each(|(half, &bytes)| *half = f16::from_le_bytes(bytes));
        halves.convert_to_f32_slice(out);
    }

    fn narrow(values: &[f32], out: &mut [[u8; 2]]) {
        let halves = &mut [f16::ZERO; MAX_BLOCK][..out.len()];
        halves.convert_from_f32_slice(values);
        out.iter_mut().zip(halves).for_each(|(out, half)| *out = half.to_le_bytes());
    }
}

/// A [`Float`] applied to any number of values.
pub(crate) struct DenseCodec {
    pub decode: fn(&[u8], &mut [f32]),
    /// Returns the first value that is not finite once stored.
    pub encode: fn(&[f32], &mut [u8]) -> Option<usize>,
}

impl DenseCodec {
    pub const fn of<F: Float<BYTES>, const BYTES: usize>() -> Self {
        Self { decode: decode::<F, BYTES>, encode: encode::<F, BYTES> }
    }
}

fn decode<F: Float<BYTES>, const BYTES: usize>(bytes: &[u8], out: &mut [f32]) {
    for (bytes, out) in bytes.as_chunks().0.chunks(MAX_BLOCK).zip(out.chunks_mut(MAX_BLOCK)) {
        F::widen(bytes, out);
    }
}

fn encode<F: Float<BYTES>, const BYTES: usize>(values: &[f32], out: &mut [u8]) -> Option<usize> {
    let mut first_unfit = None;
    for (i, (values, out)) in values.chunks(MAX_BLOCK).zip(out.as_chunks_mut().0.chunks_mut(MAX_BLOCK)).enumerate() {
        let stored = &mut [0.0; MAX_BLOCK][..values.len()];
        F::narrow(values, out);
        F::widen(out, stored);
        if first_unfit.is_none() && !all_finite(stored) {
            first_unfit = stored.iter().position(|value| !value.is_finite()).map(|at| i * MAX_BLOCK + at);
        }
    }
    first_unfit
}

//! The general tensor ops, on any type of number and any strides.

pub(crate) mod conv;
pub(crate) mod elementwise;
mod gemm;
mod image;
pub(crate) mod index;
pub(crate) mod matmul;
#[cfg(feature = "diagnostics")]
pub(crate) mod noise;
pub(crate) mod reduce;
pub(crate) mod resample;
pub(crate) mod sort;

//! Quantizing activations to narrow numbers.

pub(crate) mod grid;
pub(crate) mod mxfp4;

//! What the kernels of several ops share: strides, launch grids, reductions and pipelines. It knows no op.

pub(crate) mod elements;
pub(crate) mod fold;
pub(crate) mod rank;
pub(crate) mod strided;
pub(crate) mod team;
pub(crate) mod tunings;

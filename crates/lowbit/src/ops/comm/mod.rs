//! Communication between GPUs.

pub(crate) mod group;
pub(crate) mod link;
pub(crate) mod offer;

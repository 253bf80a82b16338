//! One op family a folder: its contract and checks in mod.rs, its code for the CPU and for GPUs, and in cases.rs its
//! conformance cases with their plain reference.

pub(crate) mod embedding;
pub(crate) mod linear;

//! The GPU runtime of lowbit: drivers, run-time compilation, buffers, streams and graphs. It knows no op.
//!
//! This crate is internal to `lowbit`, and may change in any release.
//!
//! A kernel is a C++ struct template, described by a [`Template`] whose arguments come from [`kernel_args!`].
//! [`Gpu::kernel`] compiles it for one device, and a [`Stream`] launches it. [`Gpu::sim`] is a device like any other
//! that runs the same source on the host and checks every access.

mod arch;
mod args;
mod blas;
mod collective;
mod compile;
mod driver;
mod error;
mod fault;
mod gpu;
mod graph;
mod installed;
mod kernel;
mod memory;
mod rocm;
mod stream;
mod template;
mod tensor_map;
mod timeline;

pub use arch::{Arch, Rates};
pub use args::{ArgsDecl, In, KernelArgs, Out};
#[doc(hidden)]
pub use args::{Field, FieldDecl, FieldType};
pub use blas::{BlasGemm, BlasMatrix, BlasType};
pub use collective::{Group, GroupId, Summand};
pub use compile::{Compiled, Target, cache_folder, compile, compile_with_hiprtc};
pub use error::{Error, Result};
pub use gpu::{Driver, Gpu, WaveOrder};
pub use graph::Graph;
pub use kernel::Kernel;
pub use memory::{Buffer, MemoryHandle, PeerBuffer, Scratch};
pub use rocm::rocm_assertions;
pub use stream::{Pdl, Stream};
pub use template::{Instance, Param, Source, Template};
pub use tensor_map::{Swizzle, TensorMap, TensorMapSpec};
pub use timeline::Event;

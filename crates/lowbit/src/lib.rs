//! Low-precision kernels for language models: every common weight format, on NVIDIA, AMD and the CPU.
//!
//! A [`Weight`] is packed once for a [`Device`]. Ops take [`View`]s, write into the caller's output and run on the
//! caller's [`Stream`].
//!
//! ```
//! use lowbit::{DType, Device, Format, Linear, Tensor, Weight};
//!
//! let stream = Device::cpu().stream()?;
//! let weight = Weight::quantize(&stream, &[0.5; 3 * 64], [3, 64], Format::Q4_0)?;
//! let x = Tensor::from_slice(&stream, &[1f32; 2 * 64], [2, 64])?;
//! let mut y = Tensor::zeros(&stream, DType::F32, [2, weight.rows()])?;
//! Linear::new(&weight).run(&stream, &x, &mut y)?;
//! assert!(y.view().to_vec::<f32>(&stream)?.iter().all(|y| (y - 32.0).abs() < 0.01));
//! # Ok::<(), lowbit::Error>(())
//! ```

// What is hidden serves the `lowbit` command, and may change in any release.
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod check;
mod cpu;
mod device;
mod error;
mod group;
mod ops;
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod rehearsal;
mod stream;
mod tensor;
mod weight;

pub use device::{Device, DeviceKind, Memory};
pub use error::{Error, Result};
pub use group::Group;
pub use half::{bf16, f16};
pub use lowbit_formats as formats;
pub use lowbit_formats::paro::RotationData;
pub use lowbit_formats::{Format, TensorData};
pub use ops::attention::Attention;
pub use ops::conv::Conv;
pub use ops::elementwise::{
    Bias, Binary, FatRelu, Gelu, SwiGlu, Unary, add, add_in_place, concat, copy, fill, repeat_heads, where_cond,
};
pub use ops::embedding::Embedding;
pub use ops::experts::ExpertLinear;
pub use ops::heads::{CacheWrite, Pairing, Rope};
pub use ops::index::{gather, index_add, index_select, scatter, scatter_add};
pub use ops::linear::{Activations, Encoded, Input, Linear, MergedLinear};
pub use ops::linear_attention::LinearAttention;
pub use ops::link::Link;
pub use ops::matmul::Matmul;
pub use ops::mxfp4::{ScaleRule, mxfp4_encode};
pub use ops::norm::{LayerNorm, RmsNorm};
pub use ops::optim::{Adam, LossScale, Parameter, Sgd, SquaredError, cast_all};
pub use ops::position::Position;
pub use ops::producer::Producer;
pub use ops::reduce::{Reduce, argmax, block_absmax};
pub use ops::resample::{Pool, Upsample};
pub use ops::router::{Router, combine};
pub use ops::softmax::{Softmax, causal_mask};
pub use ops::sort::Sort;
pub use stream::{Event, Graph, Stream};
pub use tensor::{DType, Element, Foreign, Tensor, View, ViewMut};
pub use weight::{Experts, Rotation, Weight};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/ops.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tensor-ops.md")]
struct TensorOps;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

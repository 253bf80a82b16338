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

mod activations;
mod cpu;
mod device;
mod error;
mod gate;
mod kernel;
mod ops;
mod stream;
mod tensor;
#[cfg(feature = "diagnostics")]
mod testing;
#[cfg(feature = "diagnostics")]
mod tools;
mod weight;

// What is hidden serves the `lowbit` command, and may change in any release.
pub use activations::Activations;
pub use device::{Device, DeviceKind, Memory};
pub use error::{Error, Result};
pub use gate::Gate;
pub use half::{bf16, f16};
pub use lowbit_formats as formats;
pub use lowbit_formats::paro::RotationData;
pub use lowbit_formats::{Format, TensorData};
pub use ops::attention::delta::DeltaRule;
pub use ops::attention::flash::Attention;
pub use ops::attention::kv_append::{CacheWrite, Pairing, Rope};
pub use ops::attention::linear::LinearAttention;
pub use ops::attention::position::Position;
pub use ops::attention::short_conv::ShortConv;
pub use ops::attention::slots::Slots;
pub use ops::comm::group::Group;
pub use ops::comm::link::Link;
pub use ops::comm::offer::LinkOffer;
pub use ops::embedding::Embedding;
pub use ops::linear::prologue::producer::Producer;
pub use ops::linear::{Encoded, Input, Linear, MergedLinear};
pub use ops::moe::experts::ExpertLinear;
pub use ops::moe::router::{Router, combine};
pub use ops::norm::{LayerNorm, RmsNorm};
pub use ops::quantize::mxfp4::{ScaleRule, mxfp4_encode, mxfp4_encode_shuffled};
pub use ops::sampling::{Sample, SampleSettings};
pub use ops::softmax::{Softmax, causal_mask};
pub use ops::tensor::conv::Conv;
pub use ops::tensor::elementwise::{
    Bias, Binary, FatRelu, Gelu, SwiGlu, Unary, add, add_in_place, concat, copy, fill, repeat_heads, where_cond,
};
pub use ops::tensor::index::{gather, index_add, index_select, scatter, scatter_add};
pub use ops::tensor::matmul::Matmul;
pub use ops::tensor::reduce::{Reduce, argmax, block_absmax};
pub use ops::tensor::resample::{Pool, Upsample};
pub use ops::tensor::sort::Sort;
pub use ops::train::{Adam, LossScale, Parameter, Sgd, SquaredError, cast_all};
pub use stream::{Event, Graph, Stream};
pub use tensor::{DType, Element, Foreign, Tensor, View, ViewMut};
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub use tools::{bench, check, rehearsal};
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

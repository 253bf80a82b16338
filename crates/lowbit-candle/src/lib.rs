//! lowbit's quantized layers, attention and fused ops on candle's tensors.
//!
//! Tensors are read in place, at their offsets and strides. With the feature `cuda`, work goes on candle's own stream.
//! Like candle's quantized matmuls, these ops are for inference: no gradient passes through them.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use lowbit::Format;
//! use lowbit_candle::QuantLinear;
//!
//! let layer = QuantLinear::quantize(&Tensor::ones((3, 64), DType::F32, &Device::Cpu)?, Format::Mxfp4)?;
//! let y = layer.forward(&Tensor::ones((2, 64), DType::BF16, &Device::Cpu)?)?;
//! assert_eq!(y.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[64.0; 3]; 2]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod bridge;
#[cfg(feature = "cuda")]
mod cuda;
mod layers;
mod ops;
mod streams;

pub use layers::{QuantEmbedding, QuantLinear};
pub use lowbit;
pub use ops::{add_rms_norm, attention, fat_relu, gelu, layer_norm, linear_attention, rms_norm, rope, softmax, swiglu};
pub use streams::with_stream;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;

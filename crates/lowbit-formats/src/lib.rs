//! Number and block formats of language models, and the files that hold them.
//!
//! Every block format but `fp8` stores `factor * code - offset`: a small integer for each value and a [`Scale`] for each
//! group of 16 or 32. [`Format::unpack`] gives that form, so a kernel or a packer written against it serves them all.
//!
//! ```
//! use lowbit_formats::{Format, TensorData};
//!
//! let values: Vec<f32> = (0..256).map(|i| (i as f32).sin()).collect();
//! let mut bytes = vec![0; Format::Q6K.row_bytes(256)?];
//! Format::Q6K.encode(&values, &mut bytes)?;
//!
//! let decoded = TensorData::new("example", Format::Q6K, &[1, 256], &bytes)?.to_f32();
//! assert!(values.iter().zip(decoded).all(|(a, b)| (a - b).abs() < 0.05));
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

#[doc(hidden)]
pub mod codebook;
mod codec;
mod error;
mod format;
pub mod fp8;
pub mod gguf;
pub mod grid;
pub mod imatrix;
mod importance;
mod input;
pub mod mxfp4;
pub mod nvfp4;
mod output;
pub mod paro;
mod partial;
pub mod safetensors;
mod search;
mod store;
mod tensor;

pub use codec::Scale;
pub use error::{Error, Result};
pub use format::Format;
pub use output::TensorInfo;
#[doc(hidden)]
pub use partial::Partial;
pub use tensor::{MAX_RANK, TensorBuf, TensorData};

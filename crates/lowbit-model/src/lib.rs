//! A small language-model runner and quantizer.

mod checkpoint;
mod config;
mod error;
mod hub;
mod progress;
mod quantize;
mod sampler;
mod text;
mod tokenizer;

pub use checkpoint::Checkpoint;
pub use config::{Architecture, Config};
pub use error::{Error, Result};
pub use hub::Hub;
pub use progress::{Progress, Unit};
pub use quantize::{Fallback, Quantized, Recipe, quantize};
pub use sampler::Sampler;
pub use text::{decode_text, read_text};
pub use tokenizer::{Decoder, Message, Role, Tokenizer};

//! A small language-model runner and quantizer on lowbit's kernels.
//!
//! A [`Checkpoint`] is a model on disk, which [`Hub`] can fetch by name and [`quantize()`] can convert. Loading it gives a
//! [`Model`], on which a [`Session`] is one sequence of tokens, and an [`Engine`] runs many at once.
//!
//! ```no_run
//! use lowbit::Device;
//! use lowbit_model::{Checkpoint, Hub, LoadOptions, Message, Model, Role, Sampler};
//!
//! let checkpoint = Checkpoint::open(Hub::from_env().resolve("HuggingFaceTB/SmolLM2-135M-Instruct", &())?)?;
//! let tokenizer = checkpoint.tokenizer()?;
//! let stream = Device::auto()?.stream()?;
//! let model = Model::load(&stream, &checkpoint, LoadOptions::default().recipe("q4_k_m".parse()?), &())?;
//!
//! let mut session = model.session(&stream)?;
//! session.prompt(&tokenizer.encode_chat(&[Message::new(Role::User, "Why is the sky blue?")])?)?;
//! let mut decoder = tokenizer.decoder();
//! for token in session.generate(&mut Sampler::greedy()).take(200) {
//!     match token? {
//!         token if tokenizer.is_end(token) => break,
//!         token => print!("{}", decoder.push(token)),
//!     }
//! }
//! # Ok::<(), lowbit_model::Error>(())
//! ```

mod arch;
mod checkpoint;
mod config;
mod engine;
mod error;
mod folder;
mod hub;
mod layers;
mod layout;
mod memory;
mod model;
mod perplexity;
mod progress;
mod quantize;
mod recipe;
mod reply;
mod sampler;
mod schema;
mod spec;
mod text;
mod tiling;
mod tokenizer;

pub use checkpoint::{Checkpoint, QuantizedFolder, QuantizedModule, Recommended};
pub use engine::{Constraint, Engine, EngineOptions, EngineStats, Event, Finish, Request, RequestId, Session, Token};
pub use error::{Error, Result};
pub use hub::Hub;
pub use lowbit;
pub use model::{LoadOptions, Model};
pub use perplexity::{Chunks, Divergence, Perplexity, perplexity, perplexity_against};
pub use progress::{Progress, Unit};
pub use quantize::{Fallback, QuantizeOptions, QuantizePlan, Quantized, TensorType, quantize};
pub use recipe::Recipe;
pub use reply::{Addition, CallFormat, Ending, Part, Reply, Syntax, ToolCall, ToolUse};
pub use sampler::Sampler;
pub use spec::Config;
pub use tokenizer::{ChatOptions, Decoder, Json, Message, Role, Tokenizer};
// For the Python module.
#[doc(hidden)]
pub use {
    recipe::{Formats, Placement, Proportions},
    schema::Role as TensorRole,
};
// For the `lowbit` command.
#[doc(hidden)]
pub use {
    folder::is_member as is_folder_member,
    perplexity::{kl_divergence, log_sum_exp},
    text::{TextReader, read_text},
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/runner.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tokenizers.md")]
struct TokenizerManual;

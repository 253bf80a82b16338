//! What can go wrong between a model's name and its next token.

use std::path::{Path, PathBuf};

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What the system or the parser said.
        cause: String,
    },
    /// A model is not in the cache and cannot be fetched.
    #[error("cannot download {model}: {cause}")]
    #[non_exhaustive]
    Download {
        /// Its name on the hub.
        model: String,
        /// Why not.
        cause: String,
    },
    /// The model needs something that the runner does not implement.
    #[error("unsupported {0}")]
    Unsupported(String),
    /// The model's files contradict themselves or lack something.
    #[error("invalid model: {0}")]
    Invalid(String),
    /// The model's tokenizer is not valid, or cannot take a text.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// The model's chat template cannot be applied.
    #[error("chat template: {0}")]
    Template(String),
    /// An argument is out of range.
    #[error("{0}")]
    Argument(String),
    /// There are more tokens than the model has positions.
    #[error("{tokens} tokens do not fit the model's context of {context}")]
    #[non_exhaustive]
    ContextExceeded {
        /// The positions needed.
        tokens: usize,
        /// The positions that the model has.
        context: usize,
    },
    /// The device has too little memory.
    #[error("{needed_mib} MiB are needed for {what}, but the device has {free_mib} MiB free")]
    #[non_exhaustive]
    OutOfMemory {
        /// What does not fit.
        what: String,
        /// Its size.
        needed_mib: u64,
        /// What the device has left.
        free_mib: u64,
    },
    /// A request's constraint leaves no token to draw.
    #[error("no token can be drawn: the constraint allows none, or the model's logits are not numbers")]
    NoToken,
    /// The model's output is not a number.
    #[error("the model computes a NaN or an infinity: a weight is damaged, or activations overflow their type")]
    NotFinite,
    /// The same with activations in f16, whose largest value is 65,504.
    #[error(
        "the model computes a NaN or an infinity: activations overflow f16 (use --dtype bf16), or a weight is damaged"
    )]
    NotFiniteInF16,
    /// A GGUF or safetensors file is bad.
    #[error(transparent)]
    Format(#[from] lowbit_formats::Error),
    /// The device refused an op, or failed.
    #[error(transparent)]
    Device(#[from] lowbit::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

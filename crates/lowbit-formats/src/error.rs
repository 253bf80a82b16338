//! What can go wrong.

use crate::Format;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a format, a tensor or a file was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message documents it and its fields")]
pub enum Error {
    #[error("unknown format {0:?}; the formats are {names}", names = Format::names())]
    UnknownFormat(String),
    #[error("a row of {len} values is not a whole number of {format} blocks of {}", format.block_len())]
    PartialBlock { format: Format, len: usize },
    #[error("expected {expected} {what}, got {actual}")]
    Length { what: &'static str, expected: usize, actual: usize },
    #[error("{0} is not a block format, so it has no codes and scales")]
    Dense(Format),
    #[error("rank {rank} is over the limit of {limit}")]
    Rank { rank: usize, limit: usize },
    #[error("the size of shape {0:?} overflows")]
    Overflow(Vec<usize>),
    #[error("value {index} is {value}, which {format} cannot hold")]
    Unencodable { format: Format, index: usize, value: f32 },
    #[error("the importance of column {column} is {value}; it must be finite and not negative")]
    Importance { column: usize, value: f32 },
    #[error("tensor {name:?}: {cause}")]
    Tensor { name: String, cause: Box<Error> },
}

impl Error {
    pub(crate) fn in_tensor(self, name: &str) -> Self {
        Self::Tensor { name: name.into(), cause: Box::new(self) }
    }
}

pub(crate) fn expect_len(what: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual { Ok(()) } else { Err(Error::Length { what, expected, actual }) }
}

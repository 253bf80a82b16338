//! What can go wrong.

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. `op` is the name of the op or method.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named in each message")]
pub enum Error {
    /// Shapes or strides that do not fit the op or each other.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Shape { op: &'static str, reason: String },
    /// An element type that does not fit the op or the other operands.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    DType { op: &'static str, reason: String },
    /// A setting outside its range.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Argument { op: &'static str, reason: String },
    /// An operand that is not on the stream's device.
    #[error("{op}: {operand} is on {found}, but the stream is on {expected}")]
    #[non_exhaustive]
    WrongDevice { op: &'static str, operand: &'static str, found: String, expected: String },
    /// Something that this device cannot do. Nothing falls back to another device.
    #[error("{device} does not support {what}")]
    #[non_exhaustive]
    Unsupported { device: String, what: String },
    /// A name that stands for nothing.
    #[error("unknown {what} `{name}`: expected {expected}")]
    #[non_exhaustive]
    UnknownName { what: &'static str, name: String, expected: &'static str },
    /// An index in a tensor was out of range. The op touched nothing for it, and the next synchronization says so.
    #[error("{what} was out of range")]
    #[non_exhaustive]
    IndexOutOfRange { what: &'static str },
    /// The other end of a [`Link`](crate::Link) was late, or made another call. What it should have added is NaN.
    #[error("the link is broken: its two ranks did not make the same call in time")]
    LinkBroken,
    /// An allocation of `bytes` failed. The device is still usable.
    #[error("{message}")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize, message: String },
    /// A weight's bytes or values do not fit its format.
    #[error(transparent)]
    Format(#[from] lowbit_formats::Error),
    /// A GPU's driver or compiler is missing or failed.
    #[error(transparent)]
    Driver(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn no_host_memory(bytes: usize) -> Self {
        Self::OutOfMemory { bytes, message: format!("out of memory on cpu: could not allocate {bytes} bytes") }
    }
}

#[doc(hidden)]
impl From<lowbit_gpu::Error> for Error {
    fn from(error: lowbit_gpu::Error) -> Self {
        match error {
            lowbit_gpu::Error::Fault(code) => Fault::error(code),
            lowbit_gpu::Error::OutOfMemory { requested, .. } => {
                Self::OutOfMemory { bytes: requested, message: error.to_string() }
            }
            _ => Self::Driver(error.into()),
        }
    }
}

/// What a stream's error word can hold. Kernels are given the code as an argument.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Row = 1,
    Position,
    KeyLength,
    Expert,
    Slot,
    Page,
    QueryStart,
    Divisor,
    Index,
    Link,
    State,
    SequenceStart,
}

impl Fault {
    pub(crate) fn error(code: u32) -> Error {
        let what = match code {
            _ if code == Self::Link as u32 => return Error::LinkBroken,
            _ if code == Self::Row as u32 => "a row index of an embedding lookup",
            _ if code == Self::Position as u32 => "a token's position",
            _ if code == Self::KeyLength as u32 => "the key length of an attention",
            _ if code == Self::Expert as u32 => "an expert's id",
            _ if code == Self::Slot as u32 => "a token's slot in a cache",
            _ if code == Self::Page as u32 => "a page of a cache",
            _ if code == Self::QueryStart as u32 => "the start of a sequence's queries",
            _ if code == Self::Divisor as u32 => "an integer divisor",
            _ if code == Self::Index as u32 => "an index of a gather or scatter",
            _ if code == Self::State as u32 => "a sequence's slot of a recurrent state",
            _ if code == Self::SequenceStart as u32 => "the start of a sequence's tokens",
            _ => "an index",
        };
        Error::IndexOutOfRange { what }
    }
}

/// Returns an error of the given kind from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $op:expr, $($reason:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::$kind { op: $op, reason: format!($($reason)+) }),
        }
    };
}
pub(crate) use require;

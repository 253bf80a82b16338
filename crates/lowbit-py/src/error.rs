//! Which exception each failure becomes.

use std::io;

use pyo3::PyErr;
use pyo3::exceptions::{
    PyFileNotFoundError, PyIndexError, PyKeyError, PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError,
    PyTypeError, PyValueError,
};

pub type Result<T> = std::result::Result<T, Error>;

/// An exception. It exists so that `?` takes the errors of other crates.
pub struct Error(PyErr);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<lowbit::Error> for Error {
    fn from(error: lowbit::Error) -> Self {
        use lowbit::Error::*;
        let message = error.to_string();
        Self(match error {
            Format(error) => return error.into(),
            Shape { .. } | Argument { .. } | WrongDevice { .. } | UnknownName { .. } => PyValueError::new_err(message),
            DType { .. } => PyTypeError::new_err(message),
            Unsupported { .. } => PyNotImplementedError::new_err(message),
            IndexOutOfRange { .. } => PyIndexError::new_err(message),
            OutOfMemory { .. } => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<lowbit_formats::Error> for Error {
    fn from(error: lowbit_formats::Error) -> Self {
        let message = error.to_string();
        Self(match error.root() {
            lowbit_formats::Error::Io(cause) => io::Error::new(cause.kind(), message).into(),
            lowbit_formats::Error::MissingTensor(_) => PyKeyError::new_err(message),
            _ => PyValueError::new_err(message),
        })
    }
}

impl From<lowbit_model::Error> for Error {
    fn from(error: lowbit_model::Error) -> Self {
        match error {
            lowbit_model::Error::Format(error) => error.into(),
            lowbit_model::Error::Device(error) => error.into(),
            lowbit_model::Error::File { ref path, .. } if !path.exists() => {
                Self(PyFileNotFoundError::new_err(error.to_string()))
            }
            lowbit_model::Error::Download { .. } => Self(PyOSError::new_err(error.to_string())),
            lowbit_model::Error::OutOfMemory { .. } => Self(PyMemoryError::new_err(error.to_string())),
            lowbit_model::Error::Unsupported(_) => Self(PyNotImplementedError::new_err(error.to_string())),
            _ => Self(PyValueError::new_err(error.to_string())),
        }
    }
}

/// Raises an exception of the given class from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $class:ident, $($message:tt)+) => {
        if !$condition {
            return Err(pyo3::exceptions::$class::new_err(format!($($message)+)).into());
        }
    };
}
pub(crate) use require;

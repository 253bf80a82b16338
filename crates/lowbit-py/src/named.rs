//! Arguments that are names: devices, formats and modes.

use std::str::FromStr;

use pyo3::prelude::*;

use crate::error::Error;

/// A value that is parsed from the argument's text, so a `torch.device` serves as well as a string.
pub struct Named<T>(pub T);

impl<T: FromStr<Err: Into<Error>>> FromPyObject<'_, '_> for Named<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        object.str()?.to_str()?.parse().map(Self).map_err(|error: T::Err| error.into().into())
    }
}

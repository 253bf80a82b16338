//! Arguments that are names: devices, formats and modes.

use std::str::FromStr;

use lowbit::Device;
use pyo3::prelude::*;

use crate::error::Error;

/// A value that is parsed from the argument's text.
pub struct Named<T>(pub T);

impl<T: FromStr<Err: Into<Error>>> FromPyObject<'_, '_> for Named<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        object.str()?.to_str()?.parse().map(Self).map_err(|error: T::Err| error.into().into())
    }
}

/// A device, from its name or from a `torch.device`. `None` is the CPU.
pub struct Where(pub Device);

impl Where {
    pub fn cpu() -> Self {
        Self(Device::cpu())
    }
}

impl FromPyObject<'_, '_> for Where {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::cpu());
        }
        let name = match object.get_type().module()? == "torch" {
            true => object.py().import("lowbit.torch._devices")?.call_method1("device_name", (object,))?,
            false => object.to_owned(),
        };
        name.extract().map(|Named(device)| Self(device))
    }
}

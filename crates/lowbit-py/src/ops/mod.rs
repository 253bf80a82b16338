//! The ops, as Python's functions: keywords for settings, and results returned.

pub mod attention;
pub mod products;
pub mod rows;

use lowbit::Device;
use pyo3::prelude::*;

use crate::error::Result;
use crate::named::Named;

type Returned<'py> = Result<Bound<'py, PyAny>>;
type OnDevice = Option<Named<Device>>;

fn chosen(device: OnDevice) -> Option<Device> {
    device.map(|device| device.0)
}

/// Applies a builder's method if its setting was given.
fn with<Op, T>(op: Op, setting: Option<T>, method: impl FnOnce(Op, T) -> Op) -> Op {
    match setting {
        Some(setting) => method(op, setting),
        None => op,
    }
}

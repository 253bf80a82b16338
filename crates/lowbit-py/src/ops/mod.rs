//! The ops, as Python's functions: keywords for settings, and results returned.

pub mod attention;
pub mod dense;
pub mod elements;
pub mod gate;
pub mod kv_cache;
mod place;
pub mod producer;
pub mod products;
pub mod recurrent;
pub mod rows;

use lowbit::{DType, Device};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::library::Kind;
use crate::named::Where;

type Returned<'py> = Result<Bound<'py, PyAny>>;
type Type<'py> = Option<Bound<'py, PyAny>>;
type OnDevice = Option<Where>;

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

/// The type that was asked for, or else that of `x`. Booleans count as bytes, since a result may be neither 0 nor 1.
fn kind_of<'a, 'py>(x: &Array, dtype: &'a Type<'py>) -> Kind<'a, 'py> {
    if dtype.is_none() && x.dtype == DType::U8 { Kind::Fixed(DType::U8) } else { dtype.into() }
}

/// What shapes broadcast to, if they do. If not, the op says so.
fn broadcast(shapes: &[&[usize]]) -> Vec<usize> {
    let size = |back| shapes.iter().flat_map(|shape| shape.iter().rev().nth(back)).copied().find(|&size| size != 1);
    (0..shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)).rev().map(|back| size(back).unwrap_or(1)).collect()
}

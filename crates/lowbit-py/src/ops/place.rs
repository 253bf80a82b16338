//! Positions, lengths and slots.

use lowbit::Position;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::{Result, require};

/// A number, or an array that the op reads on its device.
pub enum Place<'py> {
    Number(usize),
    Array(Box<Array<'py>>),
}

pub enum Placed {
    Number(usize),
    Array(Box<Operand>),
}

impl<'py> FromPyObject<'_, 'py> for Place<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if object.hasattr("__dlpack__")? {
            return Ok(Self::Array(Box::new(object.extract()?)));
        }
        let number: i64 = object.extract()?;
        require!(number >= 0, PyValueError, "a position or a length cannot be {number}");
        Ok(Self::Number(number as usize))
    }
}

impl<'py> Place<'py> {
    pub fn operand<'a>(&'a self, call: &mut Call<'a, 'py>, name: &'static str) -> Result<Placed> {
        Ok(match self {
            Self::Number(number) => Placed::Number(*number),
            Self::Array(array) => Placed::Array(Box::new(call.indices(name, array)?)),
        })
    }
}

impl Placed {
    pub fn position(&self) -> Position<'_> {
        match self {
            Self::Number(number) => (*number).into(),
            Self::Array(array) => array.view().into(),
        }
    }
}

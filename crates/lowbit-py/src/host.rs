//! Copies between Python's arrays and the host's memory, for what is not an op's operand.

use std::borrow::Cow;

use lowbit::{DType, Format};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::array::Array;
use crate::call::{Call, download};
use crate::error::{Result, require};
use crate::library::Kind;

/// The bytes of a `bytes`, a `bytearray`, a `memoryview` or an array of uint8.
pub fn bytes_of<'a>(raw: &'a Bound<PyAny>) -> Result<Cow<'a, [u8]>> {
    if let Ok(bytes) = raw.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let as_array = || raw.py().import("numpy")?.call_method1("frombuffer", (raw, "uint8"));
    let array = Array::new(if raw.hasattr("__dlpack__")? { raw.clone() } else { as_array()? })?;
    require!(array.dtype == DType::U8, PyTypeError, "from_blocks: the blocks must be uint8, not {}", array.dtype);
    Ok(download("from_blocks", &array)?.into())
}

/// An empty NumPy array, as the first argument of a call whose result is to be NumPy's.
pub fn numpy<'py>(py: Python<'py>, dtype: &str) -> Result<Array<'py>> {
    Array::new(py.import("numpy")?.call_method1("empty", (0, dtype))?)
}

/// A NumPy array with these bytes.
pub fn to_numpy<'py>(py: Python<'py>, bytes: &[u8], dtype: &str, shape: &[usize]) -> Result<Bound<'py, PyAny>> {
    let like = numpy(py, dtype)?;
    Call::new("copy", &like, None)?.produce(Kind::Same, shape, |stream, mut out| out.copy_from_bytes(stream, bytes))
}

/// The dense format that [`narrowed`] gives for an array of floats.
pub fn dense_format(op: &str, dtype: DType) -> Result<Format> {
    let is_float = matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::Bf16);
    require!(is_float, PyTypeError, "{op}: the values must be floats, not {dtype}");
    Ok(if dtype == DType::F64 { Format::F32 } else { dtype.name().parse()? })
}

/// The bytes of floats, with float64 rounded to float32.
pub fn narrowed(dtype: DType, bytes: Vec<u8>) -> Vec<u8> {
    let narrow = |value: &[u8; 8]| (f64::from_ne_bytes(*value) as f32).to_ne_bytes();
    if dtype == DType::F64 { bytes.as_chunks().0.iter().flat_map(narrow).collect() } else { bytes }
}

/// An array's values.
pub fn to_f32(op: &'static str, array: &Array) -> Result<Vec<f32>> {
    let format = dense_format(op, array.dtype)?;
    decoded(format, &narrowed(array.dtype, download(op, array)?))
}

/// The values in the bytes of a dense format.
pub fn decoded(format: Format, bytes: &[u8]) -> Result<Vec<f32>> {
    let mut values = vec![0.0; bytes.len() / format.block_bytes()];
    format.decode(bytes, &mut values)?;
    Ok(values)
}

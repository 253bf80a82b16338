//! What DLPack leaves to each array library: making a result of its kind, and PyTorch's hidden states.

use lowbit::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyString, PyTuple};

use crate::array::{Array, Order};
use crate::error::{Result, require};

/// The type of a result's elements.
#[derive(Clone, Copy)]
pub enum Kind<'a, 'py> {
    /// As the first argument's.
    Same,
    Fixed(DType),
    /// The caller's choice: a name, or a type of the first argument's library.
    Given(&'a Bound<'py, PyAny>),
}

impl<'a, 'py> From<&'a Option<Bound<'py, PyAny>>> for Kind<'a, 'py> {
    fn from(dtype: &'a Option<Bound<'py, PyAny>>) -> Self {
        dtype.as_ref().map_or(Self::Same, Self::Given)
    }
}

pub fn is_torch(object: &Bound<PyAny>) -> PyResult<bool> {
    // Asking the type is faster, but only the object knows what a proxy stands for.
    let name = intern!(object.py(), "is_neg");
    Ok(object.get_type().hasattr(name)? || object.hasattr(name)?)
}

/// Refuses a tensor of PyTorch's whose memory is not all of its meaning.
pub fn require_plain(tensor: &Bound<PyAny>) -> Result<()> {
    static IS_GRAD_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    let is_negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    require!(!is_negated, PyValueError, "the tensor is a negated view; call resolve_neg() on it");
    let is_tracked = IS_GRAD_ENABLED.import(py, "torch", "is_grad_enabled")?.call0()?.is_truthy()?
        && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
    require!(!is_tracked, PyValueError, "the tensor requires a gradient; use lowbit.torch, or detach() it");
    Ok(())
}

/// Refuses a tensor of PyTorch's whose storage was freed, as sharded training does to parameters between their uses.
pub fn require_stored(array: &Array) -> Result<()> {
    // Such a storage starts at null. Asking for its size would cost a call several times as much.
    let offset: usize = array.object.call_method0(intern!(array.object.py(), "storage_offset"))?.extract()?;
    let is_freed = array.address == offset.wrapping_mul(array.dtype.size()) && !array.span().is_empty();
    require!(!is_freed, PyValueError, "the tensor's storage was freed");
    Ok(())
}

/// Tells autograd that a tensor which it may have saved is about to change.
pub fn note_write(Array { object, is_torch, .. }: &Array) -> PyResult<()> {
    let py = object.py();
    if *is_torch {
        py.import(intern!(py, "torch.autograd.graph"))?.call_method1(intern!(py, "increment_version"), (object,))?;
    }
    Ok(())
}

pub fn copy<'py>(object: &Bound<'py, PyAny>, is_torch: bool) -> PyResult<Bound<'py, PyAny>> {
    object.call_method0(if is_torch { "clone" } else { "copy" })
}

/// A new contiguous array where `like` is, for [`deliver`].
pub fn empty<'py>(like: &Array<'py>, kind: Kind<'_, 'py>, shape: &[usize]) -> Result<Array<'py>> {
    let (object, py) = (&like.object, like.object.py());
    let (shape, is_torch) = (PyTuple::new(py, shape)?, like.is_torch);
    if let (true, Kind::Same, false) = (is_torch, kind, shape.is_empty()) {
        // PyTorch parses separate sizes faster than a tuple of them.
        return Array::plain(object.call_method1(intern!(py, "new_empty"), shape)?, true);
    }
    let module = match like.order {
        _ if is_torch => py.import(intern!(py, "torch"))?.into_any(),
        Order::Host => py.import(intern!(py, "numpy"))?.into_any(),
        _ => namespace(object)?,
    };
    let dtype = match kind {
        Kind::Same => module.getattr(name_of(like.dtype)?)?,
        Kind::Fixed(dtype) => module.getattr(name_of(dtype)?)?,
        Kind::Given(name) if name.is_instance_of::<PyString>() => {
            let text = name.to_string();
            let name = text.parse().map_or(Ok(&*text), |dtype| name_of(dtype))?;
            module.getattr(name).map_err(|_| PyTypeError::new_err(format!("the array's library has no type {name}")))?
        }
        Kind::Given(dtype) => dtype.clone(),
    };
    let keywords = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
    let array = match is_torch {
        true => object.call_method(intern!(py, "new_empty"), (shape,), Some(&keywords))?,
        false => module.call_method(intern!(py, "empty"), (shape,), Some(&keywords))?,
    };
    Array::plain(array, is_torch)
}

/// Gives a result to the library of `like`. Results on the host begin as NumPy's, since some libraries' are immutable.
pub fn deliver<'py>(like: &Array<'py>, result: Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let object = &like.object;
    if like.order != Order::Host || object.is_instance(&result.get_type())? {
        return Ok(result);
    }
    match namespace(object).and_then(|module| module.getattr("from_dlpack")) {
        Ok(convert) => Ok(convert.call1((result,))?),
        Err(_) => Ok(result),
    }
}

fn namespace<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    object.call_method0("__array_namespace__").or_else(|_| {
        let module = object.get_type().module()?.to_string();
        Ok(object.py().import(module.split('.').next().unwrap_or_default())?.into_any())
    })
}

fn name_of(dtype: DType) -> PyResult<&'static str> {
    Ok(match dtype {
        DType::F16 => "float16",
        DType::F32 => "float32",
        DType::F64 => "float64",
        DType::Bf16 => "bfloat16",
        DType::Fp8 => "float8_e4m3fn",
        DType::U8 => "uint8",
        DType::U32 => "uint32",
        DType::I16 => "int16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        _ => return Err(PyTypeError::new_err(format!("Python has no arrays of {dtype}"))),
    })
}

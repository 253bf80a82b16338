//! Arguments that are arrays, which arrive through DLPack.

use std::ops::Range;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ImportRequest, ImportedDlpack, StreamArg};
use dlpark::tensor::TensorRef;
use dlpark::{DlpackFlags, ffi};
use lowbit::{DType, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::error::{Result, require};
use crate::library;

/// Another library's array, whose memory stays valid while this lives.
pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    pub device: Device,
    pub order: Order,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub address: usize,
    pub is_writable: bool,
    /// Booleans have the type of bytes.
    pub is_boolean: bool,
    pub is_torch: bool,
    _owner: Option<ImportedDlpack>,
}

/// How work on an array is ordered with its library's.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// It is in the host's memory, and ready.
    Host,
    /// Its library works on this stream now.
    Current(usize),
    /// Its library does not say. The array is ready on the default stream, and work on it must end before returning.
    Default,
}

impl<'py> FromPyObject<'_, 'py> for Array<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self::new(object.to_owned())?)
    }
}

impl<'py> Array<'py> {
    pub fn new(object: Bound<'py, PyAny>) -> Result<Self> {
        if !library::is_torch(&object)? {
            return Self::plain(object, false);
        }
        library::require_plain(&object)?;
        let array = Self::plain(object, true)?;
        library::require_stored(&array)?;
        Ok(array)
    }

    /// For an array whose memory is known to be all of its meaning, such as a new one.
    pub fn plain(object: Bound<'py, PyAny>, is_torch: bool) -> Result<Self> {
        let api = ExchangeApi::from_object(object.as_borrowed())?;
        // A tensor of PyTorch's holds its memory itself, and is never read-only, so a look at it is enough.
        let array = if let Some(api) = api.as_ref().filter(|_| is_torch) {
            api.with_tensor_view_no_sync(object.as_borrowed(), |tensor, stream| {
                // SAFETY: the producer vouches for the description until this returns.
                let tensor = unsafe { TensorRef::from_raw(tensor) }.map_err(invalid)?;
                Self::described(&object, tensor, Order::Current(stream.expose_provenance()))
            })??
        } else {
            let (owner, order) = import(&object, api)?;
            let is_writable = !owner.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
            let array = Self::described(&object, owner.validate().map_err(invalid)?, order)?;
            array.map(|array| Self { is_writable, _owner: Some(owner), ..array })
        };
        match array {
            Some(array) => Ok(Self { is_torch, ..array }),
            None => Ok(Self { is_writable: false, ..Self::new(library::copy(&object, is_torch)?)? }),
        }
    }

    /// None unless it runs forwards and is aligned, as views are.
    fn described(object: &Bound<'py, PyAny>, tensor: TensorRef, order: Order) -> Result<Option<Self>> {
        let (dtype, place) = (dtype_of(tensor.dtype(), object)?, tensor.device());
        let device = match place.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Device::cpu(),
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Device::cuda(place.device_id as usize)?,
            DLDeviceType::ROCM => Device::hip(place.device_id as usize)?,
            other => return Err(PyValueError::new_err(format!("lowbit has no device of DLPack's {other:?}")).into()),
        };
        let shape: Vec<_> = tensor.shape().iter().map(|&size| size as usize).collect();
        let address = tensor.data_ptr().expose_provenance().wrapping_add(tensor.byte_offset() as usize);
        // A dimension that is never stepped along may have any stride.
        let forward = |(&stride, &size): (&i64, &usize)| if size > 1 { stride.try_into().ok() } else { Some(0) };
        let strides = tensor.strides_or_compact().map_err(invalid)?.iter().zip(&shape).map(forward).collect();
        let (Some(strides), true) = (strides, address.is_multiple_of(dtype.size())) else { return Ok(None) };
        Ok(Some(Self {
            object: object.clone(),
            order: if device == Device::cpu() { Order::Host } else { order },
            device,
            dtype,
            shape,
            strides,
            address,
            is_writable: true,
            is_boolean: tensor.dtype().code == DLDataTypeCode::BOOL,
            is_torch: false,
            _owner: None,
        }))
    }

    /// The addresses from its first element to its last.
    pub fn span(&self) -> Range<usize> {
        let reach = |(size, stride): (&usize, &usize)| size.checked_sub(1).map(|last| last.wrapping_mul(*stride));
        let last = self.shape.iter().zip(&self.strides).map(reach).try_fold(0usize, |sum, x| sum.checked_add(x?));
        self.address..self.address.saturating_add(last.map_or(0, |last| (last + 1).saturating_mul(self.dtype.size())))
    }

    /// The same bytes as the blocks of a KV cache with heads of `head_size`, or why they are none.
    pub fn as_cache_blocks(&self, head_size: usize) -> std::result::Result<Self, String> {
        let head_bytes = |dtype: DType| head_size / dtype.block_len() * dtype.size();
        let fits = |dtype: &DType| {
            head_size.is_multiple_of(dtype.block_len()) && self.shape.last() == Some(&head_bytes(*dtype))
        };
        let Some(dtype) = [DType::Q8_0, DType::Q4_0].into_iter().find(fits) else {
            let rule = "a block of 32 values takes 34 bytes in q8_0 and 18 in q4_0";
            return Err(format!("is uint8 {:?}, which holds no heads of {head_size}: {rule}", self.shape));
        };
        let (&last, outer) = self.strides.split_last().expect("it has a last dimension");
        if (last != 1 && head_size > 0) || outer.iter().any(|stride| !stride.is_multiple_of(dtype.size())) {
            return Err(format!("has the strides {:?}, which cut its blocks of {dtype}", self.strides));
        }
        Ok(Self {
            object: self.object.clone(),
            device: self.device.clone(),
            dtype,
            shape: self.with_columns(head_size / dtype.block_len()),
            strides: outer.iter().map(|stride| stride / dtype.size()).chain([1]).collect(),
            _owner: None,
            ..*self
        })
    }

    /// Its shape with the last dimension replaced.
    pub fn with_columns(&self, columns: usize) -> Vec<usize> {
        self.shape.iter().take(self.shape.len().saturating_sub(1)).copied().chain([columns]).collect()
    }
}

fn invalid(error: dlpark::tensor::Error) -> PyErr {
    PyValueError::new_err(format!("a broken DLPack tensor: {error}"))
}

fn import(object: &Bound<PyAny>, api: Option<ExchangeApi>) -> Result<(ImportedDlpack, Order)> {
    if let Some(api) = api {
        let (tensor, stream) = api.import_managed_no_sync(object.as_borrowed())?.into_parts();
        return Ok((ImportedDlpack::Versioned(tensor), Order::Current(stream.expose_provenance())));
    }
    let is_array = object.hasattr(pyo3::intern!(object.py(), "__dlpack__"))?;
    require!(is_array, PyTypeError, "expected a NumPy array or a DLPack tensor, not {}", object.get_type().name()?);
    let request = ImportRequest::new(object.as_borrowed())?;
    let gpus = [DLDeviceType::CUDA, DLDeviceType::CUDAMANAGED, DLDeviceType::ROCM];
    let is_on_gpu = request.device().is_ok_and(|device| gpus.contains(&device.device_type));
    Ok((request.import(is_on_gpu.then_some(&DefaultStream), None)?, Order::Default))
}

struct DefaultStream;

// SAFETY: every GPU has a default stream, which DLPack spells as here.
unsafe impl DlpackStream for DefaultStream {
    fn as_python_arg(&self, _: Python, device: ffi::DLDevice) -> PyResult<StreamArg> {
        let null = std::ptr::null_mut();
        if device.device_type == DLDeviceType::ROCM { stream::rocm(null) } else { Ok(stream::cuda(null)) }
    }
}

fn dtype_of(dtype: DLDataType, object: &Bound<PyAny>) -> PyResult<DType> {
    Ok(match (dtype.code, dtype.bits, dtype.lanes) {
        (DLDataTypeCode::FLOAT, 16, 1) => DType::F16,
        (DLDataTypeCode::FLOAT, 32, 1) => DType::F32,
        (DLDataTypeCode::FLOAT, 64, 1) => DType::F64,
        (DLDataTypeCode::BFLOAT, 16, 1) => DType::Bf16,
        (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => DType::Fp8,
        (DLDataTypeCode::UINT | DLDataTypeCode::BOOL, 8, 1) => DType::U8,
        (DLDataTypeCode::UINT, 32, 1) => DType::U32,
        (DLDataTypeCode::INT, 16, 1) => DType::I16,
        (DLDataTypeCode::INT, 32, 1) => DType::I32,
        (DLDataTypeCode::INT, 64, 1) => DType::I64,
        _ => {
            let name = object.getattr("dtype").map_or_else(|_| format!("{dtype:?}"), |name| name.to_string());
            return Err(PyTypeError::new_err(format!("lowbit has no arrays of {name}")));
        }
    })
}

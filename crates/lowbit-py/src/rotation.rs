//! The class `Rotation`.

use lowbit::{DType, Device, Format, RotationData, TensorData};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::call::download;
use crate::error::{Result, require};
use crate::host::{decoded, dense_format, narrowed, to_f32, to_numpy};
use crate::named::Where;
use crate::streams::{Lease, encoders};

const OP: &str = "Rotation";

/// What a ParoQuant weight expects `linear` to do to its input first, from the arrays of a checkpoint.
///
/// `channel_scales` is `[K]`, `pairs` is int16 `[krot, K]`, and `theta` is `[krot, K / 2]`.
#[pyclass(frozen, module = "lowbit")]
pub struct Rotation {
    pub loaded: lowbit::Rotation,
    pub data: RotationData,
    pairs: Vec<i16>,
    theta: Vec<f32>,
}

impl Rotation {
    fn load(py: Python, device: &Device, scales: &[f32], pair_bytes: &[u8], theta: Vec<f32>) -> Result<Self> {
        let pairs = Vec::from_iter(pair_bytes.as_chunks().0.iter().copied().map(i16::from_le_bytes));
        let data = RotationData::new(scales, &pairs, &theta)?;
        let loaded = Lease::new(py, device)?.detach(|stream| lowbit::Rotation::load(stream, &data))?;
        Ok(Self { loaded, data, pairs, theta })
    }
}

#[pymethods]
impl Rotation {
    #[new]
    #[pyo3(signature = (channel_scales, pairs, theta, device = Where::cpu()))]
    fn new(channel_scales: Array, pairs: Array, theta: Array, device: Where) -> Result<Self> {
        require!(pairs.dtype == DType::I16, PyTypeError, "{OP}: the pairs must be int16, not {}", pairs.dtype);
        let shapes = (&pairs.shape[..], &theta.shape[..]);
        let agree = matches!(shapes, ([rounds, k], [same, half]) if rounds == same && *k == 2 * half);
        require!(agree, PyValueError, "{OP}: pairs and theta are {shapes:?}, not [krot, K] and [krot, K / 2]");
        let scales = to_f32(OP, &channel_scales)?;
        Self::load(pairs.object.py(), &device.0, &scales, &download(OP, &pairs)?, to_f32(OP, &theta)?)
    }

    /// One that makes a matrix or a stack of them easier to quantize. 128 divides K. `importance` is as in `quantize`.
    #[staticmethod]
    #[pyo3(signature = (array, device = Where::cpu(), *, importance = None))]
    fn fit(array: Array, device: Where, importance: Option<Array>) -> Result<Self> {
        let (py, format) = (array.object.py(), dense_format(OP, array.dtype)?);
        let values = narrowed(array.dtype, download(OP, &array)?);
        let values = TensorData::new("weight", format, &array.shape, &values)?;
        let importance = importance.map(|array| to_f32(OP, &array)).transpose()?;
        let threads = encoders(py)?;
        let fitted = py.detach(|| threads.install(|| RotationData::fit(&[values], importance.as_deref())))?;
        let [_, pairs, theta] = fitted.export();
        Self::load(py, &device.0, fitted.channel_scales(), &pairs, decoded(Format::F16, &theta)?)
    }

    /// Its `channel_scales`, `pairs` and `theta`, as NumPy arrays.
    fn to_arrays<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let columns = self.columns();
        let rounds = self.pairs.len() / columns;
        Ok((
            to_numpy(py, bytemuck::cast_slice(self.data.channel_scales()), "float32", &[columns])?,
            to_numpy(py, bytemuck::cast_slice(&self.pairs), "int16", &[rounds, columns])?,
            to_numpy(py, bytemuck::cast_slice(&self.theta), "float32", &[rounds, columns / 2])?,
        ))
    }

    /// What it makes of `x`, `[..., K]`, computed on the host: a NumPy array of float32.
    fn apply<'py>(&self, x: Array<'py>) -> Result<Bound<'py, PyAny>> {
        let columns = self.columns();
        require!(x.shape.last() == Some(&columns), PyValueError, "{OP}: x is {:?}, not [..., {columns}]", x.shape);
        let mut values = to_f32(OP, &x)?;
        values.chunks_mut(columns).try_for_each(|row| self.data.apply(row))?;
        to_numpy(x.object.py(), bytemuck::cast_slice(&values), "float32", &x.shape)
    }

    /// K.
    #[getter]
    fn columns(&self) -> usize {
        self.loaded.columns()
    }

    /// The name of its device.
    #[getter]
    fn device(&self) -> String {
        self.loaded.device().to_string()
    }

    fn __repr__(&self) -> String {
        format!("<lowbit.Rotation {:?}>", self.loaded)
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyTuple>> {
        let (scales, pairs, theta) = self.to_arrays(py)?;
        Ok((scales, pairs, theta, self.device()).into_pyobject(py)?)
    }
}

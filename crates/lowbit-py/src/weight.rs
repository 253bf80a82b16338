//! The class `Weight`.

use lowbit::{Device, Format, TensorData};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::call::Call;
use crate::error::{Result, require};
use crate::host::{bytes_of, numpy, to_numpy};
use crate::library::Kind;
use crate::named::{Named, Where};
use crate::streams::Lease;

/// A matrix of N outputs by K inputs in one of `formats()`, packed for one device. It never changes.
#[pyclass(frozen, module = "lowbit")]
pub struct Weight(pub lowbit::Weight);

impl Weight {
    pub fn load(py: Python, device: &Device, data: TensorData, up: Option<TensorData>) -> Result<Self> {
        let weight = Lease::new(py, device)?.detach_with_encoders(|stream| match up {
            None => lowbit::Weight::load(stream, data),
            Some(up) => lowbit::Weight::load_gated(stream, data, up),
        });
        weight.map(Self)
    }

    fn bytes(&self, py: Python) -> Result<Vec<u8>> {
        Lease::new(py, &self.0.device())?.detach_with_encoders(|stream| self.0.to_blocks(stream))
    }

    /// Its own blocks as a matrix, and if it is gated as the gate and the up projection.
    fn matrices<'a>(&self, blocks: &'a [u8]) -> Result<(TensorData<'a>, Option<TensorData<'a>>)> {
        let matrix = |name, blocks| TensorData::new(name, self.0.format(), &[self.0.rows(), self.0.columns()], blocks);
        if !self.0.is_gated() {
            return Ok((matrix("weight", blocks)?, None));
        }
        let (gate, up) = blocks.split_at(blocks.len() / 2);
        Ok((matrix("gate", gate)?, Some(matrix("up", up)?)))
    }
}

#[pymethods]
impl Weight {
    /// Packs blocks as a GGUF file stores them: `bytes`, or an array of uint8. With the blocks of `up`, `raw` holds the
    /// gate, and `linear` computes `silu(gate x) * (up x)` in one pass.
    #[staticmethod]
    #[pyo3(signature = (raw, format, shape, device = Where::cpu(), up = None))]
    fn from_blocks(
        raw: &Bound<PyAny>,
        format: Named<Format>,
        shape: Vec<usize>,
        device: Where,
        up: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let (blocks, up) = (bytes_of(raw)?, up.map(bytes_of).transpose()?);
        let up = up.as_ref().map(|up| TensorData::new("up", format.0, &shape, up)).transpose()?;
        Self::load(raw.py(), &device.0, TensorData::new("weight", format.0, &shape, &blocks)?, up)
    }

    /// The bytes that it was made from, as a NumPy array of uint8 with a row for each output: `[N, bytes]`, or with
    /// `up` `[2, N, bytes]`.
    fn to_blocks<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let shape = [2, self.0.rows(), self.0.format().row_bytes(self.0.columns())?];
        to_numpy(py, &self.bytes(py)?, "uint8", if self.0.is_gated() { &shape } else { &shape[1..] })
    }

    /// Its exact values, as a NumPy array of float32.
    pub fn dequantize<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let like = numpy(py, "float32")?;
        let call = Call::new("dequantize", &like, Some(self.0.device()))?;
        call.produce(Kind::Same, &[self.0.rows(), self.0.columns()], |stream, out| self.0.dequantize(stream, out))
    }

    /// The same values, packed for `device`.
    fn to<'py>(this: &Bound<'py, Self>, device: Where) -> Result<Bound<'py, Self>> {
        let (py, weight) = (this.py(), this.get());
        if device.0 == weight.0.device() {
            return Ok(this.clone());
        }
        let blocks = weight.bytes(py)?;
        let (data, up) = weight.matrices(&blocks)?;
        Ok(Bound::new(py, Self::load(py, &device.0, data, up)?)?)
    }

    /// A `(start, stop)` of its rows and of its columns, with nothing encoded again. Columns are cut between blocks.
    #[pyo3(signature = (rows = None, columns = None))]
    fn part(&self, py: Python, rows: Option<(usize, usize)>, columns: Option<(usize, usize)>) -> Result<Self> {
        require!(
            !self.0.is_gated(),
            PyValueError,
            "part: the weight is gated; cut its two matrices before joining them"
        );
        let rows = rows.map_or(0..self.0.rows(), |(start, stop)| start..stop);
        let columns = columns.map_or(0..self.0.columns(), |(start, stop)| start..stop);
        let blocks = self.bytes(py)?;
        let (data, _) = self.matrices(&blocks)?;
        let load = |stream: &_| lowbit::Weight::load_part(stream, data, rows, columns);
        Lease::new(py, &self.0.device())?.detach_with_encoders(load).map(Self)
    }

    /// `(N, K)`.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.0.rows(), self.0.columns())
    }

    /// Whether it was made with `up`.
    #[getter]
    fn gated(&self) -> bool {
        self.0.is_gated()
    }

    /// The name of its format.
    #[getter]
    fn format(&self) -> &'static str {
        self.0.format().name()
    }

    /// The name of its device.
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// The memory that it takes on its device.
    #[getter]
    fn packed_bytes(&self) -> usize {
        self.0.packed_bytes()
    }

    fn __repr__(&self) -> String {
        format!("<lowbit.Weight {:?}>", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let blocks = self.bytes(py)?;
        let (data, up) = self.matrices(&blocks)?;
        let [raw, up] = [Some(data), up].map(|matrix| matrix.map(|matrix| PyBytes::new(py, matrix.bytes())));
        let arguments = (raw, self.format(), self.shape(), self.device(), up);
        Ok((py.get_type::<Self>().getattr("from_blocks")?, arguments.into_pyobject(py)?))
    }
}

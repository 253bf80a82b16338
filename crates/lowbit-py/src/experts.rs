//! The class `Experts`.

use lowbit::{Device, Format, TensorData};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::Call;
use crate::error::Result;
use crate::host::{bytes_of, numpy, to_numpy};
use crate::library::Kind;
use crate::named::{Named, Where};
use crate::streams::Lease;

/// E matrices of N outputs by K inputs in one format, packed for one device, for `expert_linear`.
#[pyclass(frozen, module = "lowbit")]
pub struct Experts(pub lowbit::Experts);

impl Experts {
    pub fn load(py: Python, device: &Device, data: TensorData, up: Option<TensorData>) -> Result<Self> {
        let experts = Lease::new(py, device)?.detach_with_encoders(|stream| match up {
            None => lowbit::Experts::load(stream, data),
            Some(up) => lowbit::Experts::load_gated(stream, data, up),
        });
        experts.map(Self)
    }
}

#[pymethods]
impl Experts {
    /// Packs blocks as a GGUF file stores them. With the blocks of `up`, `raw` holds the gates, and the experts compute
    /// `silu(gate x) * (up x)` in one pass.
    #[staticmethod]
    #[pyo3(signature = (raw, format, shape, device = Where::cpu(), *, up = None))]
    fn from_blocks(
        raw: &Bound<PyAny>,
        format: Named<Format>,
        shape: Vec<usize>,
        device: Where,
        up: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let (blocks, up) = (bytes_of(raw)?, up.map(bytes_of).transpose()?);
        let up = up.as_ref().map(|up| TensorData::new("up", format.0, &shape, up)).transpose()?;
        Self::load(raw.py(), &device.0, TensorData::new("experts", format.0, &shape, &blocks)?, up)
    }

    /// The bytes that they were made from, as a NumPy array of uint8: `[1, E, N, bytes]`, or with `up`
    /// `[2, E, N, bytes]`.
    fn to_blocks<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let Self(experts) = self;
        let blocks = Lease::new(py, &experts.device())?.detach_with_encoders(|stream| experts.to_blocks(stream))?;
        let (parts, row_bytes) = (1 + usize::from(experts.is_gated()), experts.format().row_bytes(experts.columns())?);
        to_numpy(py, &blocks, "uint8", &[parts, experts.count(), experts.rows(), row_bytes])
    }

    /// One expert's values, `[N, K]`, or with `up` `[2, N, K]`: a NumPy array of float32, or `out`.
    #[pyo3(signature = (expert, *, out = None))]
    fn dequantize<'py>(&self, py: Python<'py>, expert: usize, out: Option<Array<'py>>) -> Result<Bound<'py, PyAny>> {
        let (like, shape) = (numpy(py, "float32")?, [2, self.0.rows(), self.0.columns()]);
        let call = Call::new("dequantize", out.as_ref().unwrap_or(&like), Some(self.0.device()))?.with_out(&out);
        let shape = if self.0.is_gated() { &shape } else { &shape[1..] };
        call.produce(Kind::Same, shape, |stream, out| self.0.dequantize(stream, expert, out))
    }

    /// `(E, N, K)`.
    #[getter]
    fn shape(&self) -> (usize, usize, usize) {
        (self.0.count(), self.0.rows(), self.0.columns())
    }

    /// Whether they were made with `up`.
    #[getter]
    fn gated(&self) -> bool {
        self.0.is_gated()
    }

    /// The name of their format.
    #[getter]
    fn format(&self) -> &'static str {
        self.0.format().name()
    }

    /// The name of their device.
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// The memory that they take on their device.
    #[getter]
    fn packed_bytes(&self) -> usize {
        self.0.packed_bytes()
    }

    fn __repr__(&self) -> String {
        format!("<lowbit.Experts {:?}>", self.0)
    }
}

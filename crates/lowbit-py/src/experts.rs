//! The class `Experts`.

use lowbit::{Device, Format, TensorData};
use pyo3::prelude::*;

use crate::error::Result;
use crate::named::Named;
use crate::streams::Lease;
use crate::weight::bytes_of;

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
    #[pyo3(signature = (raw, format, shape, device = Named(Device::cpu()), *, up = None))]
    fn from_blocks(
        raw: &Bound<PyAny>,
        format: Named<Format>,
        shape: Vec<usize>,
        device: Named<Device>,
        up: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let (blocks, up) = (bytes_of(raw)?, up.map(bytes_of).transpose()?);
        let up = up.as_ref().map(|up| TensorData::new("up", format.0, &shape, up)).transpose()?;
        Self::load(raw.py(), &device.0, TensorData::new("experts", format.0, &shape, &blocks)?, up)
    }

    /// `(E, N, K)`.
    #[getter]
    fn shape(&self) -> (usize, usize, usize) {
        (self.0.count(), self.0.rows(), self.0.columns())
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

    fn __repr__(&self) -> String {
        format!("<lowbit.Experts {:?}>", self.0)
    }
}

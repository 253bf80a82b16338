//! The quantized modules of an AWQ or ParoQuant folder, of any architecture.

use std::path::PathBuf;

use lowbit_formats::{Format, paro, safetensors};
use pyo3::prelude::*;

use crate::error::Result;
use crate::host::to_numpy;
use crate::named::Named;
use crate::streams::encoders;

/// The open safetensors files of a folder.
#[pyclass(frozen, module = "lowbit._native")]
pub struct ModuleReader(safetensors::File);

#[pymethods]
impl ModuleReader {
    #[new]
    fn new(py: Python, folder: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| safetensors::open(folder))?))
    }

    /// The blocks of a module's `[N, K]` weight, as a NumPy array of uint8 with a row for each output.
    fn blocks<'py>(
        &self,
        py: Python<'py>,
        module: &str,
        format: Named<Format>,
        shape: [usize; 2],
    ) -> Result<Bound<'py, PyAny>> {
        let threads = encoders(py)?;
        let weight = py.detach(|| threads.install(|| paro::read_weight(&self.0, module, format.0, shape)))?;
        to_numpy(py, &weight.into_bytes(), "uint8", &[shape[0], format.0.row_bytes(shape[1])?])
    }
}

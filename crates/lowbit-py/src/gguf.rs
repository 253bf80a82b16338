//! What `lowbit.GgufFile` stands on.

use std::path::PathBuf;

use lowbit_formats::gguf;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::Result;

/// An open GGUF file.
#[pyclass(frozen, module = "lowbit._native")]
pub struct GgufReader(gguf::File);

#[pymethods]
impl GgufReader {
    #[new]
    fn new(py: Python, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| gguf::open(path))?))
    }

    fn metadata_json(&self) -> String {
        serde_json::Value::from_iter(self.0.metadata().iter().map(|(key, value)| (key, value.to_json()))).to_string()
    }

    fn names(&self) -> Vec<&str> {
        self.0.tensors().map(|tensor| tensor.name()).chain(self.0.other_tensors().map(|(name, _)| name)).collect()
    }

    /// A tensor's format and shape.
    fn describe(&self, name: &str) -> Result<(&'static str, Vec<usize>)> {
        Ok(self.0.tensor(name).map(|tensor| (tensor.format().name(), tensor.shape().to_vec()))?)
    }

    fn blocks<'py>(&self, py: Python<'py>, name: &str) -> Result<Bound<'py, PyByteArray>> {
        Ok(PyByteArray::new(py, self.0.tensor(name)?.bytes()))
    }
}

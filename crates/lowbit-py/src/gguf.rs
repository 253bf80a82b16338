//! What `lowbit.GgufFile` stands on.

use std::path::PathBuf;

use lowbit_formats::{Format, TensorBuf, gguf};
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

    /// A tensor's format and shape. One with scales beside it gets them into its blocks.
    fn describe(&self, name: &str) -> Result<(&'static str, Vec<usize>)> {
        let tensor = self.0.tensor(name)?;
        let format = if tensor.has_scales() { Format::Nvfp4Scaled } else { tensor.format() };
        Ok((format.name(), tensor.shape().to_vec()))
    }

    fn blocks<'py>(&self, py: Python<'py>, name: &str) -> Result<Bound<'py, PyByteArray>> {
        let tensor = self.0.tensor(name)?;
        Ok(PyByteArray::new(py, tensor.joined().as_ref().map_or(tensor, TensorBuf::data).bytes()))
    }
}

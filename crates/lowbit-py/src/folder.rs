//! What `lowbit.QuantizedFolder` stands on.

use std::path::PathBuf;

use lowbit::TensorData;
use lowbit_model::QuantizedFolder;
use pyo3::prelude::*;

use crate::error::Result;
use crate::named::Where;
use crate::streams::encoders;
use crate::weight::Weight;

/// An open folder with quantized modules.
#[pyclass(frozen, module = "lowbit._native")]
pub struct FolderReader(QuantizedFolder);

#[pymethods]
impl FolderReader {
    #[new]
    fn new(py: Python, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| QuantizedFolder::open(path))?))
    }

    fn names(&self) -> Vec<String> {
        self.0.modules().into()
    }

    /// A module's weight, and under act-order the input that each of its columns takes.
    fn read(&self, py: Python, name: &str, device: Where) -> Result<(Weight, Option<Vec<u32>>)> {
        let threads = encoders(py)?;
        let module = py.detach(|| threads.install(|| self.0.read(name)))?;
        let data = TensorData::new(name, module.format, &module.shape, &module.blocks)?;
        Ok((Weight::load(py, &device.0, data, None)?, module.column_order))
    }
}

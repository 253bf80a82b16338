//! What `lowbit.torch` and `lowbit.vllm` ask of the model runner, so that all read a recipe or a file in the same way.

use std::collections::HashMap;
use std::path::PathBuf;

use lowbit_formats::imatrix;
use lowbit_model::{Placement, Proportions, TensorRole};
use pyo3::prelude::*;

use crate::error::Result;
use crate::host::to_numpy;
use crate::ops::elements::named;

const ROLES: [(&str, TensorRole); 8] = [
    ("embedding", TensorRole::Embedding),
    ("output", TensorRole::Output),
    ("query_or_key", TensorRole::QueryOrKey),
    ("value", TensorRole::Value),
    ("attention_output", TensorRole::AttentionOutput),
    ("router", TensorRole::Router),
    ("gate_or_up", TensorRole::GateOrUp),
    ("down", TensorRole::Down),
];

/// A choice of format for each tensor of a model, named as for `lowbit quantize --type`, with or without `--pure`.
#[pyclass(frozen, module = "lowbit._native")]
pub struct Recipe(lowbit_model::Recipe);

#[pymethods]
impl Recipe {
    #[new]
    fn new(name: &str, pure: bool) -> Result<Self> {
        Ok(Self(if pure { lowbit_model::Recipe::uniform(name.parse()?) } else { name.parse()? }))
    }

    /// The format that a tensor should have, and the one that it gets.
    #[pyo3(signature = (role, layer, shape, *, layers, query_heads_per_kv_head, experts))]
    fn formats(
        &self,
        role: &str,
        layer: Option<usize>,
        shape: Vec<usize>,
        layers: usize,
        query_heads_per_kv_head: usize,
        experts: usize,
    ) -> Result<(&'static str, &'static str)> {
        let model = Proportions { layers, query_heads_per_kv_head, experts };
        let formats = self.0.formats(&Placement { role: named("Recipe", role, &ROLES)?, layer, shape: &shape, model });
        Ok((formats.wanted.name(), formats.used.name()))
    }

    /// Whether it is too coarse to be of use without an importance matrix.
    #[getter]
    fn needs_imatrix(&self) -> bool {
        self.0.needs_imatrix()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// The entries of an importance matrix by their GGUF names, as flat NumPy arrays of float32.
#[pyfunction]
pub fn read_imatrix(py: Python, path: PathBuf) -> Result<HashMap<String, Bound<PyAny>>> {
    let imatrix = py.detach(|| imatrix::open(path))?;
    let entries = imatrix.tensors().filter_map(|name| Some((name, imatrix.get(name)?)));
    entries
        .map(|(name, means)| Ok((name.into(), to_numpy(py, bytemuck::cast_slice(means), "float32", &[means.len()])?)))
        .collect()
}

/// A model as the runner opens it, which refuses whatever would make `lowbit run` compute something else than it should.
#[pyclass(frozen, module = "lowbit._native")]
pub struct Checkpoint(lowbit_model::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(path: PathBuf) -> Result<Self> {
        Ok(Self(lowbit_model::Checkpoint::open(path)?))
    }

    /// The tokens that end a reply.
    fn end_tokens(&self) -> Result<Vec<u32>> {
        Ok(self.0.tokenizer()?.end_tokens().collect())
    }

    /// Its tokenizer, chat templates and sampling as the files of a folder for `transformers`, by their names.
    fn text_files(&self) -> Result<HashMap<&'static str, String>> {
        Ok(self.0.text_files()?.into_iter().map(|(name, json)| (name, json.to_string())).collect())
    }
}

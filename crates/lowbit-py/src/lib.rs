//! The compiled part of the Python package. The comments on its functions are their docstrings, and `_native.pyi` has
//! their types.
#![allow(clippy::too_many_arguments, reason = "they are Python's keywords")]

mod array;
mod call;
mod error;
mod experts;
mod folder;
mod generate;
mod gguf;
mod host;
mod hub;
mod library;
mod link;
mod model;
mod modules;
mod named;
mod ops;
mod quantize;
mod rotation;
mod streams;
mod weight;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use lowbit::{Device, Format};
    use pyo3::prelude::*;

    use crate::error::Result;
    use crate::named::Named;
    #[pymodule_export]
    use crate::{
        experts::Experts,
        folder::FolderReader,
        generate::Model,
        gguf::GgufReader,
        hub::resolve_model,
        link::Link,
        model::{Checkpoint, Recipe, read_imatrix},
        modules::ModuleReader,
        ops::attention::{attention, linear_attention},
        ops::dense::{conv, matmul, pool, upsample},
        ops::elements::{
            binary, concat, copy, gather, index_add, index_select, reduce, scatter, scatter_add, sort, unary,
            where_cond,
        },
        ops::gate::Gate,
        ops::kv_cache::{cache_write, rope},
        ops::producer::Producer,
        ops::products::{combine, embedding, expert_linear, linear, merged_linear, mxfp4_encode, route},
        ops::recurrent::{delta_rule, gated_rms_norm, short_conv},
        ops::rows::{fat_relu, gelu, layer_norm, rms_norm, softmax, swiglu},
        quantize::quantize,
        rotation::Rotation,
        streams::{check_errors, threads},
        weight::Weight,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::streams::forget_at_fork(module.py())
    }

    /// The names of this machine's devices, the best first.
    #[pyfunction]
    fn devices() -> Result<Vec<String>> {
        Ok(Device::all()?.iter().map(Device::to_string).collect())
    }

    /// The names of the weight formats.
    #[pyfunction]
    fn formats() -> Vec<&'static str> {
        Format::ALL.iter().map(|format| format.name()).collect()
    }

    /// The values in a block of a format.
    #[pyfunction]
    fn block_len(format: Named<Format>) -> usize {
        format.0.block_len()
    }

    /// The bytes of a row of `len` values in a format.
    #[pyfunction]
    fn row_bytes(format: Named<Format>, len: usize) -> Result<usize> {
        Ok(format.0.row_bytes(len)?)
    }

    /// Runs the `lowbit` command, and gives its exit status.
    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| lowbit_cli::main(arguments))
    }
}

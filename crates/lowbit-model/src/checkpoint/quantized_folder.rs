//! A folder's quantized modules by their own names, for programs that build the model themselves.

use std::path::Path;

use lowbit_formats::{Format, safetensors};
use serde_json::Value;

use super::module::{self, Module};
use crate::config::Quantization;
use crate::text::read_json;
use crate::{Error, Result, folder};

/// An FP8, NVFP4, compressed-tensors, GPTQ or AWQ folder of any architecture.
pub struct QuantizedFolder {
    weights: safetensors::File,
    quantization: Quantization,
    modules: Vec<String>,
}

/// A module's weight, with the values that the folder has.
#[non_exhaustive]
pub struct QuantizedModule {
    /// The smallest that holds them.
    pub format: Format,
    /// `[N, K]`.
    pub shape: [usize; 2],
    /// The weight's bytes.
    pub blocks: Vec<u8>,
    /// Under act-order, the input that each of its columns takes.
    pub column_order: Option<Vec<u32>>,
}

impl QuantizedFolder {
    /// Refuses a folder that has no quantized module, and by its name a scheme that lowbit does not read.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let config: Value = read_json(&dir.join(folder::CONFIG))?;
        let stated = Quantization::parse(&config)?;
        let weights = safetensors::open(dir)?;
        let quantization = Quantization::of_folder(stated, dir, &weights)?;

        let marks = module::marks(quantization);
        let modules = weights.names().filter_map(|name| marks.iter().find_map(|mark| name.strip_suffix(mark)));
        let mut modules = Vec::from_iter(modules.map(String::from));
        if modules.is_empty() {
            return Err(Error::file(dir, "it has no quantized modules"));
        }
        modules.sort_unstable();
        Ok(Self { weights, quantization, modules })
    }

    /// Their names, such as `model.layers.0.mlp.up_proj`.
    pub fn modules(&self) -> &[String] {
        &self.modules
    }

    /// Refuses a module with a tensor that would change its result, and that is not its bias.
    pub fn read(&self, name: &str) -> Result<QuantizedModule> {
        let module = Module::new(&self.weights, name, self.quantization, None)?;
        let checked = module.check()?;
        let prefix = format!("{name}.");
        let is_unknown = |tensor: &&str| {
            tensor.strip_prefix(&prefix).is_some_and(|rest| !["weight", "bias"].contains(&rest))
                && !folder::is_activation_scale(tensor)
                && !checked.tensors.iter().any(|known| known == tensor)
        };
        if let Some(tensor) = self.weights.names().find(is_unknown) {
            return Err(Error::Unsupported(format!("tensor {tensor}, which this scheme has no use for")));
        }
        let blocks = module.read(checked.format)?;
        Ok(QuantizedModule {
            format: checked.format,
            shape: module.shape(),
            blocks,
            column_order: checked.column_order,
        })
    }
}

//! A model in other formats, written a tensor at a time.

mod folder;
mod importance;
mod plan;
mod scales;
mod sensitivity;
mod size;
mod tensor_type;

use std::path::{Path, PathBuf};

use lowbit_formats::imatrix::Imatrix;
use lowbit_formats::{Format, TensorInfo};

pub use self::plan::QuantizePlan;
pub use self::tensor_type::TensorType;
use crate::{Checkpoint, Progress, Recipe, Result};

/// What [`quantize`] makes.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeOptions<'a> {
    recipe: Recipe,
    imatrix: Option<&'a Imatrix>,
    /// If there is one, it decides the formats of the matrices that the recipe would quantize.
    size: Option<u64>,
    tensor_types: &'a [TensorType],
    max_part_size: Option<u64>,
}

impl<'a> QuantizeOptions<'a> {
    /// The formats of this recipe.
    pub fn new(recipe: Recipe) -> Self {
        Self { recipe, imatrix: None, size: None, tensor_types: &[], max_part_size: None }
    }

    /// The formats that promise the least KL divergence in a GGUF file of at most so many bytes.
    pub fn for_size(bytes: u64, imatrix: &'a Imatrix) -> Self {
        Self { size: Some(bytes), ..Self::new(Recipe::finest_mix()).imatrix(imatrix) }
    }

    /// Has the encoders spend their precision on the columns that meet large activations.
    pub fn imatrix(self, imatrix: &'a Imatrix) -> Self {
        Self { imatrix: Some(imatrix), ..self }
    }

    /// Gives some matrices of a GGUF file formats of their own. The first that matches a matrix decides.
    pub fn tensor_types(self, tensor_types: &'a [TensorType]) -> Self {
        Self { tensor_types, ..self }
    }

    /// Splits a larger GGUF file into parts of at most so many bytes, which are named as llama.cpp names them.
    pub fn max_part_size(self, bytes: u64) -> Self {
        Self { max_part_size: Some(bytes), ..self }
    }
}

/// What [`quantize`] wrote, or a [`QuantizePlan`] will.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Quantized {
    /// The values in all tensors.
    pub weights: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// Each tensor's GGUF name, format and shape.
    pub tensors: Vec<TensorInfo>,
    /// The path and the size of a GGUF file, or of each of its parts. A folder has none.
    pub files: Vec<(PathBuf, u64)>,
    /// The tensors that could not have the format that was asked for.
    pub fallbacks: Vec<Fallback>,
    /// The layers' quantized matrices that the importance matrix, if there is one, says nothing of.
    pub without_importance: Vec<String>,
    /// Sentences that say where llama.cpp will read the file differently, or not at all.
    pub caveats: Vec<String>,
}

impl Quantized {
    /// Stored bits for each value, over the whole model.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights as f64
    }
}

/// A tensor whose rows are no whole number of the wanted format's blocks, or that in `nvfp4` would lack its scale.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fallback {
    /// Its GGUF name.
    pub tensor: String,
    /// What the recipe asks for.
    pub wanted: Format,
    /// What it got.
    pub used: Format,
}

/// Writes `checkpoint` to `out` in other formats. If this fails, a file already at `out` is left whole.
///
/// `out` is a GGUF file, or a new folder if the recipe [makes one](Recipe::makes_a_folder).
pub fn quantize(
    checkpoint: &Checkpoint,
    options: QuantizeOptions,
    out: impl AsRef<Path>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    QuantizePlan::new(checkpoint, options, out, progress)?.write(progress)
}

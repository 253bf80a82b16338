//! One quantized module of a folder, in whichever scheme that has no rotations.

use lowbit_formats::Format;
use lowbit_formats::safetensors::File;

use super::floats::{self, FloatModule};
use super::grid::{self, GridModule};
use crate::config::Quantization;
use crate::{Error, Result};

pub(super) enum Module<'a> {
    Grid(GridModule<'a>),
    Floats(FloatModule<'a>),
}

/// What a module turns out to be.
pub(super) struct Checked {
    /// The smallest that holds its values.
    pub format: Format,
    pub tensors: Vec<String>,
    /// Under act-order, the input that each column of its blocks takes.
    pub column_order: Option<Vec<u32>>,
}

/// Every quantized module has a tensor whose name ends in one of these.
pub(super) fn marks(quantization: Quantization) -> Vec<&'static str> {
    match quantization {
        Quantization::Grid(grid) => vec![grid::scales_suffix(grid.packing)],
        Quantization::Floats(_) => floats::MARKS.into(),
        Quantization::Paro(scheme) if scheme.format == Format::Mxfp4 => vec![".weight_scale"],
        Quantization::Paro(_) => vec![".qweight"],
    }
}

impl<'a> Module<'a> {
    /// One of this `[N, K]`, or else of the one that its tensors imply.
    pub fn new(file: &'a File, name: &'a str, quantization: Quantization, shape: Option<[usize; 2]>) -> Result<Self> {
        Ok(match quantization {
            Quantization::Grid(grid) => {
                let shape = shape.map_or_else(|| GridModule::stored_shape(file, name, grid), Ok)?;
                Self::Grid(GridModule::new(file, name, grid, shape))
            }
            Quantization::Floats(floats) => {
                let shape = shape.map_or_else(|| FloatModule::stored_shape(file, name), Ok)?;
                Self::Floats(FloatModule::new(file, name, floats, shape))
            }
            Quantization::Paro(_) => return Err(Error::Unsupported(format!("module {name} without its rotation"))),
        })
    }

    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Grid(module) => module.shape(),
            Self::Floats(module) => module.shape,
        }
    }

    pub fn check(&self) -> Result<Checked> {
        match self {
            Self::Grid(module) => module.check(),
            Self::Floats(module) => module.check(),
        }
    }

    /// Its blocks. `format` is its own, or for a grid `int8`.
    pub fn read(&self, format: Format) -> Result<Vec<u8>> {
        match self {
            Self::Grid(module) => module.read(format),
            Self::Floats(module) => module.read(),
        }
    }
}

pub(super) fn require_whole_blocks(module: &str, format: Format, columns: usize) -> Result<()> {
    let block = format.block_len();
    if columns.is_multiple_of(block) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("module {module}: {block} does not divide its {columns} inputs")))
}

/// The shape of a tensor of any type, which must be a matrix that is not empty.
pub(super) fn matrix_shape(file: &File, name: &str) -> Result<[usize; 2]> {
    match file.raw_info(name)?.shape[..] {
        [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
        ref shape => Err(Error::Unsupported(format!("{name} of shape {shape:?}, which is no matrix"))),
    }
}

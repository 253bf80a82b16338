//! A module of FP8 or NVFP4, as blocks with the same values.
//!
//! | | codes | scales | the whole's scale |
//! | --- | --- | --- | --- |
//! | FP8 | `weight` | `weight_scale` or `weight_scale_inv`, which multiplies all the same | |
//! | ModelOpt's NVFP4 | `weight` | `weight_scale` | `weight_scale_2` |
//! | compressed-tensors' NVFP4 | `weight_packed` | `weight_scale` | one over `weight_global_scale` |

use lowbit_formats::safetensors::{File, RawInfo};
use lowbit_formats::{Format, fp8, nvfp4};

use super::module::{Checked, matrix_shape, require_whole_blocks};
use crate::config::Floats;
use crate::{Error, Result};

const SCALES: &str = ".weight_scale";
const FP8_BLOCK_SCALES: &str = ".weight_scale_inv";
/// Every module has a tensor whose name ends in one of these.
pub(super) const MARKS: [&str; 2] = [SCALES, FP8_BLOCK_SCALES];
const MODELOPT_SCALE: &str = ".weight_scale_2";
const GLOBAL_SCALE: &str = ".weight_global_scale";
pub(super) const E4M3: &str = "f8_e4m3";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Fp8,
    ModeloptNvfp4,
    CompressedNvfp4,
}

pub(super) struct FloatModule<'a> {
    name: &'a str,
    file: &'a File,
    floats: Floats,
    kind: Kind,
    pub shape: [usize; 2],
}

impl<'a> FloatModule<'a> {
    pub fn new(file: &'a File, name: &'a str, floats: Floats, shape: [usize; 2]) -> Self {
        Self { name, file, floats, kind: Kind::of(file, name), shape }
    }

    /// `[N, K]`, as its codes imply it.
    pub fn stored_shape(file: &File, name: &str) -> Result<[usize; 2]> {
        let kind = Kind::of(file, name);
        let [rows, bytes] = matrix_shape(file, &format!("{name}{}", kind.codes_suffix()))?;
        Ok([rows, if kind == Kind::Fp8 { bytes } else { bytes.saturating_mul(2) }])
    }

    /// Checks all but the values.
    pub fn check(&self) -> Result<Checked> {
        let format = if self.kind == Kind::Fp8 { Format::Fp8 } else { Format::Nvfp4Scaled };
        require_whole_blocks(self.name, format, self.shape[1])?;
        let codes = self.codes();
        self.file.raw(&codes)?;
        let tensors = if self.kind == Kind::Fp8 {
            let scales = self.fp8_scales();
            self.covered(self.file.tensor(&scales)?.shape())?;
            vec![codes.name, scales]
        } else {
            let scales = self.group_scales();
            self.file.raw(&scales)?;
            vec![codes.name, scales.name, self.whole_scale()?.0]
        };
        Ok(Checked { format, tensors, column_order: None })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let Self { name, file, shape, .. } = *self;
        let codes = file.raw(&self.codes())?;
        let weight = if self.kind == Kind::Fp8 {
            let scales = file.tensor(&self.fp8_scales())?;
            fp8::import(name, shape, codes, &scales.to_f32(), self.covered(scales.shape())?)
        } else {
            nvfp4::import(name, shape, codes, file.raw(&self.group_scales())?, self.whole_scale()?.1)
        };
        Ok(weight?.into_bytes())
    }

    fn codes(&self) -> RawInfo {
        let [rows, columns] = self.shape;
        let name = self.tensor_name(self.kind.codes_suffix());
        if self.kind == Kind::Fp8 {
            RawInfo::new(name, E4M3, &self.shape)
        } else {
            RawInfo::new(name, "u8", &[rows, columns / 2])
        }
    }

    fn fp8_scales(&self) -> String {
        let name = self.tensor_name(FP8_BLOCK_SCALES);
        if self.file.contains(&name) { name } else { self.tensor_name(SCALES) }
    }

    fn covered(&self, scales: &[usize]) -> Result<[usize; 2]> {
        covered(&self.fp8_scales(), scales, self.shape, self.floats.block)
    }

    fn group_scales(&self) -> RawInfo {
        let [rows, columns] = self.shape;
        RawInfo::new(self.tensor_name(SCALES), E4M3, &[rows, columns / Format::Nvfp4.group_len()])
    }

    /// The tensor that NVFP4's scale for the whole comes from, and that scale.
    fn whole_scale(&self) -> Result<(String, f32)> {
        let is_inverted = self.kind == Kind::CompressedNvfp4;
        let name = self.tensor_name(if is_inverted { GLOBAL_SCALE } else { MODELOPT_SCALE });
        match self.file.tensor(&name)?.to_f32()[..] {
            [scale] => Ok((name, if is_inverted { scale.recip() } else { scale })),
            _ => Err(Error::Invalid(format!("{name} is not one number"))),
        }
    }

    fn tensor_name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.name)
    }
}

/// The rows and columns of a `matrix` under each of FP8's scales. Those have this `name`, and this `shape` but for
/// dimensions of one.
pub(super) fn covered(
    name: &str,
    shape: &[usize],
    matrix: [usize; 2],
    block: Option<[usize; 2]>,
) -> Result<[usize; 2]> {
    let [rows, columns] = matrix;
    let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&len| len != 1));
    let fits = |&[height, width]: &[usize; 2]| {
        squeezed(shape) == squeezed(&[rows.div_ceil(height.max(1)), columns.div_ceil(width.max(1))])
    };
    block.into_iter().chain([matrix, [1, columns]]).find(fits).ok_or_else(|| {
        let cause = "is neither one scale, one for each row, nor one for each block that the configuration names";
        Error::Unsupported(format!("{name} of shape {shape:?}, which {cause}"))
    })
}

impl Kind {
    fn of(file: &File, module: &str) -> Self {
        let has = |suffix| file.contains(&format!("{module}{suffix}"));
        if has(GLOBAL_SCALE) {
            Self::CompressedNvfp4
        } else if has(MODELOPT_SCALE) {
            Self::ModeloptNvfp4
        } else {
            Self::Fp8
        }
    }

    fn codes_suffix(self) -> &'static str {
        if self == Self::CompressedNvfp4 { ".weight_packed" } else { ".weight" }
    }
}

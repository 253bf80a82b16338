//! ParoQuant and AWQ checkpoints.
//!
//! A ParoQuant layer computes `y = rot(x ⊙ scales) Qᵀ`. A [`RotationData`] is the first part, and Q is a weight in `int4`,
//! `int5` or `mxfp4`. An AWQ layer is an `int4` weight with no rotation.

mod awq;
mod fit;
mod rotation;

pub use rotation::{Givens, RotationData};

use crate::error::{Error, Result, ensure};
use crate::mxfp4::{self, Array};
use crate::safetensors::{self, RawInfo};
use crate::{Format, TensorBuf, TensorData};

/// The channels that are rotated among themselves, and that share a scale in `int4` and `int5`.
pub const GROUP: usize = 128;
/// The most rounds of Givens rotations, which checkpoints call `krot`.
pub const MAX_ROUNDS: usize = 8;

/// The tensors in which a checkpoint stores the `[N, K]` weight of `module`. Fails if they cannot hold that shape.
#[doc(hidden)]
pub fn weight_tensors(module: &str, format: Format, [n, k]: [usize; 2]) -> Result<Vec<RawInfo>> {
    let info = |suffix: &str, dtype, shape: [usize; 2]| RawInfo::new(format!("{module}.{suffix}"), dtype, &shape);
    let groups = k / GROUP;
    let mut tensors = Vec::new();
    let multiple = match format {
        Format::Int4 => 8,
        Format::Int5 => 32,
        Format::Mxfp4 => 1,
        _ => return Err(Error::Unsupported(format!("{format} in a ParoQuant checkpoint"))),
    };
    ensure!(k % GROUP == 0, "{module} has {k} inputs, which {GROUP} does not divide");
    ensure!(n % multiple == 0, "{module} has {n} outputs, and {format} needs a multiple of {multiple}");
    if format == Format::Mxfp4 {
        return Ok(vec![info("weight", "u8", [n, k / 2]), info("weight_scale", "u8", [n, k / 32])]);
    }
    tensors.push(info("scales", "f16", [groups, n]));
    tensors.extend([info("qweight", "i32", [k, n / 8]), info("qzeros", "i32", [groups, n / 8])]);
    if format == Format::Int5 {
        tensors.extend([info("qweight_hi", "i32", [k, n / 32]), info("qzeros_hi", "i32", [groups, n / 32])]);
    }
    Ok(tensors)
}

/// Reads the `[N, K]` weight of `module` from a checkpoint, without changing a value.
pub fn read_weight(file: &safetensors::File, module: &str, format: Format, shape: [usize; 2]) -> Result<TensorBuf> {
    let stored =
        weight_tensors(module, format, shape)?.iter().map(|info| file.raw(info)).collect::<Result<Vec<_>>>()?;
    match format {
        Format::Mxfp4 => mxfp4::import(module, &shape, Array::Plain(stored[0]), Array::Plain(stored[1])),
        _ => {
            TensorBuf::new(module, format, &shape, awq::join(format, shape, &stored).map_err(|e| e.in_tensor(module))?)
        }
    }
}

/// The bytes of each of a matrix's [`weight_tensors`].
#[doc(hidden)]
pub fn export_weight(weight: TensorData) -> Result<Vec<Vec<u8>>> {
    let &[n, k] = weight.shape() else { return Err(Error::Invalid(format!("{weight:?} is no matrix"))) };
    weight_tensors(weight.name(), weight.format(), [n, k])?;
    match weight.format() {
        Format::Mxfp4 => mxfp4::export(weight).map(Vec::from),
        _ => awq::split(weight),
    }
}

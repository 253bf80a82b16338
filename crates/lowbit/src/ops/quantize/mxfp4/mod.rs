//! Encoding to MXFP4's plain arrays.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use std::fmt;
use std::str::FromStr;

use super::grid::Grid;
use crate::error::require;
use crate::stream::Queue;
use crate::{DType, Error, Result, Stream, View, ViewMut};

/// How a block of MXFP4 takes its scale from its largest magnitude. It displays in lower case and parses in any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The largest magnitude lands in `[3.5, 7)`, as with the `Even` mode of AMD's Quark and AITER.
    #[default]
    Rounded,
    /// It lands in `[4, 8)`, as in the OCP standard.
    Floor,
}

/// Encodes each 32 values of a row as a power of two and 32 E2M1 codes, with the same bytes on every device.
///
/// `x` is f32, f16 or bf16 `[…, K]`, `codes` is u8 `[…, K / 2]` with even columns in the low nibbles, and `scales` is u8
/// `[…, K / 32]`. Ties go to the even code. A block with a NaN or an infinity gets the scale 255 and codes of zero.
///
/// ```
/// # use lowbit::{DType, Device, ScaleRule, Tensor, mxfp4_encode};
/// # let stream = Device::cpu().stream()?;
/// let x = Tensor::from_slice(&stream, &[12f32; 32], [1, 32])?;
/// let (mut codes, mut scales) = (Tensor::zeros(&stream, DType::U8, [1, 16])?, Tensor::zeros(&stream, DType::U8, [1, 1])?);
/// mxfp4_encode(&stream, &x, ScaleRule::Rounded, &mut codes, &mut scales)?;
/// // The code 7 is 6, and the scale 128 is 2.
/// assert_eq!((codes.view().to_vec::<u8>(&stream)?, scales.view().to_vec::<u8>(&stream)?), (vec![0x77; 16], vec![128]));
/// # Ok::<(), lowbit::Error>(())
/// ```
pub fn mxfp4_encode<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    rule: ScaleRule,
    codes: impl Into<ViewMut<'a>>,
    scales: impl Into<ViewMut<'a>>,
) -> Result<()> {
    const OP: &str = "mxfp4_encode";
    let (x, codes, scales) = (x.into(), codes.into(), scales.into());
    x.require_floats(stream, OP, "x")?;
    let shape = x.shape();
    let rows = x.rows(OP)?;
    let leading = &shape[..shape.len() - 1];
    let k = rows.shape()[1];
    require!(k % Grid::MXFP4_BLOCK == 0, Shape, OP, "x is {shape:?}, whose rows are no whole blocks of 32");
    for (name, out, len) in [("codes", &codes, k / 2), ("scales", &scales, k / Grid::MXFP4_BLOCK)] {
        out.require_on(stream, OP, name)?;
        require!(out.dtype() == DType::U8, DType, OP, "{name} is {}, not u8", out.dtype());
        let fits = out.shape().split_last() == Some((&len, leading));
        require!(fits, Shape, OP, "{name} is {:?}, but x is {shape:?} and makes {len} a row", out.shape());
    }
    let grid = Grid::mxfp4(rule);
    let codes = codes.rows(OP)?;
    let scales = scales.rows(OP)?;
    match &stream.queue {
        _ if shape.contains(&0) => Ok(()),
        Queue::Cpu(cpu) => cpu::run(cpu, rows, grid, codes, scales),
        Queue::Gpu(queue) => gpu::run(queue, rows, grid, codes, scales),
    }
}

impl fmt::Display for ScaleRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Rounded => "rounded",
            Self::Floor => "floor",
        })
    }
}

impl FromStr for ScaleRule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Rounded, Self::Floor].into_iter().find(|rule| rule.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::UnknownName { what: "scale rule", name: name.into(), expected: "rounded or floor" })
    }
}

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
    encode(stream, x.into(), rule, codes.into(), scales.into(), Order::Plain)
}

/// Like [`mxfp4_encode`], but with the scales as AITER's GEMMs take them, which is what its `e8m0_shuffle` makes.
///
/// All the rows of `x` count as one matrix of M. `scales` is contiguous, `[rows, blocks]`: `rows` is a multiple of 32 from M
/// on, and `blocks` is `K / 32` rounded up to a multiple of 8. AITER rounds M up to a multiple of 256. Each 32 rows by 8
/// blocks lie together, and the padding is 127, a scale of 1. The codes are the plain ones.
pub fn mxfp4_encode_shuffled<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    rule: ScaleRule,
    codes: impl Into<ViewMut<'a>>,
    scales: impl Into<ViewMut<'a>>,
) -> Result<()> {
    encode(stream, x.into(), rule, codes.into(), scales.into(), Order::Shuffled)
}

/// How the scales lie.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Plain,
    Shuffled,
}

/// The rows and the blocks of a tile of shuffled scales.
const SHUFFLED_TILE: [usize; 2] = [32, 8];
const PADDING_SCALE: u8 = 127;

fn encode(stream: &Stream, x: View, rule: ScaleRule, codes: ViewMut, scales: ViewMut, order: Order) -> Result<()> {
    const OP: &str = "mxfp4_encode";
    x.require_floats(stream, OP, "x")?;
    let shape = x.shape();
    let rows = x.rows(OP)?;
    let leading = &shape[..shape.len() - 1];
    let [m, k] = [rows.shape()[0], rows.shape()[1]];
    require!(k % Grid::MXFP4_BLOCK == 0, Shape, OP, "x is {shape:?}, whose rows are no whole blocks of 32");
    let blocks = k / Grid::MXFP4_BLOCK;
    for (name, out, len, order) in [("codes", &codes, k / 2, Order::Plain), ("scales", &scales, blocks, order)] {
        out.require_on(stream, OP, name)?;
        require!(out.dtype() == DType::U8, DType, OP, "{name} is {}, not u8", out.dtype());
        let fits = order == Order::Shuffled || out.shape().split_last() == Some((&len, leading));
        require!(fits, Shape, OP, "{name} is {:?}, but x is {shape:?} and makes {len} a row", out.shape());
    }
    if order == Order::Shuffled {
        let [tile_rows, tile_blocks] = SHUFFLED_TILE;
        let (given, blocks) = (scales.shape(), blocks.next_multiple_of(tile_blocks));
        let fits = matches!(*given, [rows, len] if rows >= m && rows % tile_rows == 0 && len == blocks);
        require!(fits, Shape, OP, "scales is {given:?}, not [a multiple of {tile_rows} from {m} on, {blocks}]");
        let is_dense = given.contains(&0) || scales.strides() == [blocks, 1];
        require!(is_dense, Shape, OP, "scales has the strides {:?}, and is not contiguous", scales.strides());
    }
    let grid = Grid::mxfp4(rule);
    let codes = codes.rows(OP)?;
    let scales = scales.rows(OP)?;
    match &stream.queue {
        _ if scales.shape().contains(&0) => Ok(()),
        Queue::Cpu(cpu) => cpu::run(cpu, rows, grid, codes, scales, order),
        Queue::Gpu(queue) => gpu::run(queue, rows, grid, codes, scales, order),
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

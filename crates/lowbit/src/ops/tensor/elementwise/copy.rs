//! Ops that move elements.

use super::{Function, Map, Scalar, Source, require_same_shape};
use crate::error::require;
use crate::kernel::elements::host::Elements;
use crate::{Element, Result, Stream, View, ViewMut};

/// `out = x`, from any type of number and strides to any other. Views of one type, blocks too, are copied bit for bit.
///
/// A float is rounded to nearest even, by way of f32 if it is narrower, and a NaN stays a NaN. An integer is the low
/// bits of the nearest i64 towards zero, and 0 for a NaN.
pub fn copy<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    let (mut x, mut out) = (x.into(), out.into());
    require_same_shape("copy", &x, &out)?;
    if x.dtype() == out.dtype() {
        (x, out) = (x.bits("copy")?, out.bits("copy")?);
    }
    Map::new("copy", Function::Copy).run(stream, &[Source::Named("x", x)], out)
}

/// Sets every element to `value`, which is converted as by [`copy`].
pub fn fill<'a, T: Element>(stream: &Stream, value: T, out: impl Into<ViewMut<'a>>) -> Result<()> {
    let value = [value];
    let out = out.into();
    let value = Elements::input(View::from_slice(&value, [1])?);
    let whole = T::DTYPE.is_integer() || out.dtype().is_integer();
    let scalar = if whole { Scalar::Whole(value.get(0)) } else { Scalar::Real(value.get(0)) };
    Map { scalars: [scalar; 2], ..Map::new("fill", Function::Fill) }.run(stream, &[], out)
}

/// Copies `parts`, one after another along `dim`, into `out`. Their other dimensions are those of `out`.
pub fn concat<'a>(stream: &Stream, parts: &[View], dim: usize, out: impl Into<ViewMut<'a>>) -> Result<()> {
    const OP: &str = "concat";
    let mut out = out.into();
    let mut end = 0usize;
    let layout = out.layout;
    let whole = layout.shape();
    require!(dim < whole.len(), Shape, OP, "the shape {whole:?} has no dimension {dim}");
    out.require_numbers(stream, OP, "out")?;
    for part in parts {
        part.require_numbers(stream, OP, "a part")?;
        let shape = part.shape();
        let fits = shape.len() == whole.len() && (0..shape.len()).all(|d| d == dim || shape[d] == whole[d]);
        require!(fits, Shape, OP, "a part is {shape:?}, but out is {whole:?}");
        end = end.saturating_add(shape[dim]);
    }
    require!(end == whole[dim], Shape, OP, "the parts add up to {end} in dimension {dim}, but out is {whole:?}");
    let mut start = 0;
    parts.iter().try_for_each(|&part| {
        let range = start..start + part.shape()[dim];
        start = range.end;
        copy(stream, part, out.view_mut().narrow(dim, range)?)
    })
}

/// Copies each head of `x`, which is `[batch, kv_heads, len, d]`, to a run of the heads of `out`, which is
/// `[batch, heads, len, d]`. [`Attention`](crate::Attention) does not need this.
pub fn repeat_heads<'a>(stream: &Stream, x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Result<()> {
    const OP: &str = "repeat_heads";
    let (x, out) = (x.into(), out.into());
    x.require_floats(stream, OP, "x")?;
    out.require_floats(stream, OP, "out")?;
    let (few, all) = (x.shape(), out.shape());
    let fits = few.len() == 4 && all.len() == 4 && all[0] == few[0] && all[2..] == few[2..];
    let fits = fits && all[1].is_multiple_of(few[1]);
    require!(fits, Shape, OP, "out is {all:?}, not x's {few:?} with a multiple of its heads");
    let shape @ [batch, kv_heads, _, len, d] = [few[0], few[1], all[1] / few[1].max(1), few[2], few[3]];
    copy(stream, x.reshape([batch, kv_heads, 1, len, d])?.broadcast(shape)?, out.reshape(shape)?)
}

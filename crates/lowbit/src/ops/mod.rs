//! A folder for each family of ops. An op has its contract and checks in mod.rs, its code for the CPU and for GPUs,
//! and in cases.rs its conformance cases with their plain reference.

pub(crate) mod attention;
pub(crate) mod comm;
pub(crate) mod embedding;
pub(crate) mod linear;
pub(crate) mod moe;
pub(crate) mod norm;
pub(crate) mod quantize;
pub(crate) mod sampling;
pub(crate) mod softmax;
pub(crate) mod tensor;
pub(crate) mod train;

use crate::error::require;
use crate::{Result, Stream, View};

/// Refuses operands, of those present, that are not floats of one shape on the stream's device.
fn require_alike<const N: usize>(
    op: &'static str,
    stream: &Stream,
    names: [&'static str; N],
    views: &[Option<View>; N],
) -> Result<()> {
    let mut first = None;
    for (name, view) in names.into_iter().zip(views) {
        let Some(view) = view else { continue };
        view.require_floats(stream, op, name)?;
        let (other, shape) = *first.get_or_insert((name, view.shape()));
        require!(view.shape() == shape, Shape, op, "{name} is {:?}, but {other} is {shape:?}", view.shape());
    }
    Ok(())
}

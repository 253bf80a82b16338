//! A matmul's prologue, which is what happens to activations on their way to a weight: ParoQuant's rotation, and
//! quantization.

pub(super) mod by_token;
pub(super) mod cpu;
pub(crate) mod gpu;
mod plan;
pub(crate) mod prepare;
pub(crate) mod producer;

use super::operand::Operand;
use super::{Activations, Input};
use crate::error::require;
use crate::{Format, Result, Rotation, Stream};

/// Whether int8 activations with these dimensions before their last are kept as their values in bf16.
pub(super) fn widens_int8(stream: &Stream, leading: &[usize]) -> bool {
    let rows = leading.iter().fold(1, |rows: usize, &len| rows.saturating_mul(len));
    stream.device().0.as_ref().is_some_and(|gpu| Operand::widens_int8(gpu.arch(), rows))
}

/// The checked treatment of one matmul's activations.
#[derive(Clone, Copy)]
pub(crate) struct Prologue<'a> {
    /// Never `Auto`.
    pub activations: Activations,
    rotation: Option<&'a Rotation>,
    /// Whether it takes a pass of its own. The matmuls round to floats, to the codes of `Int8` and to
    /// `Int8Hadamard` themselves.
    pub is_needed: bool,
}

impl<'a> Prologue<'a> {
    /// For a weight of this format, whose columns `x` is known to have.
    pub fn new(
        stream: &Stream,
        op: &'static str,
        x: &Input,
        format: Format,
        asked: Activations,
        rotation: Option<&'a Rotation>,
    ) -> Result<Self> {
        let activations = x.encoding.unwrap_or(asked.resolve(stream, format));
        let agrees = x.encoding.is_none() || asked == activations || asked == Activations::Auto;
        require!(agrees, Argument, op, "x is {activations}, not {asked}");
        let named = x.encoding.unwrap_or(asked);
        let takes_any_format = matches!(named, Activations::Auto | Activations::Native);
        require!(
            takes_any_format || !format.is_dense(),
            Argument,
            op,
            "{named} activations need a block format, not {format}"
        );
        let meets_integers = activations != Activations::Int8 || format.has_integer_codes();
        require!(meets_integers, Argument, op, "int8 activations need integer codes, and those of {format} are floats");
        if let Some(rotation) = rotation {
            stream.require_here(op, "the rotation", rotation.gpu())?;
            require!(x.encoding.is_none(), Argument, op, "x is encoded already, and cannot be rotated");
            let channels = rotation.columns();
            require!(x.columns() == Some(channels), Shape, op, "x is {x}, but the rotation has {channels} channels");
        }
        let rounds = match activations {
            _ if x.encoding.is_some() => false,
            Activations::Native | Activations::Int8Hadamard => false,
            Activations::Int8 => widens_int8(stream, x.leading()),
            _ => true,
        };
        Ok(Self { activations, rotation, is_needed: rounds || rotation.is_some() })
    }

    /// Whether all that it does is round floats to MXFP4 or to int8, as a main loop can.
    pub(crate) fn only_encodes(&self, operand: Operand) -> bool {
        let rounds_to_mxfp4 = self.activations == Activations::Mxfp4 && self.is_needed;
        self.rotation.is_none() && (rounds_to_mxfp4 || operand == Operand::Int8)
    }

    /// Whether a GPU has a launch for it, in which a producer can run too.
    pub(super) fn can_fuse(&self) -> bool {
        self.is_needed || self.activations == Activations::Int8
    }

    /// With no rotation.
    pub(super) fn rounding(activations: Activations) -> Self {
        Self { activations, rotation: None, is_needed: true }
    }
}

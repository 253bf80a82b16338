use std::f64::consts::TAU;

use super::{POSITIONS, Part, Pass, dimensions};
use crate::error::require;
use crate::{Position, Result, Stream, View, ViewMut};

/// A GPU keeps one token's sines and cosines in shared memory.
pub(super) const MAX_PAIRS: usize = 512;

/// Which two of a head's R rotary channels make pair `i`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// `i` and `i + R/2`, as in Hugging Face's checkpoints.
    #[default]
    HalfSplit,
    /// `2i` and `2i + 1`, as in GGUF files of the llama architecture.
    Interleaved,
}

/// Rotary position embedding: rotates pair `i` of each head by the angle `position · base^(−2i/R) / factors[i]`.
///
/// Angles are reduced in f64, so far positions are as accurate as near ones.
///
/// ```
/// # use lowbit::{Device, Rope, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let mut x = Tensor::from_slice(&stream, &[1f32, 0.0], [1, 1, 2])?;
/// Rope::new(10_000.0).run_in_place(&stream, 3, &mut x)?;
/// assert!((x.view().to_vec::<f32>(&stream)?[1] - 3f32.sin()).abs() < 1e-6);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// It has no effect beside a table.
    base: f32,
    /// The cosines and the sines.
    pub(super) table: Option<[View<'a>; 2]>,
    pub(super) pairing: Pairing,
    rotary_dim: Option<usize>,
    pub(super) factors: Option<View<'a>>,
    pub(super) magnitude: f32,
}

impl<'a> Rope<'a> {
    /// A rotation of all channels, paired as [`Pairing::HalfSplit`].
    pub fn new(base: f32) -> Self {
        Self { base, table: None, pairing: Pairing::HalfSplit, rotary_dim: None, factors: None, magnitude: 1.0 }
    }

    /// A rotation of the first R channels by any angles. `cos` and `sin` are `[positions, R/2]`, in any float types.
    ///
    /// A token whose position on the device is past the table is left out, and the next synchronization reports it.
    pub fn from_table(cos: impl Into<View<'a>>, sin: impl Into<View<'a>>) -> Self {
        Self { table: Some([cos.into(), sin.into()]), ..Self::new(1.0) }
    }

    /// Chooses which channels make a pair.
    pub fn pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// Rotates only the first R channels of a head. R is even and at most 1024.
    pub fn rotary_dim(self, channels: usize) -> Self {
        Self { rotary_dim: Some(channels), ..self }
    }

    /// Divides each pair's frequency by a factor, as Llama 3 does. `factors` is `[R/2]`, in any float type.
    ///
    /// A pair whose factor is infinite, or as large as 10³⁰, is not rotated.
    pub fn factors(self, factors: impl Into<View<'a>>) -> Self {
        Self { factors: Some(factors.into()), ..self }
    }

    /// Multiplies the cosines and sines, as the attention factor of YaRN and LongRoPE does. The channels past the first
    /// R stay as they are.
    pub fn magnitude(self, magnitude: f32) -> Self {
        Self { magnitude, ..self }
    }

    /// Rotates `x`, which is `[tokens, heads, d]` of f32, f16 or bf16.
    ///
    /// `position` is the first token's, or a tensor of shape `[tokens]` with each token's. Positions are below 2³².
    pub fn run_in_place<'b>(
        &self,
        stream: &Stream,
        position: impl Into<Position<'b>>,
        x: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        const OP: &str = "rope";
        let (out, position) = (x.into(), position.into());
        let [tokens, heads, d] = dimensions(OP, stream, "x", out.view())?;
        let out = out.reshape([1, tokens, heads, d])?;
        let parts = &mut [Part { x: None, out, norm: None, rotated: true, cached: false }];
        Pass { parts, tokens, d, rope: Some(*self), position, slots: None, limit: POSITIONS }.run(OP, stream)
    }

    pub(super) fn check(&self, op: &'static str, stream: &Stream, d: usize) -> Result<()> {
        let Self { base, magnitude, .. } = *self;
        require!(magnitude.is_finite(), Argument, op, "the magnitude is {magnitude}");
        self.check_table(op, stream)?;
        let channels = self.channels(d);
        let most = d.min(2 * MAX_PAIRS);
        require!(base.is_finite() && base >= 1.0, Argument, op, "the base is {base}, not a number from 1 up");
        let fits = channels.is_multiple_of(2) && channels <= most;
        require!(fits, Argument, op, "the rotary dimension is {channels}, not an even number up to {most}");
        let Some(factors) = self.factors else { return Ok(()) };
        let shape = factors.shape();
        let pairs = channels / 2;
        require!(shape == [pairs], Shape, op, "factors is {shape:?}, but there are {pairs} pairs");
        factors.require_floats(stream, op, "factors")
    }

    fn check_table(&self, op: &'static str, stream: &Stream) -> Result<()> {
        let Some([cos, sin]) = self.table else { return Ok(()) };
        crate::ops::require_alike(op, stream, ["cos", "sin"], &[Some(cos), Some(sin)])?;
        let shape = cos.shape();
        require!(shape.len() == 2, Shape, op, "cos is {shape:?}, not [positions, pairs]");
        if let Some(channels) = self.rotary_dim {
            require!(shape[1] == channels / 2, Shape, op, "cos is {shape:?}, but the rotary dimension is {channels}");
        }
        require!(self.factors.is_none(), Argument, op, "a table has no frequencies for factors to divide");
        Ok(())
    }

    /// R, for a head of `d`.
    fn channels(&self, d: usize) -> usize {
        self.rotary_dim.or(self.table.map(|[cos, _]| cos.shape()[1].saturating_mul(2))).unwrap_or(d)
    }

    /// How many pairs of a head of `d` are rotated.
    pub(super) fn pairs(&self, d: usize) -> usize {
        self.channels(d) / 2
    }

    /// The first position that it has no angles for.
    pub(super) fn position_limit(&self) -> usize {
        self.table.map_or(POSITIONS, |[cos, _]| cos.shape()[0])
    }

    /// The turns that a pair makes for each position, before its factor.
    pub(super) fn frequency(&self, d: usize, pair: usize) -> f64 {
        f64::from(self.base).powf(-(pair as f64) / self.pairs(d) as f64) / TAU
    }
}

impl Pairing {
    /// From one pair's first channel to the next pair's, and to its own second channel.
    pub(super) fn steps(self, pairs: usize) -> [usize; 2] {
        match self {
            Self::HalfSplit => [1, pairs],
            Self::Interleaved => [2, 1],
        }
    }
}

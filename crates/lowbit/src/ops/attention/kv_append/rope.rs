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
    base: f32,
    pub(super) pairing: Pairing,
    rotary_dim: Option<usize>,
    pub(super) factors: Option<View<'a>>,
}

impl<'a> Rope<'a> {
    /// A rotation of all channels, paired as [`Pairing::HalfSplit`].
    pub fn new(base: f32) -> Self {
        Self { base, pairing: Pairing::HalfSplit, rotary_dim: None, factors: None }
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
    pub fn factors(self, factors: impl Into<View<'a>>) -> Self {
        Self { factors: Some(factors.into()), ..self }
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
        let base = self.base;
        let channels = self.rotary_dim.unwrap_or(d);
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

    /// How many pairs of a head of `d` are rotated.
    pub(super) fn pairs(&self, d: usize) -> usize {
        self.rotary_dim.unwrap_or(d) / 2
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

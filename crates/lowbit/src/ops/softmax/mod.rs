//! Softmax and the causal mask, for scores that are kept in memory.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::kernel::fold::fold;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Result, Stream, View, ViewMut};

/// `y = softmax(scale · x)`, over the last dimension. A row with nothing but −∞ gives zeros.
///
/// ```
/// # use lowbit::{Device, Softmax, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let mut scores = Tensor::from_slice(&stream, &[7f32; 4], [2, 2])?;
/// Softmax::new().causal().run_in_place(&stream, &mut scores)?;
/// assert_eq!(scores.view().to_vec::<f32>(&stream)?, [1.0, 0.0, 0.5, 0.5]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    scale: f32,
    causal: bool,
}

/// Views of one shape, which has three dimensions. Without `x`, the input is `y`.
struct Scores<'a> {
    x: Option<View<'a>>,
    y: ViewMut<'a>,
    /// The rows of each causal matrix. One row sees all its scores, so 1 also stands for no mask.
    queries: usize,
}

impl Softmax {
    /// With a scale of 1 and no mask.
    pub fn new() -> Self {
        Self { scale: 1.0, causal: false }
    }

    /// Replaces the scale, which must be above zero.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Takes the scores that [`causal_mask`] would hide as −∞, whatever they hold.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// `x` and `y` have one shape, and each is f32, f16 or bf16.
    pub fn run<'a>(&self, stream: &Stream, x: impl Into<View<'a>>, y: impl Into<ViewMut<'a>>) -> Result<()> {
        self.soften(stream, Some(x.into()), y.into())
    }

    /// Replaces each row of `x` with its softmax.
    pub fn run_in_place<'a>(&self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
        self.soften(stream, None, x.into())
    }

    fn soften<'a>(&self, stream: &Stream, x: Option<View<'a>>, y: ViewMut<'a>) -> Result<()> {
        const OP: &str = "softmax";
        // Kernels take their exponentials in base 2.
        let given = self.scale;
        let scale = self.scale * std::f32::consts::LOG2_E;
        require!(scale.is_finite() && scale > 0.0, Argument, OP, "the scale is {given}, not a number above 0");
        let scores = Scores::new(OP, stream, x, y, self.causal)?;
        match &stream.queue {
            _ if scores.y.shape().contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::softmax(cpu, scores, scale),
            Queue::Gpu(queue) => gpu::run(queue, scores, Some(scale)),
        }
    }
}

impl Default for Softmax {
    fn default() -> Self {
        Self::new()
    }
}

/// Sets to −∞ the scores of the keys after each query. `x` is `[…, queries, keys]` of any float type, and its last
/// query is aligned with its last key.
pub fn causal_mask<'a>(stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
    let scores = Scores::new("causal_mask", stream, None, x.into(), true)?;
    match &stream.queue {
        _ if scores.y.shape().contains(&0) => Ok(()),
        Queue::Cpu(cpu) => cpu::causal_mask(cpu, scores),
        Queue::Gpu(queue) => gpu::run(queue, scores, None),
    }
}

impl<'a> Scores<'a> {
    fn new(op: &'static str, stream: &Stream, x: Option<View<'a>>, y: ViewMut<'a>, causal: bool) -> Result<Self> {
        let views = [x, Some(y.view())];
        let given = y.shape();
        super::require_alike(op, stream, ["x", if x.is_some() { "y" } else { "x" }], &views)?;
        require!(!causal || given.len() >= 2, Shape, op, "x is {given:?}, not […, queries, keys]");
        let queries = if causal { given[given.len() - 2] } else { 1 };
        let shape = fold::<3, _>(op, &views)?;
        require!(shape[2] <= MAX_EXTENT, Shape, op, "rows are {} long; the limit is {MAX_EXTENT}", shape[2]);
        Ok(Self { x: x.map(|x| x.reshape(shape)).transpose()?, y: y.reshape(shape)?, queries })
    }
}

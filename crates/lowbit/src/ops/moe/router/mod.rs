//! The two ends of a mixture of experts: choosing each token's experts, and adding up what they give.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut};

const MAX_EXPERTS: usize = 1024;

/// Chooses each token's experts: a softmax over its logits, of which the largest k are kept, in one launch.
///
/// Experts come best first, and of equal logits the lower index wins. A token's ids are always distinct and in range;
/// if its logits hold a NaN or +∞, its weights are NaN.
///
/// ```
/// # use lowbit::{DType, Device, Router, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let logits = Tensor::from_slice(&stream, &[0f32, 5.0, 1.0, 5.0], [1, 4])?;
/// let (mut ids, mut shares) = (Tensor::zeros(&stream, DType::U32, [1, 2])?, Tensor::zeros(&stream, DType::F32, [1, 2])?);
/// Router::new().renormalize().run(&stream, &logits, &mut ids, &mut shares)?;
/// assert_eq!((ids.view().to_vec::<u32>(&stream)?, shares.view().to_vec::<f32>(&stream)?), (vec![1, 3], vec![0.5; 2]));
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Router {
    renormalize: bool,
}

impl Router {
    /// The weights are the chosen experts' shares of the softmax over all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Scales each token's weights so that they add up to one.
    pub fn renormalize(self) -> Self {
        Self { renormalize: true }
    }

    /// `logits` is `[tokens, experts]`, with at most 1,024 experts. `ids` is `[tokens, k]` of u32, and `weights` is
    /// `[tokens, k]`. The logits and the weights have any float type.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'a>>,
        ids: impl Into<ViewMut<'a>>,
        weights: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        const OP: &str = "router";
        let (logits, ids, weights) = (logits.into(), ids.into(), weights.into());
        logits.require_floats(stream, OP, "logits")?;
        weights.require_floats(stream, OP, "weights")?;
        ids.require_indices(stream, OP, "ids")?;
        let (all, chosen) = (logits.shape(), ids.shape());
        require!(all.len() == 2, Shape, OP, "logits is {all:?}, not [tokens, experts]");
        let (tokens, experts) = (all[0], all[1]);
        require!(chosen.len() == 2 && chosen[0] == tokens, Shape, OP, "ids is {chosen:?}, not [{tokens}, k]");
        require!(weights.shape() == chosen, Shape, OP, "weights is {:?}, but ids is {chosen:?}", weights.shape());
        require!(experts <= MAX_EXPERTS, Shape, OP, "{experts} experts are over the limit of {MAX_EXPERTS}");
        let k = chosen[1];
        require!(k <= experts, Shape, OP, "{k} experts cannot be chosen from {experts}");
        // How many of the best experts share a weight of one.
        let sharing = if self.renormalize { k } else { experts };
        match &stream.queue {
            _ if chosen.contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::route(cpu, logits, sharing, ids, weights),
            Queue::Gpu(queue) => gpu::route(queue, logits, sharing, ids, weights),
        }
    }
}

/// `y[t] = Σ weights[t, j] · outputs[t, j]`, added in f32 in the order of `j`, in one launch.
///
/// `outputs` is `[tokens, k, N]`, `weights` is `[tokens, k]` and `y` is `[tokens, N]`, each of any float type.
pub fn combine<'a>(
    stream: &Stream,
    outputs: impl Into<View<'a>>,
    weights: impl Into<View<'a>>,
    y: impl Into<ViewMut<'a>>,
) -> Result<()> {
    const OP: &str = "combine";
    let (outputs, weights, y) = (outputs.into(), weights.into(), y.into());
    outputs.require_floats(stream, OP, "outputs")?;
    weights.require_floats(stream, OP, "weights")?;
    y.require_floats(stream, OP, "y")?;
    let all = outputs.shape();
    require!(all.len() == 3, Shape, OP, "outputs is {all:?}, not [tokens, k, N]");
    require!(weights.shape() == &all[..2], Shape, OP, "weights is {:?}, but outputs is {all:?}", weights.shape());
    require!(y.shape() == [all[0], all[2]], Shape, OP, "y is {:?}, but outputs is {all:?}", y.shape());
    match &stream.queue {
        _ if y.shape().contains(&0) => Ok(()),
        Queue::Cpu(cpu) => cpu::combine(cpu, outputs, weights, y),
        Queue::Gpu(queue) => gpu::combine(queue, outputs, weights, y),
    }
}

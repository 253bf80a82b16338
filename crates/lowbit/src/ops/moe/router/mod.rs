//! The two ends of a mixture of experts: choosing each token's experts, and adding up what they give.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;

use crate::error::require;
use crate::stream::Queue;
use crate::{Result, Stream, View, ViewMut};

const MAX_EXPERTS: usize = 1024;

/// Chooses each token's experts: the k with the largest scores, which are a softmax over its logits, in one launch.
///
/// Experts come best first, and of equal logits the lower index wins. A token's ids are always distinct and in range;
/// if its logits hold a NaN, or +∞ under a softmax, its weights hold a NaN.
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
#[derive(Clone, Copy, Debug)]
pub struct Router<'a> {
    sigmoid: bool,
    selection_bias: Option<View<'a>>,
    renormalize: bool,
    epsilon: f32,
    scale: f32,
    expert_scales: Option<View<'a>>,
}

impl Default for Router<'_> {
    fn default() -> Self {
        Self { sigmoid: false, selection_bias: None, renormalize: false, epsilon: 0.0, scale: 1.0, expert_scales: None }
    }
}

impl<'a> Router<'a> {
    /// The weights are the chosen experts' shares of the softmax over all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes each score the sigmoid of its logit.
    pub fn sigmoid(self) -> Self {
        Self { sigmoid: true, ..self }
    }

    /// Chooses and orders the experts by their scores plus this bias, `[experts]`. The weights do not have it.
    pub fn selection_bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { selection_bias: Some(bias.into()), ..self }
    }

    /// Scales each token's weights so that they add up to one.
    pub fn renormalize(self) -> Self {
        Self { renormalize: true, ..self }
    }

    /// Adds to the sum of the chosen scores, which [`renormalize`](Self::renormalize) divides by.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Multiplies the weights, after they are renormalized.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Multiplies each weight by its expert's element of `scales`, `[experts]`, after it is renormalized.
    pub fn expert_scales(self, scales: impl Into<View<'a>>) -> Self {
        Self { expert_scales: Some(scales.into()), ..self }
    }

    /// `logits` is `[tokens, experts]`, with at most 1,024 experts. `ids` is `[tokens, k]` of u32, and `weights` is
    /// `[tokens, k]`. All but the ids have any float type.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'b>>,
        ids: impl Into<ViewMut<'b>>,
        weights: impl Into<ViewMut<'b>>,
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
        for (name, vector) in [("the selection bias", self.selection_bias), ("expert_scales", self.expert_scales)] {
            let Some(vector) = vector else { continue };
            vector.require_floats(stream, OP, name)?;
            require!(vector.shape() == [experts], Shape, OP, "{name} is {:?}, not [{experts}]", vector.shape());
        }
        let Self { epsilon, scale, .. } = *self;
        require!(
            epsilon.is_finite() && epsilon >= 0.0,
            Argument,
            OP,
            "epsilon is {epsilon}, not finite and zero or more"
        );
        require!(scale.is_finite(), Argument, OP, "the scale is {scale}");
        match &stream.queue {
            _ if chosen.contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::route(cpu, self, logits, ids, weights),
            Queue::Gpu(queue) => gpu::route(queue, self, logits, ids, weights),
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

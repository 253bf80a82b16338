//! Linear layers, several of which may share an input and a launch.

use lowbit::{Activations, Linear, MergedLinear, Producer, Rotation, Stream, Tensor, View, ViewMut, Weight};

use crate::Result;

/// The most GEMMs in one [`MergedLinear`].
const MAX_PARTS: usize = 3;

/// Linear layers of one input whose outputs lie side by side. They are one launch, and neighbours of one format that
/// have no rotations are one weight.
pub(crate) struct Projection {
    pub(super) parts: Vec<Part>,
    /// Whether its two parts are a gate and an up projection, and the result their SwiGLU.
    pub(super) gates_parts: bool,
}

pub(super) struct Part {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    pub rotation: Option<Rotation>,
    pub activations: Activations,
    /// Whether a GPU must not round the weight.
    pub exact: bool,
}

impl Projection {
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.parts.iter().map(|part| &part.weight)
    }

    /// Whether its input is rotated or rounded by a launch of its own, which a [`Producer`] can share.
    pub fn has_prologue(&self) -> bool {
        let Part { rotation, activations, .. } = &self.parts[0];
        rotation.is_some() || !matches!(activations, Activations::Auto | Activations::Native | Activations::Int8)
    }

    pub fn run(&self, stream: &Stream, x: View, y: ViewMut) -> Result<()> {
        Ok(self.merged(&self.linears()).run(stream, x, y)?)
    }

    pub fn run_after<'a>(&self, stream: &Stream, producer: Producer<'a>, x: ViewMut<'a>, y: ViewMut<'a>) -> Result<()> {
        Ok(self.merged(&self.linears()).run_after(stream, producer, x, y)?)
    }

    fn merged<'a>(&self, linears: &'a [Linear<'a>]) -> MergedLinear<'a> {
        let merged = MergedLinear::new(&linears[..self.parts.len()]);
        if self.gates_parts { merged.gated() } else { merged }
    }

    /// The last is repeated to fill the array, which spares a step the allocation.
    fn linears(&self) -> [Linear<'_>; MAX_PARTS] {
        std::array::from_fn(|index| self.parts[index.min(self.parts.len() - 1)].linear())
    }
}

impl Part {
    fn linear(&self) -> Linear<'_> {
        let mut linear = Linear::new(&self.weight).activations(self.activations);
        if let Some(bias) = &self.bias {
            linear = linear.bias(bias);
        }
        if let Some(rotation) = &self.rotation {
            linear = linear.rotation(rotation);
        }
        if self.exact { linear.exact_weights() } else { linear }
    }
}

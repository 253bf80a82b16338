//! Linear layers, several of which may share an input and a launch.

use lowbit::{Activations, Gate, Linear, MergedLinear, Producer, Rotation, Tensor, View, ViewMut, Weight};

use super::Pass;
use crate::Result;
use crate::schema::Slot;

/// The most GEMMs in one [`MergedLinear`].
const MAX_PARTS: usize = 3;

/// Linear layers of one input whose outputs lie side by side. Up to three are one launch, and neighbours of one format
/// that have no rotations are one weight.
pub(crate) struct Projection {
    /// What it was loaded from.
    pub(super) slots: Vec<Slot>,
    pub(super) parts: Vec<Part>,
    /// What makes the result of a gate and an up projection, which are two parts or one gated weight.
    pub(super) function: Option<Gate>,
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

    /// The outputs of `other` follow its own.
    pub(super) fn beside(mut self, other: Self) -> Self {
        self.slots.extend(other.slots);
        self.parts.extend(other.parts);
        self
    }

    /// Whether its input is rotated or rounded by a launch of its own, which a [`Producer`] can share.
    pub fn has_prologue(&self) -> bool {
        let Part { rotation, activations, .. } = &self.parts[0];
        rotation.is_some() || !matches!(activations, Activations::Auto | Activations::Native | Activations::Int8)
    }

    pub fn run(&self, pass: &Pass, x: View, mut y: ViewMut) -> Result<()> {
        self.launch(0, &mut y, |merged, y| merged.run(pass.stream, x, y))?;
        self.finish(pass, x, y)
    }

    pub fn run_after(&self, pass: &Pass, producer: Producer, mut x: ViewMut, mut y: ViewMut) -> Result<()> {
        self.launch(0, &mut y, |merged, y| merged.run_after(pass.stream, producer, x.view_mut(), y))?;
        self.finish(pass, x.view(), y)
    }

    /// Runs the parts that the first launch had no room for.
    fn finish(&self, pass: &Pass, x: View, mut y: ViewMut) -> Result<()> {
        for first in (MAX_PARTS..self.parts.len()).step_by(MAX_PARTS) {
            self.launch(first, &mut y, |merged, y| merged.run(pass.stream, x, y))?;
        }
        pass.show(&self.slots, x, None)
    }

    /// Gives `run` as many parts from `first` on as one launch takes, and their columns of `y`.
    fn launch<'y>(
        &self,
        first: usize,
        y: &'y mut ViewMut,
        run: impl FnOnce(MergedLinear, ViewMut<'y>) -> lowbit::Result<()>,
    ) -> Result<()> {
        let parts = &self.parts[first..self.parts.len().min(first + MAX_PARTS)];
        // The last is repeated to fill the array, which spares a step the allocation.
        let mut linears: [_; MAX_PARTS] = std::array::from_fn(|index| parts[index.min(parts.len() - 1)].linear());
        let rows = |parts: &[Part]| parts.iter().map(|part| part.weight.rows()).sum::<usize>();
        Ok(match self.function {
            Some(function) if parts.len() == 2 => {
                run(MergedLinear::new(&linears[..2]).gated().gate(function), y.view_mut())
            }
            Some(function) => {
                linears[0] = linears[0].gate(function);
                run(MergedLinear::new(&linears[..1]), y.view_mut())
            }
            None => {
                let start = rows(&self.parts[..first]);
                run(MergedLinear::new(&linears[..parts.len()]), y.view_mut().narrow(1, start..start + rows(parts))?)
            }
        }?)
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

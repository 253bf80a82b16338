//! Linear layers, several of which may share an input and a launch.

use std::ops::Range;
use std::sync::PoisonError;

use lowbit::{Activations, Gate, Linear, MergedLinear, Producer, Rotation, Stream, Tensor, View, ViewMut, Weight};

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
    pub order: Option<ColumnOrder>,
    pub activations: Activations,
    /// Whether a GPU must not round the weight.
    pub exact: bool,
}

/// The input that each column takes, in a weight whose columns GPTQ's act-order has had sorted by group.
pub(super) struct ColumnOrder {
    inputs: Vec<u32>,
    on_device: Tensor,
}

impl ColumnOrder {
    pub fn new(stream: &Stream, inputs: &[u32]) -> Result<Self> {
        Ok(Self { inputs: inputs.into(), on_device: Tensor::from_slice(stream, inputs, [inputs.len()])? })
    }
}

impl Projection {
    /// Each with what its input is rounded to.
    pub fn weights(&self) -> impl Iterator<Item = (&Weight, Activations)> {
        self.parts.iter().map(|part| (&part.weight, part.activations))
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
        rotation.is_some()
            || !matches!(activations, Activations::Auto | Activations::Native | Activations::Int8Hadamard)
    }

    pub fn folds_norm(&self, tokens: usize) -> bool {
        matches!(&self.parts[..], [only] if only.linear().folds_norm(tokens))
    }

    /// The inputs of a token that it puts in another order.
    pub fn reordered_width(&self) -> usize {
        self.parts.iter().filter_map(Part::inputs).map(<[_]>::len).max().unwrap_or(0)
    }

    pub fn run(&self, pass: &Pass, x: View, y: ViewMut) -> Result<()> {
        self.run_from(0, pass, x, y)
    }

    pub fn run_after(&self, pass: &Pass, producer: Producer, mut x: ViewMut, mut y: ViewMut) -> Result<()> {
        if self.parts[0].order.is_some() {
            producer.run(pass.stream, x.view_mut())?;
            return self.run(pass, x.view(), y);
        }
        let first = self.launch_at(0);
        self.launch(first.clone(), &mut y, |merged, y| merged.run_after(pass.stream, producer, x.view_mut(), y))?;
        self.run_from(first.end, pass, x.view(), y)
    }

    /// Runs the parts from `first` on.
    fn run_from(&self, mut first: usize, pass: &Pass, x: View, mut y: ViewMut) -> Result<()> {
        while let Some(part) = self.parts.get(first) {
            let parts = self.launch_at(first);
            first = parts.end;
            let Some(order) = &part.order else {
                self.launch(parts, &mut y, |merged, y| merged.run(pass.stream, x, y))?;
                continue;
            };
            let shape = [x.shape()[0], order.inputs.len()];
            let mut buffer = pass.reordered.lock().unwrap_or_else(PoisonError::into_inner);
            lowbit::index_select(pass.stream, x, 1, &order.on_device, buffer.view_mut(shape)?)?;
            let reordered = buffer.view(shape)?;
            self.launch(parts, &mut y, |merged, y| merged.run(pass.stream, reordered, y))?;
        }
        pass.show(&self.slots, x, None)
    }

    /// As many parts from `first` on as one launch takes. They have one order of columns.
    fn launch_at(&self, first: usize) -> Range<usize> {
        let shares_input = |part: &&Part| part.inputs() == self.parts[first].inputs();
        first..first + 1 + self.parts[first + 1..].iter().take(MAX_PARTS - 1).take_while(shares_input).count()
    }

    /// Gives `run` some of the parts, and their columns of `y`.
    fn launch<'y>(
        &self,
        parts: Range<usize>,
        y: &'y mut ViewMut,
        run: impl FnOnce(MergedLinear, ViewMut<'y>) -> lowbit::Result<()>,
    ) -> Result<()> {
        let first = parts.start;
        let parts = &self.parts[parts];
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
    fn inputs(&self) -> Option<&[u32]> {
        self.order.as_ref().map(|order| &order.inputs[..])
    }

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

//! An MoE's experts, which are gated MLPs.

use lowbit::{Activations, DType, ExpertLinear, Gate, Rotation, Stream, Tensor, View, ViewMut};

use super::{Buffer, Loader, Pass};
use crate::Result;
use crate::schema::{EXPERTS, Slot};
use crate::spec::MoeSpec;

pub(super) struct Experts {
    top_k: usize,
    width: usize,
    function: Gate,
    gate_up: GateUp,
    down: ExpertProjection,
}

/// The gates and up projections, which take one pass if they have one format and one order of columns.
enum GateUp {
    Fused(Box<ExpertProjection>),
    Separate(Box<[ExpertProjection; 2]>),
}

struct ExpertProjection {
    /// What it was loaded from.
    slots: Vec<Slot>,
    experts: lowbit::Experts,
    /// `[experts, N]`, or `[2, experts, N]` for the gates and the up projections.
    bias: Option<Tensor>,
    rotation: Option<Rotation>,
    /// `[experts, K]`: under act-order, the input that each column takes.
    orders: Option<Tensor>,
    activations: Activations,
}

/// Each has a row for each expert that each token goes to.
pub(super) struct Buffers {
    /// The results of separate gates and up projections.
    gate_up: Buffer,
    activated: Buffer,
    outputs: Buffer,
    reordered: Reordered,
}

/// Under act-order, the order of each chosen expert, and its input in that order.
struct Reordered {
    orders: Buffer,
    inputs: Buffer,
}

impl Buffers {
    /// `width` is the model's.
    pub fn new(stream: &Stream, layers: &[&Experts], width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        let for_each_choice = |dtype, width: &dyn Fn(&Experts) -> usize| {
            Buffer::new(stream, dtype, max_tokens, layers.iter().map(|layer| layer.top_k * width(layer)))
        };
        let separate_width =
            |layer: &Experts| if matches!(layer.gate_up, GateUp::Separate(_)) { 2 * layer.width } else { 0 };
        Ok(Self {
            gate_up: for_each_choice(dtype, &separate_width)?,
            activated: for_each_choice(dtype, &|layer| layer.width)?,
            outputs: for_each_choice(DType::F32, &|_| width)?,
            reordered: Reordered {
                orders: for_each_choice(DType::U32, &Experts::reordered_width)?,
                inputs: for_each_choice(dtype, &Experts::reordered_width)?,
            },
        })
    }
}

impl Reordered {
    /// Gives `[tokens, top k, K]`. `x` has a row for each token, or for each of its `chosen` experts.
    fn gather(&mut self, stream: &Stream, orders: &Tensor, x: View, chosen: View) -> Result<View<'_>> {
        let [tokens, top_k, k] = [chosen.shape()[0], chosen.shape()[1], orders.shape()[1]];
        let choices = tokens * top_k;
        lowbit::index_select(stream, orders, 0, chosen.reshape([choices])?, self.orders.view_mut([choices, k])?)?;
        let by_row = if x.shape().len() == 2 { [tokens, top_k * k] } else { [choices, k] };
        lowbit::gather(
            stream,
            x.reshape([by_row[0], k])?,
            1,
            self.orders.view(by_row)?,
            self.inputs.view_mut(by_row)?,
        )?;
        self.inputs.view([tokens, top_k, k])
    }
}

impl Experts {
    pub fn load(loader: &Loader, spec: &MoeSpec) -> Result<Self> {
        let [gate, up, down] = EXPERTS;
        let load = |stems: &[&str]| ExpertProjection::load(loader, stems, spec.biases);
        let kind = |stem| loader.weight(stem).map(|entry| (loader.format(entry), loader.column_order(entry)));
        let gate_up = if kind(gate)? == kind(up)? {
            GateUp::Fused(load(&[gate, up])?.into())
        } else {
            GateUp::Separate([load(&[gate])?, load(&[up])?].into())
        };
        Ok(Self { top_k: spec.top_k, width: spec.width, function: spec.function, gate_up, down: load(&[down])? })
    }

    /// The most inputs that one of its projections puts in another order.
    fn reordered_width(&self) -> usize {
        let gate_up = match &self.gate_up {
            GateUp::Fused(both) => std::slice::from_ref(&**both),
            GateUp::Separate(parts) => &parts[..],
        };
        let orders = gate_up.iter().chain([&self.down]).filter_map(|projection| projection.orders.as_ref());
        orders.map(|orders| orders.shape()[1]).max().unwrap_or(0)
    }

    /// Takes `x`, which is `[tokens, the model's width]`, through each token's `chosen` experts. Gives
    /// `[tokens, top k, the model's width]`.
    pub fn run<'a>(&self, pass: &Pass, x: View, chosen: View, buffers: &'a mut Buffers) -> Result<View<'a>> {
        let Buffers { gate_up, activated, outputs, reordered } = buffers;
        let (tokens, model_width) = (x.shape()[0], x.shape()[1]);
        let inner = [tokens, self.top_k, self.width];
        match &self.gate_up {
            GateUp::Fused(both) => {
                both.run(pass, Some(self.function), x, chosen, reordered, activated.view_mut(inner)?)?
            }
            GateUp::Separate(parts) => {
                let both = [2, tokens, self.top_k, self.width];
                for (index, part) in parts.iter().enumerate() {
                    part.run(pass, None, x, chosen, reordered, gate_up.view_mut(both)?.select(0, index)?)?;
                }
                let both = gate_up.view(both)?;
                self.function.run(pass.stream, both.select(0, 0)?, both.select(0, 1)?, activated.view_mut(inner)?)?;
            }
        }
        let outer = [tokens, self.top_k, model_width];
        self.down.run(pass, None, activated.view(inner)?, chosen, reordered, outputs.view_mut(outer)?)?;
        outputs.view(outer)
    }
}

impl ExpertProjection {
    /// One stack, or a gate and an up projection of one format and order.
    fn load(loader: &Loader, stems: &[&str], has_bias: bool) -> Result<Self> {
        let entries = stems.iter().map(|stem| loader.weight(stem)).collect::<Result<Vec<_>>>()?;
        let (parts, rotation) = loader.read_together(&entries)?;
        let experts = match &parts[..] {
            [gate, up] => lowbit::Experts::load_gated(loader.stream, gate.data()?, up.data()?)?,
            _ => lowbit::Experts::load(loader.stream, parts[0].data()?)?,
        };
        let mut bias = None;
        if has_bias {
            let values = stems.iter().map(|stem| loader.values(loader.bias(stem)?)).collect::<Result<Vec<_>>>()?;
            let shape = [stems.len(), experts.count(), experts.rows()];
            bias = Some(Tensor::from_slice(loader.stream, &values.concat(), &shape[2 - stems.len()..])?);
        }
        let upload = |orders| Tensor::from_slice(loader.stream, orders, [experts.count(), experts.columns()]);
        let orders = loader.column_order(entries[0]).map(upload).transpose()?;
        let slots = entries.iter().map(|entry| entry.slot.clone()).collect();
        Ok(Self { slots, activations: loader.activations(experts.format()), experts, bias, rotation, orders })
    }

    /// `function` is for a gate and an up projection.
    fn run(
        &self,
        pass: &Pass,
        function: Option<Gate>,
        x: View,
        chosen: View,
        reordered: &mut Reordered,
        y: ViewMut,
    ) -> Result<()> {
        let mut linear = ExpertLinear::new(&self.experts).activations(self.activations);
        if let Some(function) = function {
            linear = linear.gate(function);
        }
        if let Some(bias) = &self.bias {
            linear = linear.bias(if function.is_some() { bias.view().transpose(0, 1)? } else { bias.view() });
        }
        if let Some(rotation) = &self.rotation {
            linear = linear.rotation(rotation);
        }
        let input = match &self.orders {
            Some(orders) => reordered.gather(pass.stream, orders, x, chosen)?,
            None => x,
        };
        linear.run(pass.stream, input, chosen, y)?;
        pass.show(&self.slots, x, Some(chosen))
    }
}

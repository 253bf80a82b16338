//! The feed-forward block of an MoE.

use lowbit::{Activations, DType, ExpertLinear, Experts, Rotation, Router, Stream, SwiGlu, View, ViewMut};

use super::{Buffer, Hidden, Loader, Norm, Projection};
use crate::Result;
use crate::checkpoint::Entry;
use crate::spec::MoeSpec;

pub(super) struct Moe {
    spec: MoeSpec,
    /// Gives a logit for each expert.
    pub router: Projection,
    gate_up: GateUp,
    down: ExpertProjection,
}

/// The experts' gates and up projections, which take one pass if they have one format.
enum GateUp {
    Fused(Box<ExpertProjection>),
    Separate(Box<[ExpertProjection; 2]>),
}

struct ExpertProjection {
    experts: Experts,
    rotation: Option<Rotation>,
    activations: Activations,
}

/// But for `logits`, each has a row for each expert that each token goes to.
pub(super) struct Buffers {
    logits: Buffer,
    chosen: Buffer,
    /// The weights of the chosen experts' outputs.
    shares: Buffer,
    /// The results of separate gates and up projections.
    gate_up: Buffer,
    activated: Buffer,
    outputs: Buffer,
}

impl Buffers {
    /// `width` is the model's.
    pub fn new(stream: &Stream, layers: &[&Moe], width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        let for_each_choice = |dtype, width: &dyn Fn(&Moe) -> usize| {
            Buffer::new(stream, dtype, max_tokens, layers.iter().map(|moe| moe.spec.top_k * width(moe)))
        };
        let separate_width =
            |moe: &Moe| if matches!(moe.gate_up, GateUp::Separate(_)) { 2 * moe.spec.width } else { 0 };
        Ok(Self {
            logits: Buffer::new(stream, DType::F32, max_tokens, layers.iter().map(|moe| moe.spec.experts))?,
            chosen: for_each_choice(DType::U32, &|_| 1)?,
            shares: for_each_choice(DType::F32, &|_| 1)?,
            gate_up: for_each_choice(dtype, &separate_width)?,
            activated: for_each_choice(dtype, &|moe| moe.spec.width)?,
            outputs: for_each_choice(DType::F32, &|_| width)?,
        })
    }
}

impl Moe {
    pub fn load(loader: &Loader, spec: MoeSpec) -> Result<Self> {
        let (gate, up) = (loader.weight("ffn_gate_exps")?, loader.weight("ffn_up_exps")?);
        let load = |entries: &[&Entry]| ExpertProjection::load(loader, entries);
        let gate_up = if loader.format(gate) == loader.format(up) {
            GateUp::Fused(load(&[gate, up])?.into())
        } else {
            GateUp::Separate([load(&[gate])?, load(&[up])?].into())
        };
        let router = loader.projection(&[("ffn_gate_inp", false)])?;
        Ok(Self { spec, router, gate_up, down: load(&[loader.weight("ffn_down_exps")?])? })
    }

    pub fn run(&self, stream: &Stream, norm: &Norm, hidden: &mut Hidden, buffers: &mut Buffers) -> Result<()> {
        let MoeSpec { experts, top_k, width, renormalize } = self.spec;
        let Buffers { logits, chosen, shares, gate_up, activated, outputs } = buffers;
        norm.run(stream, hidden)?;
        let x = hidden.normed()?;
        let (tokens, model_width) = (x.shape()[0], x.shape()[1]);

        let choices = [tokens, top_k];
        self.router.run(stream, x, logits.view_mut([tokens, experts])?)?;
        let router = if renormalize { Router::new().renormalize() } else { Router::new() };
        router.run(stream, logits.view([tokens, experts])?, chosen.view_mut(choices)?, shares.view_mut(choices)?)?;
        let chosen = chosen.view(choices)?;

        let inner = [tokens, top_k, width];
        match &self.gate_up {
            GateUp::Fused(both) => both.run(stream, x, chosen, activated.view_mut(inner)?)?,
            GateUp::Separate(parts) => {
                let both = [2, tokens, top_k, width];
                for (index, part) in parts.iter().enumerate() {
                    part.run(stream, x, chosen, gate_up.view_mut(both)?.select(0, index)?)?;
                }
                let both = gate_up.view(both)?;
                SwiGlu::new().run(stream, both.select(0, 0)?, both.select(0, 1)?, activated.view_mut(inner)?)?;
            }
        }
        let outer = [tokens, top_k, model_width];
        self.down.run(stream, activated.view(inner)?, chosen, outputs.view_mut(outer)?)?;
        Ok(lowbit::combine(stream, outputs.view(outer)?, shares.view(choices)?, hidden.update()?)?)
    }

    /// The input of the down projections.
    pub fn activated<'a>(&self, buffers: &'a Buffers, tokens: usize) -> Result<View<'a>> {
        buffers.activated.view([tokens, self.spec.top_k, self.spec.width])
    }

    pub fn chosen<'a>(&self, buffers: &'a Buffers, tokens: usize) -> Result<View<'a>> {
        buffers.chosen.view([tokens, self.spec.top_k])
    }
}

impl ExpertProjection {
    /// One stack, or a gate and an up projection of one format.
    fn load(loader: &Loader, entries: &[&Entry]) -> Result<Self> {
        let (parts, rotation) = loader.read_together(entries)?;
        let experts = match &parts[..] {
            [gate, up] => Experts::load_gated(loader.stream, gate.data()?, up.data()?)?,
            _ => Experts::load(loader.stream, parts[0].data()?)?,
        };
        Ok(Self { activations: loader.activations(experts.format()), experts, rotation })
    }

    fn run(&self, stream: &Stream, x: View, chosen: View, y: ViewMut) -> Result<()> {
        let mut linear = ExpertLinear::new(&self.experts).activations(self.activations);
        if let Some(rotation) = &self.rotation {
            linear = linear.rotation(rotation);
        }
        Ok(linear.run(stream, x, chosen, y)?)
    }
}

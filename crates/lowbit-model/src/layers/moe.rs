//! The feed-forward block of an MoE: a router, its experts, and perhaps an expert that all tokens share.

use lowbit::{DType, Gate, Router, Stream, Tensor, View, ViewMut};

use super::experts::{self, Experts};
use super::mlp::{self, Mlp};
use super::{Buffer, Hidden, Loader, Norm, Pass, Projection};
use crate::Result;
use crate::schema::{MLP, SHARED_EXPERT};
use crate::spec::{MoeSpec, NormSpec, Scores, SharedExpert};

pub(super) struct Moe {
    spec: MoeSpec,
    /// Gives a logit for each expert, and then that of a shared expert's gate.
    pub router: Projection,
    selection_bias: Option<Tensor>,
    experts: Experts,
    pub shared: Option<Mlp>,
    beside: Option<Beside>,
}

/// What experts have of their own when they stand [beside the layer's MLP](SharedExpert::Beside).
struct Beside {
    router_norm: Norm,
    experts_norm: Norm,
    expert_scales: Tensor,
    experts_post_norm: Norm,
    mlp_post_norm: Norm,
}

pub(super) struct Buffers {
    logits: Buffer,
    /// Each token's experts, and the weights of their outputs.
    chosen: Buffer,
    shares: Buffer,
    experts: experts::Buffers,
    /// The weighted sum of those, where a shared expert's result is added to it.
    routed: Buffer,
}

impl Buffers {
    /// `width` is the model's.
    pub fn new(stream: &Stream, layers: &[&Moe], width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        let for_each_token = |dtype, width: &dyn Fn(&Moe) -> usize| {
            Buffer::new(stream, dtype, max_tokens, layers.iter().map(|moe| width(moe)))
        };
        let experts = Vec::from_iter(layers.iter().map(|moe| &moe.experts));
        Ok(Self {
            logits: for_each_token(DType::F32, &Moe::logits)?,
            chosen: for_each_token(DType::U32, &|moe| moe.spec.top_k)?,
            shares: for_each_token(DType::F32, &|moe| moe.spec.top_k)?,
            experts: experts::Buffers::new(stream, &experts, width, dtype, max_tokens)?,
            routed: for_each_token(DType::F32, &|moe| if moe.shared.is_some() { width } else { 0 })?,
        })
    }
}

impl Moe {
    pub fn load(loader: &Loader, spec: MoeSpec) -> Result<Self> {
        let (mut router, mut beside) = (None, None);
        let shared = match spec.shared {
            None => None,
            Some(SharedExpert::Plain(mlp)) => Some(Mlp::load(loader, SHARED_EXPERT, mlp)?),
            Some(SharedExpert::Gated(mlp)) => {
                router = Some(loader.router_with_row("ffn_gate_inp", "ffn_gate_inp_shexp")?);
                Some(Mlp::load(loader, SHARED_EXPERT, mlp)?)
            }
            Some(SharedExpert::Beside { mlp, epsilon }) => {
                beside = Some(Beside::load(loader, epsilon)?);
                Some(Mlp::load(loader, MLP, mlp)?)
            }
        };
        let has_bias = matches!(spec.scores, Scores::Sigmoid { selection_bias: true, .. });
        Ok(Self {
            spec,
            router: router.map_or_else(|| loader.projection(&[("ffn_gate_inp", spec.biases)]), Ok)?,
            selection_bias: has_bias.then(|| loader.vector(loader.named("exp_probs_b.bias")?)).transpose()?,
            experts: Experts::load(loader, &spec)?,
            shared,
            beside,
        })
    }

    pub fn run(
        &self,
        pass: &Pass,
        norm: &Norm,
        hidden: &mut Hidden,
        buffers: &mut Buffers,
        mlp_buffers: &mut mlp::Buffers,
    ) -> Result<()> {
        let (stream, beside) = (pass.stream, self.beside.as_ref());
        let Buffers { logits, chosen, shares, experts, routed } = buffers;
        let tokens = hidden.tokens();
        let (all_logits, choices) = ([tokens, self.logits()], [tokens, self.spec.top_k]);

        let router_norm = beside.map_or(norm, |beside| &beside.router_norm);
        router_norm.project(pass, hidden, &self.router, logits.view_mut(all_logits)?)?;
        let logits = logits.view(all_logits)?;
        self.route(
            stream,
            logits.narrow(1, 0..self.spec.experts)?,
            chosen.view_mut(choices)?,
            shares.view_mut(choices)?,
        )?;

        if let Some(beside) = beside {
            beside.experts_norm.run(stream, hidden)?;
        }
        let outputs = self.experts.run(pass, hidden.normed()?, chosen.view(choices)?, experts)?;
        let Some(shared) = &self.shared else {
            return Ok(lowbit::combine(stream, outputs, shares.view(choices)?, hidden.update()?)?);
        };
        let shape = [tokens, outputs.shape()[2]];
        lowbit::combine(stream, outputs, shares.view(choices)?, routed.view_mut(shape)?)?;

        shared.run(pass, beside.map(|_| norm), hidden, mlp_buffers)?;
        if let Some(beside) = beside {
            beside.experts_post_norm.run_in_place(stream, routed.view_mut(shape)?)?;
            beside.mlp_post_norm.run_in_place(stream, hidden.update()?)?;
        }
        if self.logits() > self.spec.experts {
            Gate::Sigmoid.run_in_place(
                stream,
                logits.narrow(1, self.spec.experts..self.logits())?,
                hidden.update()?,
            )?;
        }
        Ok(lowbit::add_in_place(stream, routed.view(shape)?, hidden.update()?)?)
    }

    fn logits(&self) -> usize {
        self.spec.experts + usize::from(matches!(self.spec.shared, Some(SharedExpert::Gated(_))))
    }

    fn route(&self, stream: &Stream, logits: View, chosen: ViewMut, shares: ViewMut) -> Result<()> {
        let mut router = Router::new();
        if self.spec.renormalize {
            router = router.renormalize();
        }
        if let Scores::Sigmoid { epsilon, scale, .. } = self.spec.scores {
            router = router.sigmoid().epsilon(epsilon).scale(scale);
        }
        if let Some(bias) = &self.selection_bias {
            router = router.selection_bias(bias);
        }
        if let Some(beside) = &self.beside {
            router = router.expert_scales(&beside.expert_scales);
        }
        Ok(router.run(stream, logits, chosen, shares)?)
    }
}

impl Beside {
    fn load(loader: &Loader, epsilon: f32) -> Result<Self> {
        let norm = |stem| Norm::load(loader, stem, NormSpec::Rms { epsilon }, 1.0);
        let root_of_width = (loader.spec().config.width as f32).sqrt();
        let weight = loader.scaled_vector(loader.named("ffn_gate_inp.scale")?, root_of_width.recip())?;
        Ok(Self {
            router_norm: Norm::Rms { epsilon, weight },
            experts_norm: norm("pre_ffw_norm_2")?,
            expert_scales: loader.vector(loader.named("ffn_down_exps.scale")?)?,
            experts_post_norm: norm("post_ffw_norm_2")?,
            mlp_post_norm: norm("post_ffw_norm_1")?,
        })
    }
}

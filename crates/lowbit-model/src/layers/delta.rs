//! The gated delta rule, a recurrent mixer.

use std::ops::Range;

use lowbit::{DeltaRule, Producer, RmsNorm, ShortConv, Tensor, View};

use super::buffer::split;
use super::cache::StatePlace;
use super::{Cache, Hidden, Loader, MixerBuffers, Norm, Pass, Projection};
use crate::Result;
use crate::layout::ungroup;
use crate::spec::{DeltaSpec, HeadOrder};

/// What keeps a query or a key of zeros from being divided by its length. Every model has this one.
const L2_EPSILON: f32 = 1e-6;
/// The heads whose gated norm a prologue can take over.
const FUSED_HEAD_SIZE: usize = 128;

pub(super) struct Delta {
    spec: DeltaSpec,
    /// The queries, keys and values, the norm's gates, and each head's beta and decay, side by side.
    pub input: Projection,
    taps: Tensor,
    /// For each value head, what multiplies its decay, and the bias of that.
    rates: Tensor,
    decay_bias: Tensor,
    norm_weight: Tensor,
    pub output: Projection,
    conv_state: StatePlace<3>,
    state: StatePlace<4>,
}

impl Delta {
    /// It takes its states' room in a slot, of which `state_floats` are taken.
    pub fn load(loader: &Loader, spec: DeltaSpec, state_floats: &mut usize) -> Result<Self> {
        let (qkv, gate) = (("attn_qkv", false), ("attn_gate", false));
        let input = if spec.fused_gates {
            let stored_row = |row| ungroup(row, &[spec.value_heads; 2], spec.key_heads);
            loader.projection(&[qkv, gate])?.beside(loader.reordered_projection("ssm_ba", stored_row)?)
        } else {
            loader.projection(&[qkv, gate, ("ssm_beta", false), ("ssm_alpha", false)])?
        };
        Ok(Self {
            spec,
            input,
            taps: loader.vector(loader.weight("ssm_conv1d")?)?,
            rates: loader.vector(loader.named("ssm_a")?)?,
            decay_bias: loader.vector(loader.named("ssm_dt.bias")?)?,
            norm_weight: loader.vector(loader.weight("ssm_norm")?)?,
            output: loader.projection(&[("ssm_out", false)])?,
            conv_state: StatePlace::take(state_floats, [0, spec.conv_width - 1, spec.qkv_width()]),
            state: StatePlace::take(state_floats, [0, spec.value_heads, spec.value_size, spec.key_size]),
        })
    }

    /// The channels that it needs in each of the [`MixerBuffers`].
    pub fn widths(&self) -> [usize; 3] {
        [self.spec.projected_width(), self.spec.qkv_width(), self.spec.value_width()]
    }

    pub fn run(
        &self,
        pass: &Pass,
        norm: &Norm,
        cache: &mut Cache,
        hidden: &mut Hidden,
        buffers: &mut MixerBuffers,
    ) -> Result<()> {
        let (stream, tokens, spec) = (pass.stream, hidden.tokens(), &self.spec);
        let MixerBuffers { projected, prepared, mixed } = buffers;
        let all = [tokens, spec.projected_width()];
        norm.project(pass, hidden, &self.input, projected.view_mut(all)?)?;
        let widths = [spec.qkv_width(), spec.value_width(), spec.value_heads, spec.value_heads];
        let [qkv, gates, beta, decay] = split(projected.view(all)?, 1, widths)?;

        let convolved = [tokens, spec.qkv_width()];
        let by_head = [tokens, spec.value_heads, spec.value_size];
        for group in pass.sequences.groups.iter().flatten() {
            let rows = || group.tokens.clone();
            let conv = ShortConv::new(&self.taps).silu();
            let out = prepared.view_mut(convolved)?.narrow(0, rows())?;
            conv.run(stream, group.slots(), qkv.narrow(0, rows())?, self.conv_state.view_mut(cache)?, out)?;

            let heads = self.heads(prepared.view(convolved)?, rows())?;
            let head_gates = (decay.narrow(0, rows())?, beta.narrow(0, rows())?);
            let out = mixed.view_mut(by_head)?.narrow(0, rows())?;
            self.rule().run(stream, group.slots(), heads, head_gates, self.state.view_mut(cache)?, out)?;
        }

        let norm = RmsNorm::new(spec.epsilon).weight(&self.norm_weight);
        let all_heads = [tokens, spec.value_width()];
        if self.output.has_prologue() && spec.value_size == FUSED_HEAD_SIZE {
            let producer = Producer::gated_head_norm(norm, mixed.view(all_heads)?, gates);
            return self.output.run_after(pass, producer, prepared.view_mut(all_heads)?, hidden.update()?);
        }
        norm.run_gated(stream, mixed.view(by_head)?, gates.reshape(by_head)?, prepared.view_mut(by_head)?)?;
        self.output.run(pass, prepared.view(all_heads)?, hidden.update()?)
    }

    /// The queries, keys and values of some tokens, each as `[tokens, heads, head size]`.
    fn heads<'a>(&self, qkv: View<'a>, tokens: Range<usize>) -> Result<(View<'a>, View<'a>, View<'a>)> {
        let spec = &self.spec;
        let keys = [tokens.len(), spec.key_heads, spec.key_size];
        let values = [tokens.len(), spec.value_heads, spec.value_size];
        let [q, k, v] = split(qkv.narrow(0, tokens)?, 1, [spec.key_width(), spec.key_width(), spec.value_width()])?;
        Ok((q.reshape(keys)?, k.reshape(keys)?, v.reshape(values)?))
    }

    fn rule(&self) -> DeltaRule<'_> {
        let rule = DeltaRule::new().l2_norm(L2_EPSILON).gates(&self.rates, &self.decay_bias);
        if self.spec.order == HeadOrder::Tiled { rule.tiled_heads() } else { rule }
    }
}

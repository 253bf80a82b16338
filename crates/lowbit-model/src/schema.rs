//! The tensors that a [`ModelSpec`] implies, with the names and shapes that they have in GGUF.

use lowbit::Pairing;
use lowbit_formats::Format;

use crate::spec::{
    AttentionSpec, FfnSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, MoeSpec, NormSpec, QkvSpec, RopeSpec,
};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
pub(crate) const OUTPUT: &str = "output.weight";
pub(crate) const ROPE_FACTORS: &str = "rope_freqs.weight";

/// What a tensor is for. Recipes choose formats by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The tokens' embedding.
    Embedding,
    /// Learned position embeddings.
    Positions,
    /// The output matrix, or an embedding that is also that.
    Output,
    /// The projection of the queries or of the keys.
    QueryOrKey,
    /// That of the values, or a fused one of queries, keys and values.
    Value,
    /// The projection after attention.
    AttentionOutput,
    /// The matrix that scores the experts.
    Router,
    /// The gate or up projection of an MLP or of experts.
    GateOrUp,
    /// Their down projection.
    Down,
    /// A norm's weight, a bias or RoPE's factors.
    Vector,
}

/// A tensor that a model must have.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Such as `attn_q`.
    pub stem: &'static str,
    pub is_bias: bool,
    pub shape: Vec<usize>,
    pub role: Role,
    pub layer: Option<usize>,
    /// The head size, if its rows are channels that RoPE pairs with their neighbours.
    pub interleaved_head: Option<usize>,
}

impl Slot {
    /// Whether it holds a matrix for each expert.
    pub fn is_stack(&self) -> bool {
        self.shape.len() == 3
    }

    /// Whether it is one of a layer's large matrices.
    pub fn is_projection(&self) -> bool {
        self.layer.is_some() && !matches!(self.role, Role::Router | Role::Vector)
    }

    /// Its size in a format whose block divides its rows.
    pub fn bytes(&self, format: Format) -> usize {
        self.shape.iter().product::<usize>() / format.block_len() * format.block_bytes()
    }

    /// `[N, K]` of its matrix, or of each expert's.
    pub fn matrix(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("a vector has no matrix")
    }
}

pub(crate) fn weight_name(layer: Option<usize>, stem: &str) -> String {
    full_name(layer, stem, "weight")
}

pub(crate) fn bias_name(layer: Option<usize>, stem: &str) -> String {
    full_name(layer, stem, "bias")
}

fn full_name(layer: Option<usize>, stem: &str, suffix: &str) -> String {
    match layer {
        Some(layer) => format!("blk.{layer}.{stem}.{suffix}"),
        None => format!("{stem}.{suffix}"),
    }
}

/// Every slot: those outside the layers, and then each layer's.
pub(crate) fn slots(spec: &ModelSpec) -> impl Iterator<Item = Slot> {
    outer_slots(spec).into_iter().chain((0..spec.layers.len()).flat_map(|layer| layer_slots(spec, layer)))
}

fn outer_slots(spec: &ModelSpec) -> Vec<Slot> {
    let mut slots = Slots { list: Vec::new(), layer: None, width: spec.config.width };
    let table = [spec.config.vocab, spec.config.width];
    slots.add("token_embd", &table, if spec.tied { Role::Output } else { Role::Embedding }, false);
    if spec.learned_positions {
        slots.add("position_embd", &[spec.config.context, spec.config.width], Role::Positions, false);
    }
    slots.norm("output_norm", spec.output_norm);
    if !spec.tied {
        slots.add("output", &table, Role::Output, false);
    }
    if spec.output_bias {
        slots.add_bias("output", spec.config.vocab);
    }
    if let Some((_, head_size)) = spec.rope_with_pair_factors() {
        slots.add("rope_freqs", &[head_size / 2], Role::Vector, false);
    }
    slots.list
}

pub(crate) fn layer_slots(spec: &ModelSpec, index: usize) -> Vec<Slot> {
    let layer = &spec.layers[index];
    let mut slots = Slots { list: Vec::new(), layer: Some(index), width: spec.config.width };
    slots.norm("attn_norm", layer.mixer_norm);
    match &layer.mixer {
        MixerSpec::Attention(attention) => slots.attention(attention),
    }
    slots.norm("ffn_norm", layer.ffn_norm);
    match &layer.ffn {
        FfnSpec::Mlp(mlp) => slots.mlp(mlp),
        FfnSpec::Moe(moe) => slots.moe(moe),
    }
    slots.list
}

impl ModelSpec {
    /// The RoPE and head size of the layers that share [`ROPE_FACTORS`], if any do.
    pub fn rope_with_pair_factors(&self) -> Option<(RopeSpec, usize)> {
        self.layers.iter().find_map(|layer| {
            let MixerSpec::Attention(attention) = &layer.mixer;
            Some((attention.rope.filter(|rope| rope.pair_factors.is_some())?, attention.head_size))
        })
    }
}

struct Slots {
    list: Vec<Slot>,
    layer: Option<usize>,
    /// The model's.
    width: usize,
}

impl Slots {
    fn attention(&mut self, spec: &AttentionSpec) {
        match spec.qkv {
            QkvSpec::Fused { bias } => self.add("attn_qkv", &[spec.qkv_width(), self.width], Role::Value, bias),
            QkvSpec::Separate { query_bias, key_bias, value_bias } => {
                let first = self.list.len();
                self.add("attn_q", &[spec.query_width(), self.width], Role::QueryOrKey, query_bias);
                self.add("attn_k", &[spec.kv_width(), self.width], Role::QueryOrKey, key_bias);
                if spec.rope.is_some_and(|rope| rope.pairing == Pairing::Interleaved) {
                    self.list[first..].iter_mut().for_each(|slot| slot.interleaved_head = Some(spec.head_size));
                }
                self.add("attn_v", &[spec.kv_width(), self.width], Role::Value, value_bias);
            }
        }
        if spec.qk_norm.is_some() {
            self.add("attn_q_norm", &[spec.head_size], Role::Vector, false);
            self.add("attn_k_norm", &[spec.head_size], Role::Vector, false);
        }
        self.add("attn_output", &[self.width, spec.query_width()], Role::AttentionOutput, spec.output_bias);
    }

    fn mlp(&mut self, spec: &MlpSpec) {
        if let MlpActivation::SwiGlu { gate_bias } = spec.activation {
            self.add("ffn_gate", &[spec.width, self.width], Role::GateOrUp, gate_bias);
        }
        self.add("ffn_up", &[spec.width, self.width], Role::GateOrUp, spec.up_bias);
        self.add("ffn_down", &[self.width, spec.width], Role::Down, spec.down_bias);
    }

    fn moe(&mut self, spec: &MoeSpec) {
        self.add("ffn_gate_inp", &[spec.experts, self.width], Role::Router, false);
        self.add("ffn_gate_exps", &[spec.experts, spec.width, self.width], Role::GateOrUp, false);
        self.add("ffn_up_exps", &[spec.experts, spec.width, self.width], Role::GateOrUp, false);
        self.add("ffn_down_exps", &[spec.experts, self.width, spec.width], Role::Down, false);
    }

    fn norm(&mut self, stem: &'static str, spec: NormSpec) {
        self.add(stem, &[self.width], Role::Vector, matches!(spec, NormSpec::Layer { .. }));
    }

    fn add(&mut self, stem: &'static str, shape: &[usize], role: Role, has_bias: bool) {
        let (name, layer) = (weight_name(self.layer, stem), self.layer);
        self.list.push(Slot { name, stem, is_bias: false, shape: shape.into(), role, layer, interleaved_head: None });
        if has_bias {
            self.add_bias(stem, shape[0]);
        }
    }

    fn add_bias(&mut self, stem: &'static str, len: usize) {
        self.list.push(Slot {
            name: bias_name(self.layer, stem),
            stem,
            is_bias: true,
            shape: vec![len],
            role: Role::Vector,
            layer: self.layer,
            interleaved_head: None,
        });
    }
}

//! The tensors that a [`ModelSpec`] implies, with the names and shapes that they have in GGUF.

use lowbit::Pairing;
use lowbit_formats::Format;

use crate::spec::{
    AttentionSpec, ConvSpec, DeltaSpec, FfnSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec, MoeSpec, NormSpec,
    PairFactors, QkvSpec, RopeSpec, Scores, SharedExpert,
};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
pub(crate) const OUTPUT: &str = "output.weight";
pub(crate) const ROPE_FACTORS: &str = "rope_freqs.weight";
pub(crate) const SHORT_ROPE_FACTORS: &str = "rope_factors_short.weight";
pub(crate) const LONG_ROPE_FACTORS: &str = "rope_factors_long.weight";

/// The stems of an MLP's gate, up and down projections.
pub(crate) type MlpStems = [&'static str; 3];
pub(crate) const MLP: MlpStems = ["ffn_gate", "ffn_up", "ffn_down"];
pub(crate) const SHARED_EXPERT: MlpStems = ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"];
pub(crate) const EXPERTS: MlpStems = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
/// The one row that weighs the shared expert.
pub(crate) const SHARED_EXPERT_GATE: &str = "ffn_gate_inp_shexp";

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
    /// Any other projection in a layer.
    Other,
    /// The projection of a token's embedding to its embeddings for each layer.
    LayerEmbeddingProjection,
    /// A norm's weight, a bias, a convolution's taps or RoPE's factors.
    Vector,
}

/// A tensor that a model must have.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Such as `attn_q`. The few tensors that are neither a weight nor its bias have their whole name in a layer.
    pub stem: &'static str,
    pub is_bias: bool,
    /// Whether its first dimension counts experts.
    pub per_expert: bool,
    pub shape: Vec<usize>,
    pub role: Role,
    pub layer: Option<usize>,
    /// The head size, if its rows are channels that RoPE pairs with their neighbours.
    pub interleaved_head: Option<usize>,
    /// The delta rule that it belongs to.
    pub delta: Option<DeltaSpec>,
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
    full_name(layer, &format!("{stem}.weight"))
}

pub(crate) fn bias_name(layer: Option<usize>, stem: &str) -> String {
    full_name(layer, &format!("{stem}.bias"))
}

pub(crate) fn full_name(layer: Option<usize>, name: &str) -> String {
    match layer {
        Some(layer) => format!("blk.{layer}.{name}"),
        None => name.into(),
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
    if let Some(width) = spec.layer_embedding() {
        let all_layers = spec.layers.len() * width;
        slots.add("per_layer_token_embd", &[spec.config.vocab, all_layers], Role::Embedding, false);
        slots.add("per_layer_model_proj", &[all_layers, spec.config.width], Role::LayerEmbeddingProjection, false);
        slots.vector("per_layer_proj_norm", width);
    }
    slots.norm("output_norm", spec.output_norm);
    if !spec.tied {
        slots.add("output", &table, Role::Output, false);
    }
    if spec.output_bias {
        slots.add_bias("output", &[spec.config.vocab]);
    }
    let mut ropes = spec.attentions().filter_map(|attention| attention.rope);
    if let Some(RopeSpec { pair_factors, channels, .. }) = ropes.find(|rope| rope.pair_factors.is_some()) {
        let stems: &[_] = match pair_factors {
            Some(PairFactors::ByContext { .. }) => &["rope_factors_long", "rope_factors_short"],
            _ => &["rope_freqs"],
        };
        stems.iter().for_each(|stem| slots.vector(stem, channels / 2));
    }
    slots.list
}

fn layer_slots(spec: &ModelSpec, index: usize) -> Vec<Slot> {
    let layer = &spec.layers[index];
    let mut slots = Slots { list: Vec::new(), layer: Some(index), width: spec.config.width };
    slots.norm("attn_norm", layer.mixer_norm);
    match &layer.mixer {
        MixerSpec::Attention(attention) => slots.attention(attention),
        MixerSpec::Delta(delta) => slots.delta(delta),
        MixerSpec::Conv(conv) => slots.conv(conv),
    }
    slots.norm("ffn_norm", layer.ffn_norm);
    match &layer.ffn {
        FfnSpec::Mlp(mlp) => slots.mlp(MLP, mlp),
        FfnSpec::Moe(moe) => slots.moe(moe),
    }
    if let Some(norm) = layer.post_norm {
        slots.norm("post_attention_norm", norm);
        slots.norm("post_ffw_norm", norm);
    }
    if let Some(width) = layer.layer_embedding {
        slots.add("inp_gate", &[width, slots.width], Role::Other, false);
        slots.add("proj", &[slots.width, width], Role::Other, false);
        slots.vector("post_norm", slots.width);
    }
    if layer.output_scale {
        slots.vector("layer_output_scale", 1);
    }
    slots.list
}

struct Slots {
    list: Vec<Slot>,
    layer: Option<usize>,
    /// The model's.
    width: usize,
}

impl Slots {
    fn attention(&mut self, spec: &AttentionSpec) {
        let (queries, keys) = ([spec.gated_query_width(), self.width], [spec.kv_width(), self.width]);
        match spec.qkv {
            QkvSpec::Fused { bias } => self.add("attn_qkv", &[spec.qkv_width(), self.width], Role::Value, bias),
            QkvSpec::Separate { query_bias, key_bias, value_bias } => {
                let first = self.list.len();
                self.add("attn_q", &queries, Role::QueryOrKey, query_bias);
                self.add("attn_k", &keys, Role::QueryOrKey, key_bias);
                if spec.rope.is_some_and(|rope| rope.pairing == Pairing::Interleaved) {
                    self.list[first..].iter_mut().for_each(|slot| slot.interleaved_head = Some(spec.head_size));
                }
                self.add("attn_v", &keys, Role::Value, value_bias);
            }
            QkvSpec::KeysAreValues { bias } => {
                self.add("attn_q", &queries, Role::QueryOrKey, bias);
                self.add("attn_k", &keys, Role::QueryOrKey, bias);
            }
            QkvSpec::SharedKv { bias, .. } => self.add("attn_q", &queries, Role::QueryOrKey, bias),
        }
        if spec.qk_norm.is_some() {
            self.vector("attn_q_norm", spec.head_size);
            if spec.has_kv() {
                self.vector("attn_k_norm", spec.head_size);
            }
        }
        if spec.sinks {
            self.vector("attn_sinks", spec.heads);
        }
        self.add("attn_output", &[self.width, spec.query_width()], Role::AttentionOutput, spec.output_bias);
    }

    fn delta(&mut self, spec: &DeltaSpec) {
        let first = self.list.len();
        self.add("attn_qkv", &[spec.qkv_width(), self.width], Role::Value, false);
        self.add("attn_gate", &[spec.value_width(), self.width], Role::Other, false);
        if spec.fused_gates {
            self.add("ssm_ba", &[2 * spec.value_heads, self.width], Role::Other, false);
        } else {
            self.add("ssm_beta", &[spec.value_heads, self.width], Role::Other, false);
            self.add("ssm_alpha", &[spec.value_heads, self.width], Role::Other, false);
        }
        self.add("ssm_conv1d", &[spec.qkv_width(), spec.conv_width], Role::Vector, false);
        self.named_vector("ssm_a", spec.value_heads);
        self.named_vector("ssm_dt.bias", spec.value_heads);
        self.vector("ssm_norm", spec.value_size);
        self.add("ssm_out", &[self.width, spec.value_width()], Role::Other, false);
        self.list[first..].iter_mut().for_each(|slot| slot.delta = Some(*spec));
    }

    fn conv(&mut self, &ConvSpec { channels, conv_width, biases }: &ConvSpec) {
        self.add("shortconv.in_proj", &[3 * channels, self.width], Role::Other, biases);
        self.add("shortconv.conv", &[channels, conv_width], Role::Vector, biases);
        self.add("shortconv.out_proj", &[self.width, channels], Role::Other, biases);
    }

    fn mlp(&mut self, [gate, up, down]: MlpStems, spec: &MlpSpec) {
        if let MlpActivation::Gated { gate_bias, .. } = spec.activation {
            self.add(gate, &[spec.width, self.width], Role::GateOrUp, gate_bias);
        }
        let up_rows = if spec.activation == MlpActivation::FusedSwiGlu { 2 * spec.width } else { spec.width };
        self.add(up, &[up_rows, self.width], Role::GateOrUp, spec.up_bias);
        self.add(down, &[self.width, spec.width], Role::Down, spec.down_bias);
    }

    fn moe(&mut self, spec: &MoeSpec) {
        let [gate, up, down] = EXPERTS;
        self.add("ffn_gate_inp", &[spec.experts, self.width], Role::Router, spec.biases);
        let first = self.list.len();
        self.add(gate, &[spec.experts, spec.width, self.width], Role::GateOrUp, false);
        self.add(up, &[spec.experts, spec.width, self.width], Role::GateOrUp, false);
        self.add(down, &[spec.experts, self.width, spec.width], Role::Down, false);
        if spec.biases {
            for (stem, rows) in [(gate, spec.width), (up, spec.width), (down, self.width)] {
                self.add_bias(stem, &[spec.experts, rows]);
            }
        }
        self.list[first..].iter_mut().for_each(|slot| slot.per_expert = true);

        if let Scores::Sigmoid { selection_bias: true, .. } = spec.scores {
            self.named_vector("exp_probs_b.bias", spec.experts);
        }
        match &spec.shared {
            None => {}
            Some(SharedExpert::Plain(mlp)) => self.mlp(SHARED_EXPERT, mlp),
            Some(SharedExpert::Gated(mlp)) => {
                self.vector(SHARED_EXPERT_GATE, self.width);
                self.mlp(SHARED_EXPERT, mlp);
            }
            Some(SharedExpert::Beside { mlp, .. }) => {
                self.named_vector("ffn_gate_inp.scale", self.width);
                self.named_vector("ffn_down_exps.scale", spec.experts);
                for stem in ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
                    self.vector(stem, self.width);
                }
                self.mlp(MLP, mlp);
            }
        }
    }

    fn norm(&mut self, stem: &'static str, spec: NormSpec) {
        self.add(stem, &[self.width], Role::Vector, matches!(spec, NormSpec::Layer { .. }));
    }

    fn vector(&mut self, stem: &'static str, len: usize) {
        self.add(stem, &[len], Role::Vector, false);
    }

    /// A vector whose name does not end in `.weight`.
    fn named_vector(&mut self, name: &'static str, len: usize) {
        self.list.push(Slot { name: full_name(self.layer, name), ..self.weight(name, &[len], Role::Vector) });
    }

    fn add(&mut self, stem: &'static str, shape: &[usize], role: Role, has_bias: bool) {
        self.list.push(self.weight(stem, shape, role));
        if has_bias {
            self.add_bias(stem, &shape[..1]);
        }
    }

    fn add_bias(&mut self, stem: &'static str, shape: &[usize]) {
        let name = bias_name(self.layer, stem);
        self.list.push(Slot { name, is_bias: true, ..self.weight(stem, shape, Role::Vector) });
    }

    fn weight(&self, stem: &'static str, shape: &[usize], role: Role) -> Slot {
        Slot {
            name: weight_name(self.layer, stem),
            stem,
            is_bias: false,
            per_expert: false,
            shape: shape.into(),
            role,
            layer: self.layer,
            interleaved_head: None,
            delta: None,
        }
    }
}

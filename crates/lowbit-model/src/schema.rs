//! The tensors that an architecture has: their GGUF names and shapes, and how a Hugging Face folder stores them.

use lowbit_formats::Format;

use super::layout::Layout;
use crate::{Architecture, Config, Mixture, Placement, Proportions};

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
    /// The values, or GPT-2's one matrix of queries, keys and values.
    Value,
    /// The projection after attention.
    AttentionOutput,
    /// The matrix that scores the experts.
    Router,
    /// The gate or up projection of an MLP or of experts.
    GateOrUp,
    /// Their down projection.
    Down,
    /// A norm's weight, a bias or RoPE's divisors.
    Vector,
}

#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub name: String,
    /// Without the `model.` or `transformer.` that most folders put in front.
    pub folder_name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub layer: Option<usize>,
    pub layout: Layout,
    pub required: bool,
}

impl Slot {
    pub fn placement(&self, config: &Config) -> Placement<'_> {
        let model = Proportions {
            layers: config.layers,
            query_heads_per_kv_head: config.heads / config.kv_heads,
            experts: config.mixture.map_or(0, |mixture| mixture.experts),
        };
        Placement { role: self.role, layer: self.layer, shape: &self.shape, model }
    }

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
}

pub(crate) const EMBEDDING: &str = "token_embd.weight";
pub(crate) const POSITIONS: &str = "position_embd.weight";
pub(crate) const OUTPUT: &str = "output.weight";
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Whether a weight comes with a bias.
#[derive(Clone, Copy, PartialEq)]
enum Bias {
    Never,
    Maybe,
    Always,
}

/// Every slot, a layer at a time, so that an absurd count of layers fails at the first missing one.
pub(super) fn slots(config: &Config) -> impl Iterator<Item = Slot> {
    outer(config).into_iter().chain((0..config.layers).flat_map(|layer| layer_slots(config, layer)))
}

fn outer(config: &Config) -> Vec<Slot> {
    let Config { width, vocab, context, head_size, .. } = *config;
    let mut slots = Slots { list: Vec::new(), layer: None, folder_prefix: String::new() };
    if config.architecture == Architecture::Gpt2 {
        slots.add("token_embd", "wte", &[vocab, width], Role::Embedding, Layout::Same, Bias::Never);
        slots.add("position_embd", "wpe", &[context, width], Role::Positions, Layout::Same, Bias::Never);
        slots.vector("output_norm", "ln_f", width, Bias::Always);
    } else {
        slots.add("token_embd", "embed_tokens", &[vocab, width], Role::Embedding, Layout::Same, Bias::Never);
        slots.vector("output_norm", "norm", width, Bias::Never);
    }
    slots.add("output", "lm_head", &[vocab, width], Role::Output, Layout::Same, Bias::Never);
    if config.rope_base.is_some() {
        slots.vector("rope_freqs", "rope_freqs", head_size / 2, Bias::Never);
    }
    slots.list.iter_mut().for_each(|slot| slot.required = ![OUTPUT, ROPE_DIVISORS].contains(&slot.name.as_str()));
    slots.list
}

pub(crate) fn layer_slots(config: &Config, layer: usize) -> Vec<Slot> {
    use Bias::{Always, Maybe, Never};
    use Layout::{HalfOfRows, PerExpert, Same, Transposed};

    let Config { architecture, width, ffn_width, head_size, .. } = *config;
    let folder_prefix = format!("{}.{layer}.", if architecture == Architecture::Gpt2 { "h" } else { "layers" });
    let mut slots = Slots { list: Vec::new(), layer: Some(layer), folder_prefix };
    if architecture == Architecture::Gpt2 {
        slots.vector("attn_norm", "ln_1", width, Always);
        slots.add("attn_qkv", "attn.c_attn", &[3 * width, width], Role::Value, Transposed, Always);
        slots.add("attn_output", "attn.c_proj", &[width, width], Role::AttentionOutput, Transposed, Always);
        slots.vector("ffn_norm", "ln_2", width, Always);
        slots.add("ffn_up", "mlp.c_fc", &[ffn_width, width], Role::GateOrUp, Transposed, Always);
        slots.add("ffn_down", "mlp.c_proj", &[width, ffn_width], Role::Down, Transposed, Always);
        return slots.list;
    }

    let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
    let rotated = if architecture.interleaves_pairs() { Layout::SplitPairs(head_size) } else { Same };
    let qkv_bias = if architecture == Architecture::Qwen2 { Always } else { Maybe };
    slots.vector("attn_norm", "input_layernorm", width, Never);
    slots.add("attn_q", "self_attn.q_proj", &[queries, width], Role::QueryOrKey, rotated, qkv_bias);
    slots.add("attn_k", "self_attn.k_proj", &[keys, width], Role::QueryOrKey, rotated, qkv_bias);
    slots.add("attn_v", "self_attn.v_proj", &[keys, width], Role::Value, Same, qkv_bias);
    if matches!(architecture, Architecture::Qwen3 | Architecture::Qwen3Moe) {
        slots.vector("attn_q_norm", "self_attn.q_norm", head_size, Never);
        slots.vector("attn_k_norm", "self_attn.k_norm", head_size, Never);
    }
    slots.add("attn_output", "self_attn.o_proj", &[width, queries], Role::AttentionOutput, Same, Maybe);
    slots.vector("ffn_norm", "post_attention_layernorm", width, Never);
    let Some(Mixture { experts, .. }) = config.mixture else {
        slots.add("ffn_gate", "mlp.gate_proj", &[ffn_width, width], Role::GateOrUp, Same, Maybe);
        slots.add("ffn_up", "mlp.up_proj", &[ffn_width, width], Role::GateOrUp, Same, Maybe);
        slots.add("ffn_down", "mlp.down_proj", &[width, ffn_width], Role::Down, Same, Maybe);
        return slots.list;
    };

    let (up, down) = ([experts, ffn_width, width], [experts, width, ffn_width]);
    if architecture == Architecture::GraniteMoe {
        slots.add("ffn_gate_inp", "block_sparse_moe.router.layer", &[experts, width], Role::Router, Same, Never);
        slots.add("ffn_gate_exps", "block_sparse_moe.input_linear", &up, Role::GateOrUp, HalfOfRows(0), Never);
        slots.add("ffn_up_exps", "block_sparse_moe.input_linear", &up, Role::GateOrUp, HalfOfRows(1), Never);
        slots.add("ffn_down_exps", "block_sparse_moe.output_linear", &down, Role::Down, Same, Never);
    } else {
        slots.add("ffn_gate_inp", "mlp.gate", &[experts, width], Role::Router, Same, Never);
        slots.add("ffn_gate_exps", "mlp.experts.*.gate_proj", &up, Role::GateOrUp, PerExpert, Never);
        slots.add("ffn_up_exps", "mlp.experts.*.up_proj", &up, Role::GateOrUp, PerExpert, Never);
        slots.add("ffn_down_exps", "mlp.experts.*.down_proj", &down, Role::Down, PerExpert, Never);
    }
    slots.list
}

struct Slots {
    list: Vec<Slot>,
    layer: Option<usize>,
    folder_prefix: String,
}

impl Slots {
    fn vector(&mut self, stem: &str, folder_stem: &str, len: usize, bias: Bias) {
        self.add(stem, folder_stem, &[len], Role::Vector, Layout::Same, bias);
    }

    fn add(&mut self, stem: &str, folder_stem: &str, shape: &[usize], role: Role, layout: Layout, bias: Bias) {
        let prefix = self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let slot = |suffix: &str, shape: &[usize], role, layout, required| Slot {
            name: format!("{prefix}{stem}.{suffix}"),
            folder_name: format!("{}{folder_stem}.{suffix}", self.folder_prefix),
            shape: shape.into(),
            role,
            layer: self.layer,
            layout,
            required,
        };
        self.list.push(slot("weight", shape, role, layout, true));
        if bias != Bias::Never {
            let layout = if layout == Layout::Transposed { Layout::Same } else { layout };
            self.list.push(slot("bias", &shape[..1], Role::Vector, layout, bias == Bias::Always));
        }
    }
}

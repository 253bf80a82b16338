//! The tensors that an architecture has: their GGUF names and shapes, and how a Hugging Face folder stores them.

use rayon::prelude::*;

use crate::{Architecture, Config};

/// What a tensor is for. Recipes choose formats by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    Positions,
    /// The output matrix, or an embedding that is also that.
    Output,
    QueryOrKey,
    /// The values, or GPT-2's one matrix of queries, keys and values.
    Value,
    AttentionOutput,
    GateOrUp,
    Down,
    /// A norm's weight, a bias or RoPE's divisors.
    Vector,
}

/// How a folder's tensor differs from GGUF's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// GPT-2's projections are `[K, N]`.
    Transposed,
    /// In each head of this many rows, RoPE's pairs are half a head apart instead of neighbours.
    SplitPairs(usize),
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
    outer(config).into_iter().chain((0..config.layers).flat_map(|layer| inner(config, layer)))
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

fn inner(config: &Config, layer: usize) -> Vec<Slot> {
    use Bias::{Always, Maybe, Never};
    use Layout::{Same, Transposed};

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
    let rotated = if architecture == Architecture::Llama { Layout::SplitPairs(head_size) } else { Same };
    let qkv_bias = if architecture == Architecture::Qwen2 { Always } else { Maybe };
    slots.vector("attn_norm", "input_layernorm", width, Never);
    slots.add("attn_q", "self_attn.q_proj", &[queries, width], Role::QueryOrKey, rotated, qkv_bias);
    slots.add("attn_k", "self_attn.k_proj", &[keys, width], Role::QueryOrKey, rotated, qkv_bias);
    slots.add("attn_v", "self_attn.v_proj", &[keys, width], Role::Value, Same, qkv_bias);
    if architecture == Architecture::Qwen3 {
        slots.vector("attn_q_norm", "self_attn.q_norm", head_size, Never);
        slots.vector("attn_k_norm", "self_attn.k_norm", head_size, Never);
    }
    slots.add("attn_output", "self_attn.o_proj", &[width, queries], Role::AttentionOutput, Same, Maybe);
    slots.vector("ffn_norm", "post_attention_layernorm", width, Never);
    slots.add("ffn_gate", "mlp.gate_proj", &[ffn_width, width], Role::GateOrUp, Same, Maybe);
    slots.add("ffn_up", "mlp.up_proj", &[ffn_width, width], Role::GateOrUp, Same, Maybe);
    slots.add("ffn_down", "mlp.down_proj", &[width, ffn_width], Role::Down, Same, Maybe);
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

impl Layout {
    /// The bytes in GGUF's order, for a tensor of GGUF's `shape` whose values take `size` bytes each.
    pub(super) fn undo(self, bytes: &[u8], shape: &[usize], size: usize) -> Option<Vec<u8>> {
        let row_len = bytes.len() / shape[0];
        let rows = |fill: &(dyn Fn(usize, &mut [u8]) + Sync)| {
            let mut out = vec![0; bytes.len()];
            out.par_chunks_mut(row_len).enumerate().with_min_len(32).for_each(|(row, out)| fill(row, out));
            Some(out)
        };
        match self {
            Self::Same => None,
            Self::Transposed => rows(&|row, out| {
                let column = bytes.chunks(size).skip(row).step_by(shape[0]);
                out.chunks_mut(size).zip(column).for_each(|(out, value)| out.copy_from_slice(value));
            }),
            Self::SplitPairs(head) => rows(&|row, out| {
                let within = row % head;
                let source = row - within + within / 2 + within % 2 * (head / 2);
                out.copy_from_slice(&bytes[source * row_len..][..row_len]);
            }),
        }
    }
}

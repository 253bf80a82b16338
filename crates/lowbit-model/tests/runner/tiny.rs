//! Small random models, saved as `transformers` saves them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lowbit_formats::{Format, TensorData, safetensors};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Longer than the tokenizer's list and odd, as real embeddings can be.
pub const VOCAB: usize = 275;
pub const CONTEXT: usize = 700;
pub const LAYERS: usize = 2;
pub const EXPERTS: usize = 5;
pub const ARCHITECTURES: [&str; 6] = ["llama", "gpt2", "qwen2", "qwen3", "qwen3_moe", "granitemoe"];

/// Token `b` is the byte `b`. These follow, then `<|im_start|>`, `<|im_end|>` and the plain word `<think>`.
pub const MERGES: [(&str, &str); 8] =
    [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("1", "2"), ("12", "3"), ("123", "4"), ("Ġ", "Ġ"), ("'", "S")];
pub const START: u32 = 264;
pub const END: u32 = 265;

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.strip() + '<|im_end|>' }}\n\
                        {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub struct Tiny {
    pub config: Value,
    pub tokenizer: Value,
    pub tokenizer_config: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    rng: SmallRng,
}

impl Tiny {
    /// A model of `width` channels. Between them, the architectures use every option that the runner has.
    pub fn new(architecture: &str, width: usize) -> Self {
        let mut tiny = Self {
            config: json!({ "model_type": architecture, "vocab_size": VOCAB }),
            tokenizer: tokenizer(),
            tokenizer_config: json!({ "eos_token": "<|im_end|>", "chat_template": TEMPLATE }),
            tensors: BTreeMap::new(),
            rng: SmallRng::seed_from_u64(1),
        };
        if architecture == "gpt2" {
            tiny.gpt2(width)
        } else {
            tiny.llama(architecture, width)
        }
        tiny
    }

    fn gpt2(&mut self, width: usize) {
        self.set(json!({ "n_embd": width, "n_head": width / 64, "n_layer": LAYERS, "n_positions": CONTEXT }));
        self.random("transformer.wte.weight", &[VOCAB, width], 0.0, 0.3);
        self.random("transformer.wpe.weight", &[CONTEXT, width], 0.0, 0.3);
        self.norm("transformer.ln_f", width, true);
        for layer in 0..LAYERS {
            let name = |part: &str| format!("transformer.h.{layer}.{part}");
            ["ln_1", "ln_2"].into_iter().for_each(|part| self.norm(&name(part), width, true));
            for (part, k, n) in [("attn.c_attn", 1, 3), ("attn.c_proj", 1, 1), ("mlp.c_fc", 1, 4), ("mlp.c_proj", 4, 1)]
            {
                self.projection(&name(part), [n * width, k * width], true);
                self.tensors.get_mut(&name(&format!("{part}.weight"))).unwrap().0.reverse();
            }
            self.random(&name("attn.bias"), &[1, 1, 4, 4], 1.0, 0.0);
        }
    }

    fn llama(&mut self, architecture: &str, width: usize) {
        let heads = width / 64;
        let qwen3 = architecture.starts_with("qwen3");
        let (head_size, tied) = if qwen3 { (128, false) } else { (64, true) };
        self.set(json!({
            "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": LAYERS, "head_dim": head_size,
            "num_attention_heads": heads, "num_key_value_heads": heads / 2, "max_position_embeddings": CONTEXT,
            "rms_norm_eps": 1e-5, "rope_theta": 500.0, "tie_word_embeddings": tied,
        }));
        if architecture == "llama" {
            self.config["rope_scaling"] = json!({
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            });
        }
        self.random("model.embed_tokens.weight", &[VOCAB, width], 0.0, 0.3);
        self.norm("model.norm", width, false);
        if !tied {
            self.projection("lm_head", [VOCAB, width], false);
        }
        let (queries, keys) = (heads * head_size, heads / 2 * head_size);
        for layer in 0..LAYERS {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            for part in ["input_layernorm", "post_attention_layernorm"] {
                self.norm(&name(part), width, false);
            }
            for (part, rows) in [("q", queries), ("k", keys), ("v", keys)] {
                self.projection(&name(&format!("self_attn.{part}_proj")), [rows, width], architecture == "qwen2");
                if qwen3 && part != "v" {
                    self.norm(&name(&format!("self_attn.{part}_norm")), head_size, false);
                }
            }
            self.projection(&name("self_attn.o_proj"), [width, queries], false);
            match architecture {
                "qwen3_moe" => self.separate_experts(&name("mlp"), width),
                "granitemoe" => self.stacked_experts(&name("block_sparse_moe"), width),
                _ => self.gated_network(&name("mlp"), width, 2 * width),
            }
        }
    }

    fn gated_network(&mut self, name: &str, width: usize, inner: usize) {
        for (part, shape) in [("gate", [inner, width]), ("up", [inner, width]), ("down", [width, inner])] {
            self.projection(&format!("{name}.{part}_proj"), shape, false);
        }
    }

    fn separate_experts(&mut self, name: &str, width: usize) {
        self.set(json!({
            "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": width, "norm_topk_prob": false,
        }));
        self.projection(&format!("{name}.gate"), [EXPERTS, width], false);
        (0..EXPERTS).for_each(|expert| self.gated_network(&format!("{name}.experts.{expert}"), width, width));
    }

    fn stacked_experts(&mut self, name: &str, width: usize) {
        self.set(json!({
            "num_local_experts": EXPERTS, "num_experts_per_tok": 3, "intermediate_size": width / 2,
            "embedding_multiplier": 3.0, "attention_multiplier": 0.0625, "residual_multiplier": 0.25, "logits_scaling": 6.0,
        }));
        self.projection(&format!("{name}.router.layer"), [EXPERTS, width], false);
        let spread = 3.0 / (width as f32).sqrt();
        self.random(&format!("{name}.input_linear.weight"), &[EXPERTS, width, width], 0.0, spread);
        self.random(&format!("{name}.output_linear.weight"), &[EXPERTS, width, width / 2], 0.0, spread);
    }

    /// Sets keys of `config.json`.
    pub fn set(&mut self, keys: Value) {
        self.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    }

    pub fn random(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let values = (0..shape.iter().product()).map(|_| mean + spread * self.rng.random_range(-1.0..1.0)).collect();
        self.tensors.insert(name.into(), (shape.into(), values));
    }

    fn norm(&mut self, name: &str, len: usize, bias: bool) {
        self.random(&format!("{name}.weight"), &[len], 1.0, 0.3);
        if bias {
            self.random(&format!("{name}.bias"), &[len], 0.0, 0.3);
        }
    }

    fn projection(&mut self, name: &str, [n, k]: [usize; 2], bias: bool) {
        self.random(&format!("{name}.weight"), &[n, k], 0.0, 2.0 / (k as f32).sqrt());
        if bias {
            self.random(&format!("{name}.bias"), &[n], 0.0, 0.3);
        }
    }

    /// Saves the model in a new folder, with its weights in this many files.
    pub fn save(&self, shards: usize) -> TempDir {
        let dir = tempfile::tempdir().unwrap();
        let save_json = |name: &str, json: &Value| fs::write(dir.path().join(name), json.to_string()).unwrap();
        save_json("config.json", &self.config);
        save_json("tokenizer.json", &self.tokenizer);
        save_json("tokenizer_config.json", &self.tokenizer_config);

        let bytes: Vec<Vec<u8>> =
            self.tensors.values().map(|t| t.1.iter().flat_map(|v| v.to_le_bytes()).collect()).collect();
        let tensors: Vec<_> = (self.tensors.iter().zip(&bytes))
            .map(|((name, (shape, _)), bytes)| TensorData::new(name, Format::F32, shape, bytes).unwrap())
            .collect();
        let mut index = json!({ "weight_map": {} });
        for (shard, tensors) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
            let file = if shards == 1 { "model.safetensors".into() } else { format!("model-{shard}.safetensors") };
            save_tensors(&dir.path().join(&file), tensors);
            tensors.iter().for_each(|tensor| index["weight_map"][tensor.name()] = file.clone().into());
        }
        if shards > 1 {
            save_json("model.safetensors.index.json", &index);
        }
        dir
    }
}

fn save_tensors(path: &Path, tensors: &[TensorData]) {
    let mut writer = safetensors::Writer::create(path, tensors.iter().map(|&tensor| tensor.into())).unwrap();
    tensors.iter().for_each(|&tensor| writer.write(tensor).unwrap());
    writer.finish().unwrap();
}

fn tokenizer() -> Value {
    let mut spare = '\u{100}'..;
    let bytes = (0..=255).map(|byte| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from(byte).to_string(),
        _ => spare.next().unwrap().to_string(),
    });
    let vocab: BTreeMap<_, _> = bytes.chain(MERGES.map(|(a, b)| format!("{a}{b}"))).zip(0..).collect();
    json!({
        "added_tokens": [
            { "id": START, "content": "<|im_start|>", "special": true },
            { "id": END, "content": "<|im_end|>", "special": true },
            { "id": END + 1, "content": "<think>", "special": false },
        ],
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
        "model": { "type": "BPE", "vocab": vocab, "merges": MERGES },
    })
}

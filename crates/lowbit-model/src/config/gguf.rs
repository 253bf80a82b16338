//! The keys that a GGUF file has under its architecture's name.

use lowbit_formats::gguf::{self, Metadata};

use super::{Architecture, Config, DEFAULT_ROPE_BASE, Mixture, Multipliers, even_share, positive, size};
use crate::checkpoint::schema::EMBEDDING;
use crate::{Error, Result};

const ARCHITECTURE: &str = "general.architecture";
const LAYERS: &str = "block_count";
const CONTEXT: &str = "context_length";
const WIDTH: &str = "embedding_length";
const FFN_WIDTH: &str = "feed_forward_length";
const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
const KEY_SIZE: &str = "attention.key_length";
const VALUE_SIZE: &str = "attention.value_length";
const LAYER_NORM_EPSILON: &str = "attention.layer_norm_epsilon";
const RMS_NORM_EPSILON: &str = "attention.layer_norm_rms_epsilon";
const ROPE_BASE: &str = "rope.freq_base";
const ROPE_SIZE: &str = "rope.dimension_count";
const VOCAB: &str = "vocab_size";
const EXPERTS: &str = "expert_count";
const EXPERTS_USED: &str = "expert_used_count";
const EXPERT_WIDTH: &str = "expert_feed_forward_length";
const RENORMALIZE: &str = "expert_weights_norm";
const EMBEDDING_SCALE: &str = "embedding_scale";
const ATTENTION_SCALE: &str = "attention.scale";
const RESIDUAL_SCALE: &str = "residual_scale";
const LOGIT_DIVISOR: &str = "logit_scale";

impl Config {
    pub(crate) fn from_gguf(file: &gguf::File) -> Result<Self> {
        let metadata = file.metadata();
        let architecture = Architecture::named(metadata.get(ARCHITECTURE)?)?;
        let full = |key: &str| format!("{}.{key}", architecture.name());
        let required = |key: &str| size(&full(key), Some(metadata.get(&full(key))?));
        let optional = |key: &str| metadata.value(&full(key)).map(|_| required(key)).transpose();
        let number = |key: &str| positive(&full(key), Some(metadata.get(&full(key))?));

        let (width, heads) = (required(WIDTH)?, required(HEADS)?);
        let gpt2 = architecture == Architecture::Gpt2;
        let optional_number = |key: &str| metadata.value(&full(key)).map(|_| number(key)).transpose();
        let rope_base = optional_number(ROPE_BASE)?.unwrap_or(DEFAULT_ROPE_BASE);
        let mixture = || -> Result<_> {
            let renormalize = metadata.optional(&full(RENORMALIZE))?.unwrap_or(true);
            Ok(Mixture { experts: required(EXPERTS)?, used: required(EXPERTS_USED)?, renormalize })
        };
        let multipliers = || -> Result<_> {
            Ok(Multipliers {
                embedding: optional_number(EMBEDDING_SCALE)?.unwrap_or(1.0),
                attention: optional_number(ATTENTION_SCALE)?,
                residual: optional_number(RESIDUAL_SCALE)?.unwrap_or(1.0),
                logit_divisor: optional_number(LOGIT_DIVISOR)?.unwrap_or(1.0),
            })
        };
        let granite = architecture == Architecture::GraniteMoe;
        let config = Self {
            architecture,
            layers: required(LAYERS)?,
            width,
            ffn_width: optional(EXPERT_WIDTH)?.map_or_else(|| required(FFN_WIDTH), Ok)?,
            heads,
            kv_heads: optional(KV_HEADS)?.unwrap_or(heads),
            head_size: optional(KEY_SIZE)?.map_or_else(|| even_share(width, heads), Ok)?,
            vocab: size("the embedding's length", file.tensor(EMBEDDING)?.shape().first().map(|&rows| rows as u64))?,
            context: required(CONTEXT)?,
            norm_epsilon: number(if gpt2 { LAYER_NORM_EPSILON } else { RMS_NORM_EPSILON })?,
            rope_base: (!gpt2).then_some(rope_base),
            mixture: architecture.has_experts().then(mixture).transpose()?,
            multipliers: granite.then(multipliers).transpose()?.unwrap_or_default(),
        };
        config.refuse_unimplemented(metadata)?;
        config.validated()
    }

    /// Any key that is neither read nor switched off might change the result.
    fn refuse_unimplemented(&self, metadata: &Metadata) -> Result<()> {
        let prefix = format!("{}.", self.architecture.name());
        let granite = self.architecture == Architecture::GraniteMoe;
        for (key, value) in metadata.iter() {
            let Some(setting) = key.strip_prefix(&prefix) else { continue };
            let text = value.to_string();
            let harmless = match setting {
                LAYERS | CONTEXT | WIDTH | FFN_WIDTH | HEADS | KV_HEADS | KEY_SIZE | ROPE_BASE | VOCAB => true,
                LAYER_NORM_EPSILON | RMS_NORM_EPSILON => true,
                EXPERTS | EXPERTS_USED | EXPERT_WIDTH | RENORMALIZE if self.mixture.is_some() => true,
                EMBEDDING_SCALE | ATTENTION_SCALE | RESIDUAL_SCALE | LOGIT_DIVISOR => granite,
                // Granite's files switch RoPE off with it.
                "rope.scaling.finetuned" => !granite || text == "true",
                "rope.scaling.original_context_length" | "tensor_data_layout" => true,
                VALUE_SIZE | ROPE_SIZE => text == self.head_size.to_string(),
                "rope.scaling.type" => text == "none" || text == "linear",
                "rope.scaling.factor" | "rope.scale_linear" => text == "0" || text == "1",
                EXPERTS | EXPERTS_USED | "expert_shared_feed_forward_length" | "attention.sliding_window" => {
                    text == "0"
                }
                "attention.causal" => text == "true",
                _ => false,
            };
            if !harmless {
                return Err(Error::Unsupported(format!("setting {key} = {text}")));
            }
        }
        Ok(())
    }

    pub(crate) fn write_gguf(&self, metadata: &mut Metadata, caveats: &mut Vec<String>) {
        let full = |key: &str| format!("{}.{key}", self.architecture.name());
        metadata.insert(ARCHITECTURE, self.architecture.name());
        let sizes = [
            (LAYERS, self.layers),
            (CONTEXT, self.context),
            (WIDTH, self.width),
            (FFN_WIDTH, self.ffn_width),
            (HEADS, self.heads),
            (KV_HEADS, self.kv_heads),
            (KEY_SIZE, self.head_size),
            (VALUE_SIZE, self.head_size),
            (VOCAB, self.vocab),
        ];
        sizes.into_iter().for_each(|(key, size)| metadata.insert(full(key), size as u32));
        match self.rope_base {
            None => metadata.insert(full(LAYER_NORM_EPSILON), self.norm_epsilon),
            Some(base) => {
                metadata.insert(full(RMS_NORM_EPSILON), self.norm_epsilon);
                metadata.insert(full(ROPE_BASE), base);
                metadata.insert(full(ROPE_SIZE), self.head_size as u32);
            }
        }
        if let Some(Mixture { experts, used, renormalize }) = self.mixture {
            let sizes = [(EXPERTS, experts), (EXPERTS_USED, used), (EXPERT_WIDTH, self.ffn_width)];
            sizes.into_iter().for_each(|(key, size)| metadata.insert(full(key), size as u32));
            if !renormalize {
                caveats.push("llama.cpp will renormalize the experts' weights, which this model does not".into());
                metadata.insert(full(RENORMALIZE), false);
            }
        }
        if self.architecture == Architecture::GraniteMoe {
            let Multipliers { embedding, attention, residual, logit_divisor } = self.multipliers;
            let factors = [(EMBEDDING_SCALE, embedding), (RESIDUAL_SCALE, residual), (LOGIT_DIVISOR, logit_divisor)];
            for (key, factor) in factors.into_iter().chain(attention.map(|factor| (ATTENTION_SCALE, factor))) {
                metadata.insert(full(key), factor);
            }
        }
    }
}

//! Mistral: Llama without biases, and perhaps with a sliding window. GGUF calls it `llama`.

use super::Architecture;
use super::common::{self, Biases};
use super::llama::{LLAMA, attention};
use crate::Result;
use crate::config::Settings;
use crate::spec::ModelSpec;

pub const MISTRAL: Architecture = Architecture {
    model_type: "mistral",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096
    }"#,
    describe,
    ..LLAMA
};

fn describe(settings: &Settings) -> Result<ModelSpec> {
    common::model(settings, common::rms_norm(settings)?, |layer| {
        Ok((attention(settings, layer, Biases::None)?, common::mlp(settings, layer, false)?))
    })
}

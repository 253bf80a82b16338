//! Mistral: Llama without biases. GGUF calls it `llama`.

use lowbit::Pairing;

use super::Architecture;
use super::common::{self, Biases};
use super::llama::LLAMA;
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
    settings.require_no_window()?;
    common::model(settings, common::rms_norm(settings)?, |layer| {
        let attention = common::attention(settings, layer, Pairing::Interleaved, Biases::None)?;
        Ok((attention, common::mlp(settings, layer, false)?))
    })
}

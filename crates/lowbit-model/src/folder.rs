//! The files of a Hugging Face folder.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::text::read_json;
use crate::{Error, Result};

/// Where models are, whose names folders and their cards give.
pub(crate) const HUB: &str = "https://huggingface.co";
pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub(crate) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub(crate) const CARD: &str = "README.md";
/// The output matrix, which has no prefix.
pub(crate) const OUTPUT: &str = "lm_head.weight";
/// The part of a model that drafts tokens for speculative decoding.
pub(crate) const DRAFT_MODEL: &str = "mtp";

/// The files that a folder may lack, and that change how its model is read. The hub fetches those that exist.
pub(crate) const COMPANIONS: [&str; 9] = [
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    PROCESSOR_TEMPLATE,
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    ADAPTER_CONFIG,
];

/// The vocabulary, and the older forms of it that other tools may want.
const VOCABULARIES: [&str; 4] = [TOKENIZER, "vocab.json", "merges.txt", "tokenizer.model"];

/// What a multimodal model's other inputs need.
const PROCESSORS: [&str; 3] = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// The files of `dir` that a quantized copy of it takes over as they are, relative to it.
pub(crate) fn files_to_copy(dir: &Path) -> BTreeSet<PathBuf> {
    let files =
        COMPANIONS.into_iter().chain(VOCABULARIES).chain(PROCESSORS).map(PathBuf::from).chain(named_templates(dir));
    files.filter(|file| dir.join(file).is_file()).collect()
}

/// The files of the chat templates that have names, relative to `dir`.
pub(crate) fn named_templates(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = Path::new("additional_chat_templates");
    let entries = std::fs::read_dir(dir.join(folder)).into_iter().flatten().flatten();
    entries.map(|entry| folder.join(entry.file_name())).filter(|file| file.extension().is_some_and(|e| e == "jinja"))
}

/// The names of the files that hold the weights: the one file, or else the shards that the index lists.
pub(crate) fn weight_files(dir: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = dir.join(INDEX);
    if dir.join(WEIGHTS).exists() || !path.exists() {
        return Ok(vec![WEIGHTS.into()]);
    }
    let shards: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    match shards.iter().find(|shard| !is_plain(shard)) {
        Some(shard) => Err(Error::file(&path, format!("the shard {shard:?} is not a plain file name"))),
        None => Ok(shards.into_iter().collect()),
    }
}

/// Whether `name` is safe as one part of a path and of a URL.
pub(crate) fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// The optional prefix of a tensor's name, and the rest.
pub(crate) fn split_prefix(name: &str) -> (&str, &str) {
    const PREFIXES: [&str; 5] =
        ["model.language_model.", "language_model.model.", "language_model.", "model.", "transformer."];
    let prefix = PREFIXES.into_iter().find(|prefix| name.starts_with(prefix));
    name.split_at(prefix.map_or(0, str::len))
}

/// Whether a tensor, named without its prefix, is for images, for sound, or for drafting tokens ahead.
pub(crate) fn is_beside_the_text_model(name: &str) -> bool {
    const PARTS: [&str; 8] = [
        "visual",
        "vision_tower",
        "vision_embedder",
        "embed_vision",
        "multi_modal_projector",
        "audio_tower",
        "embed_audio",
        DRAFT_MODEL,
    ];
    name.split_once('.').is_some_and(|(part, _)| PARTS.contains(&part))
}

/// Whether a tensor is no weight, but follows from the configuration.
pub(crate) fn is_buffer(name: &str) -> bool {
    [".attn.bias", ".attn.masked_bias", ".inv_freq"].iter().any(|suffix| name.ends_with(suffix))
}

/// Whether a tensor of a folder or a GGUF file is a fixed scale for quantized activations or a quantized KV cache. lowbit
/// chooses its own scales for those, if it is asked to quantize them at all.
pub(crate) fn is_activation_scale(name: &str) -> bool {
    const SCALES: [&str; 11] = [
        "input_scale",
        "input_scale_ub",
        "input_global_scale",
        "input_zero_point",
        "activation_scale",
        "output_scale",
        "q_scale",
        "k_scale",
        "v_scale",
        "kv_scale",
        "prob_scale",
    ];
    // The second is of experts that are stacked.
    name.rsplit_once('.').is_some_and(|(_, last)| SCALES.contains(&last)) || name.ends_with("_proj_activation_scale")
}

/// Whether `path` is the configuration, the index or a shard of the model in `dir`.
pub(crate) fn stands_for_folder(path: &Path, dir: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_shard = || weight_files(dir).is_ok_and(|files| files.iter().any(|file| *file == name));
    path.is_file() && (name.eq_ignore_ascii_case(CONFIG) || name.eq_ignore_ascii_case(INDEX) || is_shard())
}

/// Whether a file's name is one by which `transformers` finds a part of a model in its folder.
pub fn is_member(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [CONFIG, INDEX, WEIGHTS].into_iter().chain(COMPANIONS).chain(VOCABULARIES).any(|member| member == name)
}

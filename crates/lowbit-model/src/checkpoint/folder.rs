//! The files of a Hugging Face folder.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde::Deserialize;

use crate::hub::is_plain;
use crate::text::read_json;
use crate::{Error, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";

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

/// A folder's name for a tensor without its optional prefix, or nothing for a buffer that the config implies.
pub(super) fn parameter_name(name: &str) -> Option<&str> {
    let is_buffer = [".attn.bias", ".attn.masked_bias", ".inv_freq"].iter().any(|suffix| name.ends_with(suffix));
    (!is_buffer).then(|| name.strip_prefix("model.").or(name.strip_prefix("transformer.")).unwrap_or(name))
}

/// Whether `path` is a folder's configuration, index or shard, and so stands for the folder.
pub(super) fn is_member(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    path.is_file() && (name == CONFIG || name == INDEX || name.ends_with(".safetensors"))
}

//! The `quantization_config` of compressed-tensors, which has a scheme for each group of modules.

use serde_json::Value;

use super::scheme::Keys;
use super::{Floats, Grid, Packing, Quantization};
use crate::Result;

const PACKED: &str = "pack-quantized";
const FORMATS: [&str; 6] =
    [PACKED, "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision"];

/// What it says of activations and of the KV cache is not followed: those stay as the model is asked to load.
pub(super) fn parse(keys: Keys) -> Result<Quantization> {
    let format = format(keys)?.unwrap_or(PACKED);
    // Early releases left the status at "frozen" as they compressed.
    if !matches!(keys.text("quantization_status").as_deref(), None | Some("compressed" | "frozen")) {
        return Err(keys.refusal("quantization_status", "compressed and frozen"));
    }
    keys.require_unset(&["transform_config", "moe_sparsity_config"])?;
    let sparsity = &keys.get("sparsity_config")["format"];
    if !sparsity.is_null() && sparsity != "dense" {
        return Err(keys.refusal("sparsity_config", "dense storage"));
    }
    let refusal = || keys.refusal("config_groups", "one scheme for all weights, or a mix of FP8 and NVFP4");
    let mut schemes = keys.get("config_groups").as_object().into_iter().flat_map(|groups| groups.values());
    let first = parse_scheme(schemes.next().ok_or_else(refusal)?, format)?;
    schemes.try_fold(first, |all, scheme| match (all, parse_scheme(scheme, format)?) {
        (Quantization::Floats(all), Quantization::Floats(next)) => {
            all.join(next).map(Quantization::Floats).ok_or_else(refusal)
        }
        (_, next) if next == all => Ok(all),
        _ => Err(refusal()),
    })
}

fn parse_scheme(scheme: &Value, folders_format: &str) -> Result<Quantization> {
    let scheme = Keys(scheme);
    let is_packed = format(scheme)?.unwrap_or(folders_format) == PACKED;
    if !scheme.get("weights").is_object() {
        return Err(scheme.refusal("weights", "a description of them"));
    }
    let weights = Keys(scheme.get("weights"));
    weights.require_unset(&["dynamic"])?;
    match weights.text("type").as_deref() {
        None | Some("int") => {
            let packing = if is_packed { Packing::CompressedTensors } else { Packing::CompressedBytes };
            Grid::compressed_tensors(weights, packing).map(Quantization::Grid)
        }
        Some("float") => Floats::compressed_tensors(weights).map(Quantization::Floats),
        _ => Err(weights.refusal("type", "int and float")),
    }
}

fn format(keys: Keys) -> Result<Option<&'static str>> {
    let known = |name| FORMATS.into_iter().find(|&known| known == name);
    let refusal = || keys.refusal("format", &FORMATS.join(", "));
    keys.text("format").map(|name| known(name).ok_or_else(refusal)).transpose()
}

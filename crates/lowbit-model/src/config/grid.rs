//! The `quantization_config` of AWQ, GPTQ and compressed-tensors, whose weights are `scale · (code − zero point)`.

use lowbit_formats::Format;
use serde_json::json;

use super::scheme::Keys;
use crate::Result;

/// An integer grid, and how a folder stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub packing: Packing,
    /// Those of a code: 4 or 8.
    pub bits: usize,
    /// The columns that share a scale and a zero point, which are a multiple of 32. `None` is a whole row.
    pub group: Option<usize>,
    /// Whether every zero point is the middle code.
    pub symmetric: bool,
    /// Whether act-order has scattered the columns of a group, so that each module must say where they are.
    pub scatters_groups: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    Awq,
    /// GPTQ's first format, which stores zero points less one.
    Gptq,
    GptqV2,
    CompressedTensors,
    /// compressed-tensors with a signed byte for each code and zero point, whatever their bits.
    CompressedBytes,
}

impl Packing {
    pub fn is_compressed_tensors(self) -> bool {
        matches!(self, Self::CompressedTensors | Self::CompressedBytes)
    }
}

impl Grid {
    pub(super) fn awq(keys: Keys) -> Result<Self> {
        for key in ["version", "format", "checkpoint_format"] {
            keys.require(key, "gemm")?;
        }
        keys.require("zero_point", true)?;
        keys.require("bits", 4)?;
        require_one_grid(keys)?;
        Ok(Self { packing: Packing::Awq, bits: 4, group: group(keys)?, symmetric: false, scatters_groups: false })
    }

    pub(super) fn gptq(keys: Keys) -> Result<Self> {
        let format_key = if keys.get("checkpoint_format").is_null() { "format" } else { "checkpoint_format" };
        let packing = match keys.text(format_key).as_deref() {
            None | Some("gptq") => Packing::Gptq,
            Some("gptq_v2") => Packing::GptqV2,
            _ => return Err(keys.refusal(format_key, "gptq and gptq_v2")),
        };
        keys.require("pack_dtype", "int32")?;
        keys.require_unset(&["is_marlin_format", "adapter", "rotation"])?;
        require_one_grid(keys)?;
        let symmetric = keys.get("sym") != false;
        // AutoGPTQ spoils the neighbours of a zero point of 0 when it takes one off. GPTQModel refuses its files too.
        let is_gptqmodel = keys.get("meta")["quantizer"].to_string().to_lowercase().contains("gptqmodel");
        if packing == Packing::Gptq && !symmetric && !is_gptqmodel {
            return Err(keys.refusal("sym", "zero points of the first format only if GPTQModel wrote them"));
        }
        let has_static_groups = keys.get("static_groups") == true || keys.get("meta")["static_groups"] == true;
        let scatters_groups = keys.get("desc_act") == true && !has_static_groups;
        Ok(Self { packing, bits: bits(keys, "bits")?, group: group(keys)?, symmetric, scatters_groups })
    }

    /// From the `weights` of one of compressed-tensors' schemes.
    pub(super) fn compressed_tensors(keys: Keys, packing: Packing) -> Result<Self> {
        let group = match keys.text("strategy").as_deref() {
            Some("group") => group(keys)?,
            Some("channel") => None,
            _ => return Err(keys.refusal("strategy", "group and channel")),
        };
        let symmetric = keys.get("symmetric") != false;
        let scatters_groups = matches!(keys.text("actorder").as_deref(), Some("group" | "dynamic"));
        Ok(Self { packing, bits: bits(keys, "num_bits")?, group, symmetric, scatters_groups })
    }

    /// The smallest format that holds rows of this length without loss, if its block divides them and the scales are
    /// f16s. `int8` holds any.
    ///
    /// `q5_0` has room for the difference of a four-bit code and any zero point.
    pub fn format(self, columns: usize) -> Format {
        let block = Format::Int4.block_len();
        let fits_int4 = columns.is_multiple_of(block) && self.group.is_none_or(|group| group.is_multiple_of(block));
        match self.bits {
            8 if self.symmetric => Format::Q8_0,
            8 => Format::Int8,
            _ if fits_int4 => Format::Int4,
            _ if self.symmetric => Format::Q4_0,
            _ => Format::Q5_0,
        }
    }
}

/// GPTQModel's `dynamic` maps patterns of modules to settings of their own. One that begins with `-:` leaves them dense.
fn require_one_grid(keys: Keys) -> Result<()> {
    let mut patterns = keys.get("dynamic").as_object().into_iter().flatten();
    if patterns.any(|(pattern, settings)| !pattern.starts_with("-:") && *settings != json!({})) {
        return Err(keys.refusal("dynamic", "only patterns that leave modules out, or change nothing"));
    }
    Ok(())
}

fn bits(keys: Keys, key: &str) -> Result<usize> {
    match keys.get(key).as_u64() {
        Some(4) => Ok(4),
        Some(8) => Ok(8),
        _ => Err(keys.refusal(key, "4 and 8")),
    }
}

fn group(keys: Keys) -> Result<Option<usize>> {
    const KEY: &str = "group_size";
    match keys.get(KEY).as_i64() {
        None if keys.get(KEY).is_null() => Ok(Some(128)),
        Some(-1) => Ok(None),
        Some(size @ 1..) if size % 32 == 0 => Ok(Some(size as usize)),
        _ => Err(keys.refusal(KEY, "multiples of 32, and -1")),
    }
}

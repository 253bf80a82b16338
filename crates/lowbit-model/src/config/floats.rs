//! The `quantization_config` of folders whose weights are FP8 or NVFP4.

use super::scheme::Keys;
use crate::Result;

/// Each module's tensors tell which of the two it is, so a folder may mix them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Floats {
    /// The rows and columns under one scale of FP8, where there is more than one for a row.
    pub block: Option<[usize; 2]>,
}

const MODELOPT_ALGORITHMS: [&str; 5] = ["fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4"];
const MODELOPT_BLOCK: [usize; 2] = [128, 128];
const NVFP4_GROUP: u64 = 16;

impl Floats {
    pub(super) fn fp8(keys: Keys) -> Result<Self> {
        keys.require("fmt", "e4m3")?;
        Ok(Self { block: block(keys, "weight_block_size")? })
    }

    /// From `config.json`, or from the `quantization` of `hf_quant_config.json`.
    pub(super) fn modelopt(keys: Keys) -> Result<Self> {
        let require_known = |keys: Keys| match keys.text("quant_algo") {
            Some(algorithm) if MODELOPT_ALGORITHMS.contains(&&algorithm[..]) => Ok(()),
            _ => Err(keys.refusal("quant_algo", &MODELOPT_ALGORITHMS.join(", "))),
        };
        match keys.get("quantized_layers").as_object() {
            Some(layers) if !layers.is_empty() => layers.values().map(Keys).try_for_each(require_known)?,
            _ => require_known(keys)?,
        }
        Ok(Self { block: Some(MODELOPT_BLOCK) })
    }

    /// From the `weights` of one of compressed-tensors' schemes.
    pub(super) fn compressed_tensors(keys: Keys) -> Result<Self> {
        keys.require("symmetric", true)?;
        match (keys.get("num_bits").as_u64(), keys.text("strategy").as_deref()) {
            (Some(4), Some("tensor_group")) => keys.require("group_size", NVFP4_GROUP).map(|()| Self::default()),
            (Some(4), _) => Err(keys.refusal("strategy", "floats of 4 bits only as NVFP4, which is tensor_group")),
            (Some(8), None | Some("tensor" | "channel")) => Ok(Self::default()),
            (Some(8), Some("block")) => Ok(Self { block: block(keys, "block_structure")? }),
            (Some(8), _) => Err(keys.refusal("strategy", "FP8 by tensor, channel or block")),
            _ => Err(keys.refusal("num_bits", "floats of 4 and 8")),
        }
    }

    /// What serves for the modules of both, unless their blocks differ.
    pub(super) fn join(self, other: Self) -> Option<Self> {
        let agree = self.block.zip(other.block).is_none_or(|(own, other)| own == other);
        agree.then_some(Self { block: self.block.or(other.block) })
    }
}

fn block(keys: Keys, key: &str) -> Result<Option<[usize; 2]>> {
    match serde_json::from_value::<Option<[usize; 2]>>(keys.get(key).clone()) {
        Ok(None) => Ok(None),
        Ok(Some([rows, columns])) if rows > 0 && columns > 0 && columns % 64 == 0 => Ok(Some([rows, columns])),
        _ => Err(keys.refusal(key, "rows and columns, of which 64 divides the columns")),
    }
}

//! The `quantization_config` of an AWQ or ParoQuant folder.

use lowbit_formats::Format;
use lowbit_formats::paro::{GROUP, MAX_ROUNDS};
use serde_json::{Value, json};

use crate::{Error, Result};

/// How a folder stores its quantized modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheme {
    pub format: Format,
    /// Those of each rotation. AWQ has none.
    pub rounds: Option<usize>,
}

const BIT_PLANE: &str = "int5-bitplane";

impl Scheme {
    /// A key that is absent has ParoQuant's default.
    pub fn parse(json: &Value) -> Result<Option<Self>> {
        if json.is_null() {
            return Ok(None);
        }
        let refusal = |key: &str, known: &str| {
            Error::Unsupported(format!("quantization_config with {key} = {}; lowbit reads {known}", json[key]))
        };
        let text = |key: &str| json[key].as_str().map(str::to_lowercase);
        let require = |key: &str, wanted: Value| {
            let found = text(key).map_or_else(|| json[key].clone(), Value::from);
            if found.is_null() || found == wanted { Ok(()) } else { Err(refusal(key, &wanted.to_string())) }
        };
        let rounds = || match json["krot"].as_u64().and_then(|rounds| usize::try_from(rounds).ok()) {
            None if json["krot"].is_null() => Ok(Some(MAX_ROUNDS)),
            Some(rounds @ 1..=MAX_ROUNDS) => Ok(Some(rounds)),
            _ => Err(refusal("krot", "1 to 8")),
        };
        let (format, rounds) = match text("quant_method").as_deref() {
            Some("awq") => {
                require("version", "gemm".into())?;
                require("zero_point", true.into())?;
                (Format::Int4, None)
            }
            Some("paroquant") if json["bits"] == 5 => {
                (require("format", BIT_PLANE.into()).map(|()| Format::Int5)?, rounds()?)
            }
            Some("paroquant") => (Format::Int4, rounds()?),
            Some("paroquant_mxfp4") => (Format::Mxfp4, rounds()?),
            // gpt-oss's, which has no modules: its experts' tensors tell by their names.
            Some("mxfp4") => return Ok(None),
            _ => return Err(refusal("quant_method", "awq, mxfp4, paroquant and paroquant_mxfp4")),
        };
        if format != Format::Int5 {
            require("bits", 4.into())?;
        }
        // MXFP4's shapes say how its scales are grouped.
        if format != Format::Mxfp4 {
            require("group_size", GROUP.into())?;
        }
        Ok(Some(Self { format, rounds }))
    }

    /// `dense` names the modules that are left as they were.
    pub fn to_json(self, dense: &[String]) -> Value {
        let mut json = match (self.format, self.rounds) {
            (_, None) => json!({ "quant_method": "awq", "version": "gemm", "zero_point": true }),
            (Format::Mxfp4, krot) => json!({ "quant_method": "paroquant_mxfp4", "krot": krot }),
            (Format::Int5, krot) => json!({ "quant_method": "paroquant", "krot": krot, "format": BIT_PLANE }),
            (_, krot) => json!({ "quant_method": "paroquant", "krot": krot }),
        };
        json["bits"] = if self.format == Format::Int5 { 5 } else { 4 }.into();
        json["group_size"] = GROUP.into();
        json["modules_to_not_convert"] = dense.into();
        json
    }
}

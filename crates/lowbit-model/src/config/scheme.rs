//! A folder's `quantization_config`.

use std::path::Path;

use lowbit_formats::Format;
use lowbit_formats::paro::{GROUP, MAX_ROUNDS};
use lowbit_formats::safetensors::File;
use serde_json::{Value, json};

use super::{Floats, Grid, compressed};
use crate::text::read_json;
use crate::{Error, Result, folder};

/// How a folder stores its quantized modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quantization {
    Grid(Grid),
    Floats(Floats),
    Paro(Scheme),
}

impl Quantization {
    /// From a whole `config.json`. `compression_config` is compressed-tensors' older key.
    pub fn parse(config: &Value) -> Result<Option<Self>> {
        let places = ["/quantization_config", "/text_config/quantization_config", "/compression_config"];
        let Some(json) = places.into_iter().filter_map(|place| config.pointer(place)).find(|json| !json.is_null())
        else {
            return Ok(None);
        };
        let keys = Keys(json);
        Ok(Some(match keys.text("quant_method").as_deref() {
            Some("awq") => Self::Grid(Grid::awq(keys)?),
            Some("gptq") => Self::Grid(Grid::gptq(keys)?),
            Some("compressed-tensors") => compressed::parse(keys)?,
            Some("fp8" | "fbgemm_fp8") => Self::Floats(Floats::fp8(keys)?),
            Some("modelopt") => Self::Floats(Floats::modelopt(keys)?),
            Some("paroquant") if json["bits"] == 5 => Self::Paro(Scheme::paro(keys, Format::Int5)?),
            Some("paroquant") => Self::Paro(Scheme::paro(keys, Format::Int4)?),
            Some("paroquant_mxfp4") => Self::Paro(Scheme::paro(keys, Format::Mxfp4)?),
            // gpt-oss's, which has no modules: its experts' tensors tell by their names.
            Some("mxfp4") => return Ok(None),
            _ => {
                let known =
                    "awq, compressed-tensors, fbgemm_fp8, fp8, gptq, modelopt, mxfp4, paroquant and paroquant_mxfp4";
                return Err(keys.refusal("quant_method", known));
            }
        }))
    }

    /// What the folder's `config.json` has `stated`, if anything. ModelOpt has had a file of its own, which a download
    /// may lack; the tensors of its FP8 and NVFP4 say as much.
    pub fn of_folder(stated: Option<Self>, dir: &Path, weights: &File) -> Result<Self> {
        if let Some(stated) = stated {
            return Ok(stated);
        }
        if let Some(name) = weights.names().find(|name| name.ends_with(".qweight")) {
            return Err(Error::Invalid(format!(
                "{name} is quantized, but {} has no quantization_config",
                folder::CONFIG
            )));
        }
        let path = dir.join(folder::MODELOPT_CONFIG);
        if !path.exists() {
            return Ok(Self::Floats(Floats::default()));
        }
        Floats::modelopt(Keys(&read_json::<Value>(&path)?["quantization"])).map(Self::Floats)
    }

    /// Those of each rotation, if the modules have one.
    pub fn rounds(self) -> Option<usize> {
        if let Self::Paro(scheme) = self { scheme.rounds } else { None }
    }
}

/// A `quantization_config`, or an object in it.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a>(pub &'a Value);

impl<'a> Keys<'a> {
    /// Null if it is absent.
    pub fn get(self, key: &str) -> &'a Value {
        &self.0[key]
    }

    /// In lower case.
    pub fn text(self, key: &str) -> Option<String> {
        self.get(key).as_str().map(str::to_lowercase)
    }

    pub fn refusal(self, key: &str, known: &str) -> Error {
        Error::Unsupported(format!("quantization_config with {key} = {}; lowbit reads {known}", self.get(key)))
    }

    /// A key that is absent is taken to have the wanted value.
    pub fn require(self, key: &str, wanted: impl Into<Value>) -> Result<()> {
        let wanted = wanted.into();
        let found = self.text(key).map_or_else(|| self.get(key).clone(), Value::from);
        if found.is_null() || found == wanted { Ok(()) } else { Err(self.refusal(key, &wanted.to_string())) }
    }

    pub fn require_unset(self, keys: &[&str]) -> Result<()> {
        let is_set = |key: &&&str| ![json!(null), json!(false), json!({})].contains(self.get(key));
        keys.iter().find(is_set).map_or(Ok(()), |key| Err(self.refusal(key, "folders without it")))
    }
}

/// The modules of a ParoQuant folder, or of the AWQ folder that `quantize` writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheme {
    pub format: Format,
    /// Those of each rotation. AWQ has none.
    pub rounds: Option<usize>,
}

const BIT_PLANE: &str = "int5-bitplane";

impl Scheme {
    /// A key that is absent has ParoQuant's default.
    fn paro(keys: Keys, format: Format) -> Result<Self> {
        let rounds = match keys.get("krot").as_u64().and_then(|rounds| usize::try_from(rounds).ok()) {
            None if keys.get("krot").is_null() => MAX_ROUNDS,
            Some(rounds @ 1..=MAX_ROUNDS) => rounds,
            _ => return Err(keys.refusal("krot", "1 to 8")),
        };
        if format == Format::Int5 {
            keys.require("format", BIT_PLANE)?;
        } else {
            keys.require("bits", 4)?;
        }
        // MXFP4's shapes say how its scales are grouped.
        if format != Format::Mxfp4 {
            keys.require("group_size", GROUP)?;
        }
        Ok(Self { format, rounds: Some(rounds) })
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

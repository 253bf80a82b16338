//! The architectures. Each is one file that turns a model's settings into a [`ModelSpec`], and says what a folder
//! calls its tensors. `docs/runner.md` shows how to add one.

mod common;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite4;
mod granitemoe;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;

use lowbit_formats::gguf;
use serde_json::Value;

use crate::config::{self, Record, Settings};
use crate::layout::Layout;
use crate::schema::{self, Slot};
use crate::spec::ModelSpec;
use crate::{Error, Result};

/// Where several have one name, a model gets the first that agrees with it on having experts.
const ARCHITECTURES: &[&Architecture] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &gpt2::GPT2,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &qwen3_next::QWEN3_NEXT,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gemma4::GEMMA4_UNIFIED,
    &gpt_oss::GPT_OSS,
    &lfm2::LFM2,
    &lfm2::LFM2_MOE,
    &phi3::PHI3,
    &granite::GRANITE,
    &granitemoe::GRANITE_MOE,
    &granite4::GRANITE4,
    &granite4::GRANITE4_MOE,
    &llama::SPARSE_LLAMA,
];

pub(crate) struct Architecture {
    /// Its name in `config.json`.
    model_type: &'static str,
    /// That of a multimodal model whose text model it is.
    multimodal_type: Option<&'static str>,
    /// Its name in GGUF.
    pub gguf_name: &'static str,
    has_experts: bool,
    /// A JSON object of what `transformers` takes for keys that `config.json` lacks.
    defaults: &'static str,
    /// Keys of `config.json`, each with another name that it goes by.
    aliases: &'static [(&'static str, &'static str)],
    /// What a folder puts before a layer's number.
    layers_name: &'static str,
    /// A folder's names for tensors, which are tried before [Llama's](common::TENSOR_NAMES).
    tensor_names: &'static [TensorName],
    /// Whether a folder has the weights of its norms less one, but for a delta rule's.
    norms_less_one: bool,
    /// [Stems](Slot::stem) for which its GGUF files have others.
    gguf_stems: &'static [(&'static str, &'static str)],
    /// Whether it was trained with experts in MXFP4, which a mix then leaves as they are.
    pub has_native_mxfp4: bool,
    /// The ends of the GGUF names of tensors that llama.cpp does not load in this architecture.
    unknown_to_llama_cpp: &'static [&'static str],
    describe: fn(&Settings) -> Result<ModelSpec>,
}

/// A [stem](Slot::stem), the name of that weight in a folder or in one of its layers, and how it is stored there. A bias
/// has `.bias` in place of `.weight`, unless it has a line of its own. A stem may have several names.
type TensorName = (&'static str, &'static str, Layout);

/// The stems of the tensors in which a GGUF file may have several slots.
const FUSED_IN_GGUF: [TensorName; 8] = [
    ("ffn_gate_exps", "ffn_gate_up_exps", Layout::HalfOfRows(0)),
    ("ffn_up_exps", "ffn_gate_up_exps", Layout::HalfOfRows(1)),
    ("attn_qkv", "attn_qkv_gate", Layout::Qkvz),
    ("attn_gate", "attn_qkv_gate", Layout::Qkvz),
    ("attn_qkv", "ssm_in", Layout::QkvzByKeyHead),
    ("attn_gate", "ssm_in", Layout::QkvzByKeyHead),
    ("ssm_beta", "ssm_beta_alpha", Layout::HalfOfRows(0)),
    ("ssm_alpha", "ssm_beta_alpha", Layout::HalfOfRows(1)),
];

/// A model, as its settings describe it.
pub(crate) struct Description {
    pub architecture: &'static Architecture,
    pub spec: ModelSpec,
    pub record: Record,
}

/// One way in which a file may store a slot.
#[derive(Clone)]
pub(crate) struct StoredName {
    /// Without the [prefix](crate::folder::split_prefix) that most folders put in front.
    pub name: String,
    pub layout: Layout,
}

/// The model of a `config.json`.
pub(crate) fn describe_json(json: Value) -> Result<Description> {
    let lacks_type = || Error::Invalid("config.json has no model_type".into());
    let Value::Object(json) = json else { return Err(lacks_type()) };
    let name = json.get("model_type").and_then(Value::as_str).ok_or_else(lacks_type)?;
    let is_multimodal = |known: &Architecture| known.multimodal_type.is_some_and(|known| is_same_name(known, name));
    let has_experts = json.get(common::EXPERTS.json).is_none_or(|experts| *experts != 0);
    let named = ARCHITECTURES.iter().filter(|known| is_same_name(known.model_type, name) || is_multimodal(known));
    let found = named.min_by_key(|known| known.has_experts != has_experts);
    let architecture = found.ok_or_else(|| unknown(name, |known| known.multimodal_type.unwrap_or(known.model_type)))?;
    let is_multimodal = is_multimodal(architecture) && json.contains_key("text_config");
    let json = if is_multimodal { config::text_model(json) } else { json };
    let Architecture { model_type, gguf_name, defaults, aliases, .. } = architecture;
    if is_multimodal
        && let Some(text_type) = json.get("model_type").and_then(Value::as_str)
        && ![model_type, architecture.multimodal_type.unwrap_or_default()]
            .iter()
            .any(|name| is_same_name(name, text_type))
    {
        return Err(Error::Unsupported(format!("text model {text_type:?} in place of {model_type}")));
    }
    let mut description = architecture.read(Settings::from_json(json, model_type, gguf_name, defaults, aliases)?)?;
    description.record.is_multimodal = is_multimodal;
    Ok(description)
}

/// The model of a GGUF file.
pub(crate) fn describe_gguf(file: &gguf::File) -> Result<Description> {
    let (name, has_experts) = Settings::gguf_architecture(file.metadata())?;
    let named = ARCHITECTURES.iter().filter(|known| is_same_name(known.gguf_name, name));
    let found = named.min_by_key(|known| known.has_experts != has_experts);
    let architecture = found.ok_or_else(|| unknown(name, |known| known.gguf_name))?;
    architecture.read(Settings::from_gguf(file, architecture.model_type, architecture.gguf_name))
}

fn is_same_name(a: &str, b: &str) -> bool {
    a.replace('_', "").eq_ignore_ascii_case(&b.replace('_', ""))
}

fn unknown(name: &str, name_of: fn(&Architecture) -> &'static str) -> Error {
    let mut known = Vec::from_iter(ARCHITECTURES.iter().map(|known| name_of(known)));
    known.sort_unstable();
    known.dedup();
    Error::Unsupported(format!("architecture {name:?}; the known ones are {}", known.join(", ")))
}

impl Architecture {
    fn read(&'static self, settings: Settings) -> Result<Description> {
        let spec = (self.describe)(&settings)?;
        spec.validate()?;
        let is_unknown = |slot: &Slot| self.unknown_to_llama_cpp.iter().any(|end| slot.name.ends_with(end));
        if let Some(Slot { name, .. }) = schema::slots(&spec).find(is_unknown) {
            settings.caveat(&format!("llama.cpp will not load this file: its {} has no {name}", self.gguf_name));
        }
        Ok(Description { architecture: self, spec, record: settings.finish()? })
    }

    /// Those that a GGUF file of this one may have been converted from.
    pub fn alike_in_gguf(&self) -> Vec<&'static Self> {
        let is_alike = |other: &&Self| (other.gguf_name, other.has_experts) == (self.gguf_name, self.has_experts);
        ARCHITECTURES.iter().copied().filter(is_alike).collect()
    }

    /// The ways in which a folder may store `slot`, the commonest first.
    pub fn folder_names(&self, slot: &Slot) -> Vec<StoredName> {
        let prefix = slot.layer.map(|layer| format!("{}.{layer}.", self.layers_name)).unwrap_or_default();
        let is_less_one = self.norms_less_one && slot.stem.ends_with("_norm") && slot.delta.is_none();
        let folder_name = |&(stem, name, layout): &TensorName| {
            let (name, layout) = match stem.strip_prefix(slot.stem)? {
                "" if slot.is_bias => (format!("{}.bias", name.strip_suffix(".weight")?), layout.of_bias()),
                "" => (name.into(), layout),
                ".bias" if slot.is_bias => (name.into(), layout),
                _ => return None,
            };
            let layout = match slot.interleaved_head {
                Some(head_size) => Layout::SplitPairs(head_size),
                None if is_less_one => Layout::MinusOne,
                None => layout,
            };
            Some(StoredName { name: format!("{prefix}{name}"), layout })
        };
        self.tensor_names.iter().chain(common::TENSOR_NAMES).filter_map(folder_name).collect()
    }

    /// The ways in which a GGUF file may store `slot`. The first is the one that lowbit writes.
    pub fn gguf_names(&self, slot: &Slot) -> Vec<StoredName> {
        let renamed = self.gguf_stems.iter().find(|(stem, _)| *stem == slot.stem);
        let own = renamed.map(|&(_, stem)| stem).into_iter().chain([slot.stem]).map(|stem| (stem, Layout::Same));
        let may_be_fused = slot.is_stack() || slot.delta.is_some();
        let fused = FUSED_IN_GGUF.into_iter().filter(|(stem, ..)| may_be_fused && *stem == slot.stem);
        let stored_name = |(stem, layout)| StoredName { name: slot.name.replace(slot.stem, stem), layout };
        own.chain(fused.map(|(_, stem, layout)| (stem, layout))).map(stored_name).collect()
    }
}

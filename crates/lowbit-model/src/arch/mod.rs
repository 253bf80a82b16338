//! The architectures. Each is one file that turns a model's settings into a [`ModelSpec`], and says what a folder
//! calls its tensors. `docs/runner.md` shows how to add one.

mod common;
mod gpt2;
mod granite;
mod granitemoe;
mod llama;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_moe;

use lowbit_formats::gguf;
use serde_json::Value;

use crate::config::{Record, Settings};
use crate::layout::Layout;
use crate::schema::{self, Slot};
use crate::spec::ModelSpec;
use crate::{Error, Result};

/// Where several have one name in GGUF, a file gets the first that agrees with it on having experts.
const ARCHITECTURES: &[&Architecture] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &gpt2::GPT2,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &granite::GRANITE,
    &granitemoe::GRANITE_MOE,
];

pub(crate) struct Architecture {
    /// Its name in `config.json`.
    model_type: &'static str,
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
    /// The ends of the GGUF names of tensors that llama.cpp does not load in this architecture.
    unknown_to_llama_cpp: &'static [&'static str],
    describe: fn(&Settings) -> Result<ModelSpec>,
}

/// A [stem](Slot::stem), the name of that weight in a folder or in one of its layers, and how it is stored there. A bias
/// has `.bias` in place of `.weight`. A stem may have several names.
type TensorName = (&'static str, &'static str, Layout);

/// A model, as its settings describe it.
pub(crate) struct Description {
    pub architecture: &'static Architecture,
    pub spec: ModelSpec,
    pub record: Record,
}

/// One way in which a folder may store a slot.
#[derive(Clone)]
pub(crate) struct FolderName {
    /// Without the `model.` or `transformer.` that most folders put in front.
    pub name: String,
    pub layout: Layout,
}

/// The model of a `config.json`.
pub(crate) fn describe_json(json: Value) -> Result<Description> {
    let lacks_type = || Error::Invalid("config.json has no model_type".into());
    let Value::Object(json) = json else { return Err(lacks_type()) };
    let name = json.get("model_type").and_then(Value::as_str).ok_or_else(lacks_type)?;
    let found = ARCHITECTURES.iter().find(|known| is_same_name(known.model_type, name));
    let architecture = found.ok_or_else(|| unknown(name, |known| known.model_type))?;
    let Architecture { model_type, gguf_name, defaults, aliases, .. } = architecture;
    architecture.read(Settings::from_json(json, model_type, gguf_name, defaults, aliases)?)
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
    known.dedup();
    Error::Unsupported(format!("architecture {name:?}; the known ones are {}", known.join(", ")))
}

impl Architecture {
    fn read(&'static self, settings: Settings) -> Result<Description> {
        let spec = (self.describe)(&settings)?;
        for layer in &spec.layers {
            layer.validate()?;
        }
        let is_unknown = |slot: &Slot| self.unknown_to_llama_cpp.iter().any(|end| slot.name.ends_with(end));
        if let Some(Slot { name, .. }) = schema::slots(&spec).find(is_unknown) {
            settings.caveat(&format!("llama.cpp will not load this file: its {} has no {name}", self.gguf_name));
        }
        Ok(Description { architecture: self, spec, record: settings.finish()? })
    }

    /// The ways in which a folder may store `slot`, the commonest first.
    pub fn folder_names(&self, slot: &Slot) -> Vec<FolderName> {
        let prefix = slot.layer.map(|layer| format!("{}.{layer}.", self.layers_name)).unwrap_or_default();
        let folder_name = |&(_, name, layout): &TensorName| {
            let name = if slot.is_bias { name.replace(".weight", ".bias") } else { name.into() };
            let layout = match (slot.interleaved_head, layout) {
                (Some(head_size), _) => Layout::SplitPairs(head_size),
                (None, Layout::Transposed) if slot.is_bias => Layout::Same,
                (None, layout) => layout,
            };
            FolderName { name: format!("{prefix}{name}"), layout }
        };
        let names = self.tensor_names.iter().chain(common::TENSOR_NAMES);
        names.filter(|(stem, ..)| *stem == slot.stem).map(folder_name).collect()
    }
}

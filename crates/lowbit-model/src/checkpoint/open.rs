//! From a path to a [`Checkpoint`]: every slot of the model is filled, and every tensor of the files accounted for.

use std::path::Path;
use std::sync::OnceLock;

use lowbit_formats::{Format, TensorInfo, gguf, safetensors};
use serde_json::Value;

use super::inventory::Inventory;
use super::mxfp4::Mxfp4Experts;
use super::stacked_fp8::StackedFp8;
use super::{Checkpoint, Entry, Modules, Source, Stored};
use crate::arch::{self, Description};
use crate::config::Quantization;
use crate::schema::{self, EMBEDDING, Slot};
use crate::spec::ModelSpec;
use crate::text::read_json;
use crate::{Error, Recipe, Result, folder};

/// Refuses a `config.json` that describes a model which the runner lacks.
pub(crate) fn require_supported(config: &Path) -> Result<()> {
    describe_folder(read_json(config)?).map(drop)
}

fn describe_folder(config: Value) -> Result<(Description, Option<Quantization>)> {
    let quantization = Quantization::parse(&config);
    Ok((arch::describe_json(config)?, quantization?))
}

impl Checkpoint {
    /// Opens a GGUF file, or a Hugging Face folder by its own path or that of its weights or `config.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            return Self::open_folder(path, path);
        }
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if folder::stands_for_folder(path, dir) {
            Self::open_folder(dir, dir)
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
            Self::open_folder(dir, path)
        } else {
            Self::open_gguf(path)
        }
    }

    /// A model for timing: the one that this text of a `config.json` describes, with seeded random weights in the
    /// recipe's formats. It has no tokenizer.
    pub fn random(config_json: &str, recipe: Recipe) -> Result<Self> {
        let config = serde_json::from_str(config_json).map_err(|error| Error::file(folder::CONFIG.as_ref(), error))?;
        let description = arch::describe_json(config)?;
        let entry = |slot: Slot| {
            let format = recipe.format(&slot, &description.spec);
            TensorInfo::new(&slot.name, format, &slot.shape).byte_len()?;
            Ok(Entry { slot, format, stored: Stored::Random })
        };
        let entries = schema::slots(&description.spec).map(entry).collect::<Result<_>>()?;
        Ok(Self::new(description, Source::Random(OnceLock::new()), entries, Vec::new()))
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let file = gguf::open(path)?;
        let description = arch::describe_gguf(&file)?;
        let Description { architecture, spec, record } = &description;
        let mut inventory = Inventory::of_gguf(&file);
        let mut entries = Vec::new();
        for slot in schema::slots(spec) {
            let names = architecture.gguf_names(&slot);
            entries.push(inventory.take(slot, &names)?);
        }
        inventory.take_scales(&mut entries);
        let layers = spec.layers.len();
        let drafts = layers..layers + record.draft_layers;
        let unused = inventory.finish(|name| match split_layer(name, "blk") {
            Some((layer, _)) if drafts.contains(&layer) => true,
            Some((layer, rest)) => is_spare_kv(spec, layer, rest, "attn_"),
            // The encoders of images and sound, and what projects their results.
            None => ["v.", "a.", "mm."].iter().any(|part| name.starts_with(part)),
        })?;
        Ok(Self::new(description, Source::Gguf(file), entries, unused))
    }

    fn open_folder(dir: &Path, weights: &Path) -> Result<Self> {
        if dir.join(folder::ADAPTER_CONFIG).exists() {
            let cause = "PEFT adapter, in a model's folder; an adapter needs a folder of its own, which goes to --lora";
            return Err(Error::Unsupported(format!("{}, a {cause}", folder::ADAPTER_CONFIG)));
        }
        let (mut description, stated) = describe_folder(read_json(&dir.join(folder::CONFIG))?)?;
        let Description { architecture, spec, record } = &mut description;
        let weights = safetensors::open(weights)?;
        let quantization = Quantization::of_folder(stated, dir, &weights)?;
        let mut inventory = Inventory::of_folder(&weights)?;
        // As in `transformers`, a model that is said to be tied may store either matrix or both, and is not tied
        // after all if they differ.
        if spec.tied {
            let embedding = schema::slots(spec).find(|slot| slot.name == EMBEDDING).expect("every model has one");
            spec.tied = inventory.tie(&architecture.folder_names(&embedding)[0].name, folder::OUTPUT)?;
            weights.release();
        }

        let mut entries = Vec::new();
        for slot in schema::slots(spec) {
            let names = architecture.folder_names(&slot);
            entries.push(if let Some(modules) = Modules::find(&inventory, quantization, &slot, &names) {
                modules.take(&weights, &mut inventory, quantization, slot)?
            } else if let Some(experts) = Mxfp4Experts::find(&inventory, &names) {
                experts.take(&weights, &mut inventory, slot)?
            } else if let Some(experts) = StackedFp8::find(&inventory, quantization, &slot, &names) {
                experts.take(&weights, &mut inventory, slot)?
            } else if let Some(values) = record.tensors.get(&slot.name[..]) {
                let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                Entry { slot, format: Format::F32, stored: Stored::Computed(bytes) }
            } else {
                inventory.take(slot, &names)?
            });
        }
        let unused = inventory.finish(|name| match split_layer(name, "layers") {
            Some((layer, rest)) => is_spare_kv(spec, layer, rest, "self_attn."),
            None => folder::is_beside_the_text_model(name),
        })?;
        Ok(Self::new(description, Source::Folder { dir: dir.into(), weights }, entries, unused))
    }

    fn new(description: Description, source: Source, entries: Vec<Entry>, unused: Vec<String>) -> Self {
        let Description { architecture, spec, record } = description;
        Self { architecture, spec, record, source, entries, unused, adapters: Vec::new() }
    }
}

/// The number of the layer that a tensor is in, and its name there.
fn split_layer<'a>(name: &'a str, layers_name: &str) -> Option<(usize, &'a str)> {
    let (layer, rest) = name.strip_prefix(layers_name)?.strip_prefix('.')?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// Whether a layer's tensor is for keys or values, although the layer reads another's. Attention's names have `prefix`.
fn is_spare_kv(spec: &ModelSpec, layer: usize, name: &str, prefix: &str) -> bool {
    let attention = spec.layers.get(layer).and_then(|layer| layer.mixer.attention());
    attention.is_some_and(|attention| !attention.has_kv())
        && name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(['k', 'v']))
}

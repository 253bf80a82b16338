//! A model's files, seen the same way whether they are GGUF or a Hugging Face folder.

mod card;
mod floats;
mod grid;
mod inventory;
mod lora;
mod module;
mod modules;
mod mxfp4;
mod open;
mod quantized_folder;
mod random;
mod read;
mod recommended;
mod stacked_fp8;
mod text_files;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use lowbit_formats::gguf::{self, Metadata};
use lowbit_formats::{Format, safetensors};

use self::card::Card;
use self::lora::Adapted;
pub(crate) use self::modules::Modules;
use self::mxfp4::Mxfp4Experts;
pub(crate) use self::open::require_supported;
pub use self::quantized_folder::{QuantizedFolder, QuantizedModule};
use self::random::Pools;
pub(crate) use self::read::Bytes;
pub use self::recommended::Recommended;
use self::recommended::SUPPRESSED;
use self::stacked_fp8::StackedFp8;
use crate::arch::Architecture;
use crate::config::{LAYERS, Quantization, Record};
use crate::layout::Layout;
use crate::schema::{self, Role, Slot};
use crate::spec::{FfnSpec, ModelSpec};
use crate::{Config, Error, Formats, Placement, Recipe, Result, Tokenizer, folder};

/// A model on disk whose tensors are known to match its configuration.
///
/// Tensors have GGUF's names and layouts, whichever kind of file holds them. Only the value heads of
/// Qwen 3.5's delta rule stay in a folder's order.
pub struct Checkpoint {
    architecture: &'static Architecture,
    spec: ModelSpec,
    record: Record,
    source: Source,
    entries: Vec<Entry>,
    /// The stored names of the tensors that the text model does without.
    unused: Vec<String>,
    /// The folders of the adapters that are merged into it.
    adapters: Vec<PathBuf>,
}

enum Source {
    Gguf(gguf::File),
    Folder {
        dir: PathBuf,
        weights: safetensors::File,
    },
    /// Drawn when the first tensor is read, so that a model's size can be asked at no cost.
    Random(OnceLock<Pools>),
}

/// A slot that the files fill.
#[derive(Clone)]
pub(crate) struct Entry {
    pub slot: Slot,
    pub format: Format,
    pub stored: Stored,
}

/// Where an entry's values are.
#[derive(Clone)]
pub(crate) enum Stored {
    Tensors {
        names: Vec<String>,
        layout: Layout,
    },
    /// In the quantized modules of a folder.
    Modules {
        modules: Modules,
        quantization: Quantization,
    },
    Mxfp4(Mxfp4Experts),
    StackedFp8(StackedFp8),
    /// In a GGUF file's tensor of `nvfp4`, and in the one of scales beside it.
    Scaled {
        name: String,
        layout: Layout,
    },
    Adapted(Arc<Adapted>),
    /// They follow from a folder's settings.
    Computed(Vec<u8>),
    Random,
}

impl Entry {
    /// Whether it is stored for rotated activations.
    pub fn is_rotated(&self) -> bool {
        matches!(self.stored, Stored::Modules { quantization, .. } if quantization.rounds().is_some())
    }

    /// Under act-order, the input that each of its stored columns takes. Each expert has its own.
    pub fn column_order(&self) -> Option<&[u32]> {
        if let Stored::Modules { modules, .. } = &self.stored { modules.column_order.as_deref() } else { None }
    }

    /// What it is encoded as when `format` is asked for. `nvfp4` gets a scale, unless the entry has done without.
    pub fn encoding_for(&self, format: Format) -> Format {
        if format == Format::Nvfp4 && self.format != format { Format::Nvfp4Scaled } else { format }
    }

    /// Whether it is put together from several tensors, and so has no parts that can be read alone.
    fn is_read_whole(&self) -> bool {
        !matches!(self.stored, Stored::Tensors { .. } | Stored::Computed(_) | Stored::Random)
    }

    fn bytes(&self) -> usize {
        self.slot.bytes(self.format)
    }
}

impl Checkpoint {
    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.spec.config
    }

    /// Whether it also takes images or sound. Only its text model runs.
    pub fn is_multimodal(&self) -> bool {
        self.record.is_multimodal
            || self.unused_parts().any(|part| !["blk", "layers", folder::DRAFT_MODEL].contains(&part))
    }

    /// Reads the tokenizer and chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.source {
            Source::Gguf(file) => Tokenizer::from_gguf(file.metadata(), self.config().vocab),
            Source::Folder { dir, .. } => Tokenizer::from_folder(dir, self.config().vocab),
            Source::Random(_) => Err(Error::Argument("a random model has no tokenizer".into())),
        }
    }

    /// Reads the sampling that its makers recommend.
    pub fn recommended(&self) -> Result<Recommended> {
        match &self.source {
            Source::Gguf(file) => Recommended::from_gguf(file.metadata()),
            Source::Folder { dir, .. } => Recommended::from_folder(dir),
            Source::Random(_) => Ok(Recommended::default()),
        }
    }

    /// The tokens that it must never draw. As in `transformers` and llama.cpp, numbers that are no token are left out.
    pub(crate) fn suppressed_tokens(&self) -> Result<Vec<i32>> {
        let mut tokens = match &self.source {
            Source::Gguf(file) => file.metadata().optional::<&[i32]>(SUPPRESSED)?.unwrap_or_default().to_vec(),
            Source::Folder { dir, .. } => recommended::suppressed_in_folder(dir)?,
            Source::Random(_) => Vec::new(),
        };
        tokens.retain(|&token| usize::try_from(token).is_ok_and(|token| token < self.config().vocab));
        Ok(tokens)
    }

    /// The files that it consists of: every part of a GGUF file, or a folder's weights, settings and tokenizer, and
    /// those of its adapters.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let of_adapter =
            |dir: &PathBuf| [folder::ADAPTER_CONFIG, folder::ADAPTER_WEIGHTS, folder::CARD].map(|file| dir.join(file));
        self.own_files().into_iter().chain(self.adapters.iter().flat_map(of_adapter)).collect()
    }

    fn own_files(&self) -> Vec<PathBuf> {
        match &self.source {
            Source::Gguf(file) => file.paths().to_vec(),
            Source::Folder { dir, weights } => {
                let listed = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
                let templates = folder::named_templates(dir).map(|file| dir.join(file));
                listed
                    .filter(|path| folder::is_member(path))
                    .chain(templates)
                    .chain([dir.join(folder::CARD)])
                    .chain(weights.paths().iter().cloned())
                    .collect()
            }
            Source::Random(_) => Vec::new(),
        }
    }

    /// The most stored bytes that one pass over `tokens` tokens reads. A token meets one row of an embedding and a few
    /// of the experts, so it takes many to read the whole model.
    #[doc(hidden)]
    pub fn bytes_read(&self, tokens: usize) -> u64 {
        let read = |entry: &Entry| {
            let ffn = entry.slot.layer.map(|layer| self.spec.layers[layer].ffn);
            let parts_met = match (entry.slot.role, ffn) {
                (Role::Embedding | Role::Positions, _) => tokens,
                (_, Some(FfnSpec::Moe(moe))) if entry.slot.per_expert => tokens.saturating_mul(moe.top_k),
                _ => return entry.bytes(),
            };
            let parts = entry.slot.shape[0];
            entry.bytes() / parts * parts_met.min(parts)
        };
        self.entries.iter().map(|entry| read(entry) as u64).fold(0, u64::saturating_add)
    }

    /// Forgets all but the first `layers` layers, which makes a small model with real weights for tests.
    pub fn keep_layers(&mut self, layers: usize) -> Result<()> {
        let all = self.config().layers;
        if !(1..=all).contains(&layers) {
            return Err(Error::Argument(format!("cannot keep {layers} of the model's {all} layers")));
        }
        let shares_kv = self.spec.attentions().any(|attention| !attention.has_kv());
        if layers < all && (shares_kv || self.spec.layer_embedding().is_some()) {
            return Err(Error::Argument("cannot leave out layers of a model whose layers share tensors".into()));
        }
        self.spec.config.layers = layers;
        self.spec.layers.truncate(layers);
        let needed = BTreeSet::from_iter(schema::slots(&self.spec).map(|slot| slot.name));
        self.entries.retain(|entry| needed.contains(&entry.slot.name));
        Ok(())
    }

    pub(crate) fn architecture(&self) -> &'static Architecture {
        self.architecture
    }

    pub(crate) fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.slot.name == name)
    }

    /// The name that a slot has in a GGUF file of lowbit's.
    pub(crate) fn gguf_name(&self, slot: &Slot) -> String {
        self.architecture.gguf_names(slot).swap_remove(0).name
    }

    /// The stored names of the tensors that the text model does without.
    pub(crate) fn unused(&self) -> &[String] {
        &self.unused
    }

    /// What each of their names begins with.
    fn unused_parts(&self) -> impl Iterator<Item = &str> {
        self.unused.iter().filter_map(|name| folder::split_prefix(name).1.split('.').next())
    }

    /// The format that a recipe asks for in an entry, and the one that it gets.
    pub(crate) fn formats(&self, entry: &Entry, recipe: Recipe) -> Formats {
        match self.keeps_format(entry, recipe) {
            true => Formats { wanted: entry.format, used: entry.format },
            false => recipe.formats(&Placement::of(&entry.slot, &self.spec)),
        }
    }

    /// Whether an entry is of experts that were trained in MXFP4, which any other format could only approximate.
    pub(crate) fn keeps_format(&self, entry: &Entry, recipe: Recipe) -> bool {
        let is_native = self.architecture.has_native_mxfp4 && entry.format == Format::Mxfp4 && !entry.is_rotated();
        is_native && entry.slot.is_stack() && !recipe.is_uniform()
    }

    /// The folder and its tensors, if it is one and none of them is quantized or adapted.
    pub(crate) fn plain_folder(&self) -> Option<(&Path, &safetensors::File)> {
        let Source::Folder { dir, weights } = &self.source else { return None };
        let is_quantized = self.entries.iter().any(|entry| entry.is_read_whole());
        (!is_quantized).then_some((dir, weights))
    }

    /// The keys of a GGUF file of this model. Where llama.cpp will not read them as lowbit does, `caveats` says so.
    pub(crate) fn metadata(&self, caveats: &mut Vec<String>) -> Result<Metadata> {
        if let Some(cause) = self.record.not_for_gguf {
            return Err(Error::Unsupported(format!(
                "conversion to GGUF: {cause}; --quant encodes a folder as it loads"
            )));
        }
        let mut metadata = match &self.source {
            Source::Gguf(file) => file.metadata().clone(),
            Source::Folder { .. } | Source::Random(_) => self.record.metadata.clone(),
        };
        if self.record.draft_layers > 0 {
            // The record's lists end with the layers that run.
            self.record.metadata.iter().for_each(|(key, value)| metadata.insert(key, value.clone()));
        }
        if self.record.draft_layers > 0 || self.unused_parts().any(|part| part == folder::DRAFT_MODEL) {
            caveats.push("the layers that draft tokens for speculative decoding are left out".into());
        }
        metadata.insert(format!("{}.{}", self.architecture.gguf_name, LAYERS.gguf), self.config().layers as u32);
        caveats.extend_from_slice(&self.record.caveats);
        // Before the tokenizer, which llama.cpp reads by the model's name.
        let own_dir = if let Source::Folder { dir, .. } = &self.source { Some(dir) } else { None };
        let described = Vec::from_iter(own_dir.into_iter().chain(&self.adapters));
        let tokenizer = (!described.is_empty()).then(|| self.tokenizer()).transpose()?;
        if let Some(tokenizer) = &tokenizer {
            metadata.insert("general.type", "model");
            described.iter().for_each(|dir| Card::read(dir, caveats).write_gguf(tokenizer, &mut metadata, caveats));
        }
        match (&self.source, tokenizer) {
            (Source::Folder { .. }, Some(tokenizer)) => {
                caveats.extend(tokenizer.write_gguf(self.config().vocab, &mut metadata)?);
                self.recommended()?.write_gguf(&mut metadata);
                let suppressed = self.suppressed_tokens()?;
                if !suppressed.is_empty() {
                    metadata.insert(SUPPRESSED, suppressed);
                }
            }
            (Source::Gguf(_), _) => caveats.extend(Tokenizer::gguf_caveats(&metadata, self.config().vocab)?),
            _ => {}
        }
        Ok(metadata)
    }
}

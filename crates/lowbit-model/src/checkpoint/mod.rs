//! A model's files, seen the same way whether they are GGUF or a Hugging Face folder.

mod inventory;
mod modules;
mod random;
mod read;
mod recommended;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use lowbit_formats::gguf::{self, Metadata};
use lowbit_formats::{Format, TensorInfo, safetensors};
use serde_json::Value;

use self::inventory::Inventory;
pub(crate) use self::modules::Modules;
use self::random::Pools;
pub(crate) use self::read::Bytes;
pub use self::recommended::Recommended;
use crate::arch::{self, Architecture, Description, FolderName};
use crate::config::{LAYERS, Record, Scheme};
use crate::layout::Layout;
use crate::schema::{self, EMBEDDING, ROPE_FACTORS, Role, Slot};
use crate::spec::{FfnSpec, ModelSpec, PairFactors};
use crate::text::read_json;
use crate::{Config, Error, Recipe, Result, Tokenizer, folder};

/// A model on disk whose tensors are known to match its configuration.
///
/// Tensors have GGUF's names and layouts, whichever kind of file holds them.
pub struct Checkpoint {
    architecture: &'static Architecture,
    spec: ModelSpec,
    record: Record,
    source: Source,
    entries: Vec<Entry>,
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
pub(crate) struct Entry {
    pub slot: Slot,
    pub format: Format,
    pub stored: Stored,
}

/// Where an entry's values are.
pub(crate) enum Stored {
    Tensors {
        names: Vec<String>,
        layout: Layout,
    },
    /// In the quantized modules of an AWQ or ParoQuant folder, rotated in this many rounds.
    Modules {
        modules: Modules,
        rounds: Option<usize>,
    },
    /// They follow from a folder's settings.
    Computed(Vec<u8>),
    Random,
}

impl Entry {
    /// Whether it is stored for rotated activations.
    pub fn is_rotated(&self) -> bool {
        matches!(self.stored, Stored::Modules { rounds: Some(_), .. })
    }

    fn bytes(&self) -> usize {
        self.slot.bytes(self.format)
    }
}

/// Refuses a `config.json` that describes a model which the runner lacks.
pub(crate) fn require_supported(config: &Path) -> Result<()> {
    describe_folder(read_json(config)?).map(drop)
}

fn describe_folder(config: Value) -> Result<(Description, Option<Scheme>)> {
    let quantization = config["quantization_config"].clone();
    Ok((arch::describe_json(config)?, Scheme::parse(&quantization)?))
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
        let Description { architecture, spec, record } = arch::describe_json(config)?;
        let entry = |slot: Slot| {
            let format = recipe.format(&slot, &spec);
            TensorInfo::new(&slot.name, format, &slot.shape).byte_len()?;
            Ok(Entry { slot, format, stored: Stored::Random })
        };
        let entries = schema::slots(&spec).map(entry).collect::<Result<_>>()?;
        Ok(Self { architecture, spec, record, source: Source::Random(OnceLock::new()), entries })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let file = gguf::open(path)?;
        let Description { architecture, spec, record } = arch::describe_gguf(&file)?;
        let mut inventory = Inventory::of_gguf(&file);
        let mut entries = Vec::new();
        for slot in schema::slots(&spec) {
            let name = FolderName { name: slot.name.clone(), layout: Layout::Same };
            entries.push(inventory.take(slot, &[name])?);
        }
        inventory.require_all_taken()?;
        Ok(Self { architecture, spec, record, source: Source::Gguf(file), entries })
    }

    fn open_folder(dir: &Path, weights: &Path) -> Result<Self> {
        let (Description { architecture, mut spec, record }, scheme) =
            describe_folder(read_json(&dir.join(folder::CONFIG))?)?;
        if dir.join(folder::ADAPTER_CONFIG).exists() {
            let cause = "PEFT adapter beside a model; merge it into the model, or take it out of the folder";
            return Err(Error::Unsupported(format!("{}, a {cause}", folder::ADAPTER_CONFIG)));
        }
        let weights = safetensors::open(weights)?;
        let mut inventory = Inventory::of_folder(&weights)?;
        // As in `transformers`, a model that is said to be tied may store either matrix or both, and is not tied
        // after all if they differ.
        if spec.tied {
            let embedding = schema::slots(&spec).find(|slot| slot.name == EMBEDDING).expect("every model has one");
            spec.tied = inventory.tie(&architecture.folder_names(&embedding)[0].name, folder::OUTPUT)?;
            weights.release();
        }

        let mut entries = Vec::new();
        for slot in schema::slots(&spec) {
            let names = architecture.folder_names(&slot);
            let quantized = scheme.and_then(|scheme| Some((scheme, Modules::find(&inventory, scheme, &slot, &names)?)));
            entries.push(match quantized {
                Some((scheme, modules)) => modules.take(&weights, &mut inventory, scheme, slot)?,
                None if slot.name == ROPE_FACTORS => computed_rope_factors(&spec, slot),
                None => inventory.take(slot, &names)?,
            });
        }
        inventory.require_all_taken()?;
        Ok(Self { architecture, spec, record, source: Source::Folder { dir: dir.into(), weights }, entries })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.spec.config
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

    /// The files that it consists of: every part of a GGUF file, or a folder's weights, settings and tokenizer.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        match &self.source {
            Source::Gguf(file) => file.paths().to_vec(),
            Source::Folder { dir, weights } => {
                let listed = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
                let templates = folder::named_templates(dir).map(|file| dir.join(file));
                listed
                    .filter(|path| folder::is_member(path))
                    .chain(templates)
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
                (_, Some(FfnSpec::Moe(moe))) if entry.slot.is_stack() => tokens.saturating_mul(moe.top_k),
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
        self.spec.config.layers = layers;
        self.spec.layers.truncate(layers);
        self.entries.retain(|entry| entry.slot.layer.is_none_or(|layer| layer < layers));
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

    /// The folder and its tensors, if it is one and none of them is quantized.
    pub(crate) fn plain_folder(&self) -> Option<(&Path, &safetensors::File)> {
        let Source::Folder { dir, weights } = &self.source else { return None };
        let is_quantized = self.entries.iter().any(|entry| matches!(entry.stored, Stored::Modules { .. }));
        (!is_quantized).then_some((dir, weights))
    }

    /// The keys of a GGUF file of this model. Where llama.cpp will not read them as lowbit does, `caveats` says so.
    pub(crate) fn metadata(&self, caveats: &mut Vec<String>) -> Result<Metadata> {
        let mut metadata = match &self.source {
            Source::Gguf(file) => file.metadata().clone(),
            Source::Folder { .. } | Source::Random(_) => self.record.metadata.clone(),
        };
        metadata.insert(format!("{}.{}", self.architecture.gguf_name, LAYERS.gguf), self.config().layers as u32);
        caveats.extend_from_slice(&self.record.caveats);
        match &self.source {
            Source::Folder { .. } => {
                caveats.extend(self.tokenizer()?.write_gguf(self.config().vocab, &mut metadata)?);
                self.recommended()?.write_gguf(&mut metadata);
            }
            Source::Gguf(_) => caveats.extend(Tokenizer::gguf_caveats(&metadata, self.config().vocab)?),
            Source::Random(_) => {}
        }
        Ok(metadata)
    }
}

/// The tensor in which GGUF keeps what a folder's settings say of RoPE's scaling.
fn computed_rope_factors(spec: &ModelSpec, slot: Slot) -> Entry {
    let (rope, head_size) = spec.rope_with_pair_factors().expect("the slot is for them");
    let Some(PairFactors::Llama3(scaling)) = rope.pair_factors else { unreachable!("only GGUF stores the factors") };
    let bytes = scaling.pair_factors(rope.base, head_size).into_iter().flat_map(f32::to_le_bytes).collect();
    Entry { slot, format: Format::F32, stored: Stored::Computed(bytes) }
}

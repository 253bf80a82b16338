//! A model's files, seen the same way whether they are GGUF or a Hugging Face folder.

pub(crate) mod folder;
mod layout;
mod modules;
mod random;
pub(crate) mod schema;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use lowbit_formats::gguf::{self, Metadata};
use lowbit_formats::paro::RotationData;
use lowbit_formats::{Format, TensorBuf, TensorData, TensorInfo, safetensors};

use self::layout::Layout;
use self::modules::Rotated;
use self::random::Pools;
use self::schema::{EMBEDDING, OUTPUT, ROPE_DIVISORS, Role, Slot};
use crate::config::FolderSettings;
use crate::tokenizer::Vocabulary;
use crate::{Config, Error, Recipe, Result, Tokenizer};

/// A model on disk whose tensors are known to match its configuration.
///
/// Tensors have GGUF's names and layouts, whichever kind of file holds them.
pub struct Checkpoint {
    config: Config,
    source: Source,
    entries: Vec<Entry>,
}

enum Source {
    Gguf(gguf::File),
    Folder {
        dir: PathBuf,
        weights: safetensors::File,
        /// RoPE's scaling as the bytes of the f32 tensor that GGUF has for it.
        rope_divisors: Vec<u8>,
    },
    /// Drawn when the first tensor is read, so that a model's size can be asked at no cost.
    Random(OnceLock<Pools>),
}

/// A slot that the files fill.
pub(crate) struct Entry {
    pub slot: Slot,
    pub format: Format,
    pub stored_names: Vec<String>,
    /// Whether the stored names are those of quantized modules, and not of tensors.
    is_modules: bool,
    rotated: Option<Rotated>,
}

impl Entry {
    fn new(slot: Slot, format: Format, stored_names: Vec<String>) -> Self {
        Self { slot, format, stored_names, is_modules: false, rotated: None }
    }

    /// Whether it is stored for rotated activations.
    pub fn is_rotated(&self) -> bool {
        self.rotated.is_some()
    }

    /// Whether to have it in `format` by [`Checkpoint::read_strip`] saves a copy of the whole. Quantized modules can
    /// only be read whole, and what stays as it is stored is not copied.
    pub fn gains_by_strips(&self, format: Format) -> bool {
        !self.is_modules && (format != self.format || self.slot.layout != Layout::Same)
    }

    fn bytes(&self) -> usize {
        self.slot.bytes(self.format)
    }
}

/// A tensor's bytes in GGUF's layout: mapped from the file if they could be, and else made for the occasion.
pub(crate) struct Bytes<'a> {
    slot: &'a Slot,
    format: Format,
    bytes: Cow<'a, [u8]>,
}

impl Bytes<'_> {
    pub fn data(&self) -> Result<TensorData<'_>> {
        Ok(TensorData::new(&self.slot.name, self.format, &self.slot.shape, &self.bytes)?)
    }

    pub fn encode(&self, format: Format, importance: Option<&[f32]>) -> Result<Self> {
        Ok(Self { slot: self.slot, format, bytes: encode(self.data()?, format, importance)?.into() })
    }

    /// The same slot with other contents.
    pub fn replaced(&self, tensor: TensorBuf) -> Self {
        Self { slot: self.slot, format: tensor.data().format(), bytes: tensor.into_bytes().into() }
    }
}

fn encode(data: TensorData, format: Format, importance: Option<&[f32]>) -> Result<Vec<u8>> {
    Ok(match importance {
        Some(importance) => data.encode_with_importance(format, importance)?,
        None => data.encode(format)?,
    })
}

impl Checkpoint {
    /// Opens a GGUF file, or a Hugging Face folder by its own path or that of its weights or `config.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let extension = path.extension().map(|extension| extension.to_ascii_lowercase());
        let mut checkpoint = match path.parent() {
            _ if path.is_dir() => Self::open_folder(path, path)?,
            Some(dir) if extension.is_some_and(|e| e == "safetensors") && !dir.join(folder::INDEX).exists() => {
                Self::open_folder(dir, path)?
            }
            Some(dir) if folder::is_member(path) => Self::open_folder(dir, &dir.join("."))?,
            _ => Self::open_gguf(path)?,
        };
        if checkpoint.entry(OUTPUT).is_none() {
            let embedding = checkpoint.entries.iter_mut().filter(|entry| entry.slot.name == EMBEDDING);
            embedding.for_each(|entry| entry.slot.role = Role::Output);
        }
        Ok(checkpoint)
    }

    /// A model for timing: the one that this text of a `config.json` describes, with seeded random weights in the
    /// recipe's formats. It has no tokenizer, no optional biases and no scaling of RoPE.
    pub fn random(config_json: &str, recipe: Recipe) -> Result<Self> {
        let path = Path::new(folder::CONFIG);
        let json = serde_json::from_str(config_json).map_err(|error| Error::file(path, error))?;
        let (config, FolderSettings { tied, .. }) = Config::from_json(&json, path)?;
        let mut entries = Vec::new();
        for slot in schema::slots(&config).filter(|slot| slot.required || (slot.name == OUTPUT && !tied)) {
            let role = if tied && slot.name == EMBEDDING { Role::Output } else { slot.role };
            let slot = Slot { role, layout: Layout::Same, ..slot };
            let format = recipe.format(&slot, &config);
            TensorInfo::new(&slot.name, format, &slot.shape).byte_len()?;
            if entries.len() == random::MAX_TENSORS {
                return Err(Error::Unsupported(format!("random model of over {} tensors", random::MAX_TENSORS)));
            }
            entries.push(Entry::new(slot, format, Vec::new()));
        }
        Ok(Self { config, source: Source::Random(OnceLock::new()), entries })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let file = gguf::open(path)?;
        let config = Config::from_gguf(&file)?;
        let names = file.tensors().map(|tensor| tensor.name()).chain(file.other_tensors().map(|(name, _)| name));
        let slots = schema::slots(&config).map(|slot| (slot.name.clone(), Slot { layout: Layout::Same, ..slot }));
        let entries = fill(slots, names.map(|name| (name, name)).collect(), |name| file.tensor(name), |_, _| Ok(None))?;
        Ok(Self { config, source: Source::Gguf(file), entries })
    }

    fn open_folder(dir: &Path, weights: &Path) -> Result<Self> {
        let (config, FolderSettings { tied, rope_scaling, scheme }) = Config::read_json(&dir.join(folder::CONFIG))?;
        let weights = safetensors::open(weights)?;
        let names = weights.tensors().map(|tensor| tensor.name()).chain(weights.other_tensors().map(|(name, _)| name));
        let mut names: BTreeMap<_, _> = names.filter_map(|name| Some((folder::parameter_name(name)?, name))).collect();
        // A tied model may store its output matrix all the same, but that copy is not what it computes with.
        names.retain(|&name, _| !(tied && name == "lm_head.weight"));
        let slots = schema::slots(&config).map(|slot| {
            let required = slot.required || (slot.name == OUTPUT && !tied);
            (slot.folder_name.clone(), Slot { required, ..slot })
        });
        let quantized =
            |slot: &Slot, names: &Names| scheme.map_or(Ok(None), |it| modules::find(&weights, it, slot, names));
        let mut entries = fill(slots, names, |name| weights.tensor(name), quantized)?;

        let mut rope_divisors = Vec::new();
        if let Some((scaling, base)) = rope_scaling.zip(config.rope_base) {
            rope_divisors.extend(scaling.divisors(base, config.head_size).into_iter().flat_map(f32::to_le_bytes));
            let slot = schema::slots(&config).find(|slot| slot.name == ROPE_DIVISORS);
            entries.extend(slot.map(|slot| Entry::new(slot, Format::F32, vec![ROPE_DIVISORS.into()])));
            entries.sort_by_key(|entry| entry.slot.layer);
        }
        Ok(Self { config, source: Source::Folder { dir: dir.into(), weights, rope_divisors }, entries })
    }

    /// The architecture and sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads the tokenizer and chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(match &self.source {
            Source::Gguf(file) => Vocabulary::from_gguf(file.metadata(), self.config.vocab)?,
            Source::Folder { dir, .. } => Vocabulary::from_folder(dir, self.config.vocab)?,
            Source::Random(_) => return Err(Error::Argument("a random model has no tokenizer".into())),
        })
    }

    /// The most stored bytes that one pass over `tokens` tokens reads. A token meets one row of an embedding and a few
    /// of the experts, so it takes many to read the whole model.
    #[doc(hidden)]
    pub fn bytes_read(&self, tokens: usize) -> u64 {
        let read = |entry: &Entry| {
            let parts = entry.slot.shape[0];
            let met = match (entry.slot.role, self.config.mixture) {
                (Role::Embedding | Role::Positions, _) => tokens,
                (_, Some(mixture)) if entry.slot.is_stack() => tokens.saturating_mul(mixture.used),
                _ => return entry.bytes(),
            };
            entry.bytes() / parts * met.min(parts)
        };
        self.entries.iter().map(|entry| read(entry) as u64).fold(0, u64::saturating_add)
    }

    /// Forgets all but the first `layers` layers, which makes a small model with real weights for tests.
    pub fn keep_layers(&mut self, layers: usize) -> Result<()> {
        if !(1..=self.config.layers).contains(&layers) {
            return Err(Error::Argument(format!("cannot keep {layers} of the model's {} layers", self.config.layers)));
        }
        self.config.layers = layers;
        self.entries.retain(|entry| entry.slot.layer.is_none_or(|layer| layer < layers));
        Ok(())
    }

    /// Lets go of the pages of its files that have been read.
    pub(crate) fn release(&self) {
        match &self.source {
            Source::Gguf(file) => file.release(),
            Source::Folder { weights, .. } => weights.release(),
            Source::Random(_) => {}
        }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.slot.name == name)
    }

    /// The folder and its tensors, if it is one and none of them is quantized.
    pub(crate) fn plain_folder(&self) -> Option<(&Path, &safetensors::File)> {
        let Source::Folder { dir, weights, .. } = &self.source else { return None };
        self.entries.iter().all(|entry| !entry.is_modules).then_some((dir, weights))
    }

    /// The tensor for plain activations: as it is stored, or in f32 with its rotation undone.
    pub(crate) fn read<'a>(&'a self, entry: &'a Entry) -> Result<Bytes<'a>> {
        Ok(match self.read_stored(entry)? {
            (stored, Some(rotation)) => stored.replaced(rotation.restore(stored.data()?)?),
            (stored, None) => stored,
        })
    }

    /// The tensor as it is stored, and the rotation that it expects.
    pub(crate) fn read_stored<'a>(&'a self, entry: &'a Entry) -> Result<(Bytes<'a>, Option<RotationData>)> {
        let Entry { slot, format, rotated, .. } = entry;
        let (bytes, rotation) = match &self.source {
            Source::Folder { weights, .. } if entry.is_modules => {
                (modules::read(weights, entry)?.into(), rotated.as_ref().map(|it| it.read(weights, slot)).transpose()?)
            }
            _ => (self.part(entry, 0..slot.shape[0])?, None),
        };
        Ok((Bytes { slot, format: *format, bytes }, rotation))
    }

    /// A tensor that must be both rearranged and encoded goes in strips, as the whole can dwarf its encoding.
    pub(crate) fn read_as<'a>(
        &'a self,
        entry: &'a Entry,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Bytes<'a>> {
        const STRIPS: usize = 16;
        let slot @ Slot { shape, layout, .. } = &entry.slot;
        if *layout == Layout::Same || importance.is_some() || entry.is_modules {
            return self.read(entry)?.encode(format, importance);
        }
        let (mut bytes, step) =
            (Vec::with_capacity(format.row_bytes(shape.iter().product())?), shape[0].div_ceil(STRIPS));
        for part in (0..shape[0]).step_by(step).map(|first| first..shape[0].min(first + step)) {
            bytes.extend(self.encode_part(entry, part, format, None)?);
        }
        Ok(Bytes { slot, format, bytes: bytes.into() })
    }

    /// Some rows of a matrix that [gains by strips](Entry::gains_by_strips), in `format`.
    pub(crate) fn read_strip(
        &self,
        entry: &Entry,
        rows: Range<usize>,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        if format == entry.format {
            Ok(self.part(entry, rows)?.into())
        } else {
            self.encode_part(entry, rows, format, importance)
        }
    }

    fn encode_part(
        &self,
        entry: &Entry,
        part: Range<usize>,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let Slot { name, shape, .. } = &entry.slot;
        let (name, shape) = (format!("{name}[{part:?}]"), [&[part.len()], &shape[1..]].concat());
        encode(TensorData::new(&name, entry.format, &shape, &self.part(entry, part)?)?, format, importance)
    }

    fn part(&self, entry: &Entry, part: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let Entry { slot, format, stored_names, .. } = entry;
        let stored = match &self.source {
            Source::Gguf(file) => vec![file.tensor(&slot.name)?.bytes()],
            Source::Folder { rope_divisors, .. } if slot.name == ROPE_DIVISORS => vec![&rope_divisors[..]],
            Source::Folder { weights, .. } => {
                stored_names.iter().map(|name| Ok(weights.tensor(name)?.bytes())).collect::<Result<_>>()?
            }
            Source::Random(pools) => {
                if pools.get().is_none() {
                    drop(pools.set(Pools::new(&self.entries)?));
                }
                vec![pools.wait().tensor(entry, self.entries.iter().take_while(|e| e.slot.name != slot.name).count())]
            }
        };
        Ok(slot.layout.undo(&stored, &slot.shape, format.block_bytes(), part))
    }

    /// The keys of a GGUF file of this model. Where llama.cpp will not read them as lowbit does, `caveats` says so.
    pub(crate) fn metadata(&self, caveats: &mut Vec<String>) -> Result<Metadata> {
        let mut metadata = match &self.source {
            Source::Gguf(file) => file.metadata().clone(),
            Source::Folder { .. } | Source::Random(_) => Metadata::new(),
        };
        self.config.write_gguf(&mut metadata, caveats);
        if let Source::Folder { dir, .. } = &self.source {
            Vocabulary::from_folder(dir, self.config.vocab)?.write_gguf(&mut metadata)?;
        }
        Ok(metadata)
    }
}

/// Each stored tensor's name, under the key that slots know it by.
type Names<'a> = BTreeMap<&'a str, &'a str>;

/// Gives each slot the stored tensors that `names` has under the slot's key, unless `quantized` finds it under other
/// keys. None may be missing or left over.
fn fill<'a>(
    slots: impl Iterator<Item = (String, Slot)>,
    names: Names,
    tensor: impl Fn(&str) -> lowbit_formats::Result<TensorData<'a>>,
    quantized: impl Fn(&Slot, &Names) -> Result<Option<(Entry, Vec<String>)>>,
) -> Result<Vec<Entry>> {
    let (mut entries, mut unused) = (Vec::new(), names.clone());
    for (key, slot) in slots.filter(|(key, slot)| slot.required || names.contains_key(key.as_str())) {
        if let Some((entry, keys)) = quantized(&slot, &names)? {
            keys.iter().for_each(|key| _ = unused.remove(&**key));
            entries.push(entry);
            continue;
        }
        let (expected, mut parts) = (slot.layout.stored_shape(&slot.shape), Vec::<TensorData>::new());
        for key in slot.layout.stored_names(&key, &slot.shape) {
            let name = names.get(&*key).ok_or_else(|| Error::Invalid(format!("the tensor {key} is missing")))?;
            let stored = tensor(name)?;
            let (found, format) = (stored.shape(), stored.format());
            if found != expected {
                let reason = format!("{name} has shape {found:?}, but the configuration implies {expected:?}");
                return Err(Error::Invalid(reason));
            }
            if let Some(first) = parts.first().filter(|first| first.format() != format) {
                return Err(Error::Invalid(format!("{name} is {format}, but {} is {}", first.name(), first.format())));
            }
            unused.remove(&*key);
            parts.push(stored);
        }
        let stored_names = parts.iter().map(|part| part.name().into()).collect();
        entries.push(Entry::new(slot, parts[0].format(), stored_names));
    }
    match unused.pop_first() {
        Some((_, name)) => Err(Error::Unsupported(format!("tensor {name}, which this configuration has no use for"))),
        None => Ok(entries),
    }
}

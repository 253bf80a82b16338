//! A model as an AWQ or ParoQuant folder.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::imatrix::Imatrix;
use lowbit_formats::paro::{self, RotationData};
use lowbit_formats::safetensors::{self, RawInfo};
use lowbit_formats::{Partial, TensorData};
use serde_json::Value;

use super::importance::measured;
use crate::arch::StoredName;
use crate::checkpoint::{Entry, Modules, Stored};
use crate::config::Scheme;
use crate::layout::Layout;
use crate::schema::{Role, SHARED_EXPERT_GATE, Slot};
use crate::text::read_json;
use crate::tiling::Tiling;
use crate::{Checkpoint, Error, Progress, Recipe, Result, folder};

/// Entries that are encoded together, and the tensors that they become.
struct Piece {
    entries: Vec<Entry>,
    is_quantized: bool,
    tensors: Vec<RawInfo>,
}

pub(super) struct FolderWriter<'a> {
    checkpoint: &'a Checkpoint,
    recipe: Recipe,
    scheme: Scheme,
    imatrix: Option<&'a Imatrix>,
    dir: &'a Path,
    weights: &'a safetensors::File,
    out: PathBuf,
    pieces: Vec<Piece>,
    /// The parts of a model that lowbit does not run. Other programs do.
    unused: Vec<RawInfo>,
}

impl<'a> FolderWriter<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        recipe: Recipe,
        scheme: Scheme,
        imatrix: Option<&'a Imatrix>,
        out: &Path,
    ) -> Result<Self> {
        let refusal =
            || Error::Argument(format!("{recipe} is made from an unquantized Hugging Face folder, with no adapter"));
        let (dir, weights) = checkpoint.plain_folder().ok_or_else(refusal)?;
        if out.exists() && !fs::read_dir(out).is_ok_and(|mut files| files.next().is_none()) {
            return Err(Error::file(out, format!("{recipe} makes a new folder, and this name is taken")));
        }
        // A rename cannot replace `.` or a link by a folder, which would show only after all the work.
        if out.file_name().is_none() || out.components().as_path().is_symlink() {
            return Err(Error::file(out, format!("{recipe} makes a new folder: give it a name of its own")));
        }
        let unused = checkpoint.unused().iter().map(|name| weights.raw_info(name)).collect::<Result<_, _>>()?;
        let writer =
            Self { checkpoint, recipe, scheme, imatrix, dir, weights, out: out.into(), pieces: Vec::new(), unused };
        Ok(Self { pieces: writer.plan(weights)?, ..writer })
    }

    /// Those of all the tensors.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.tensors().map(RawInfo::byte_len).sum::<Result<usize, _>>()? as u64)
    }

    fn tensors(&self) -> impl Iterator<Item = &RawInfo> {
        self.pieces.iter().flat_map(|piece| &piece.tensors).chain(&self.unused)
    }

    /// The folder appears whole or not at all.
    pub fn write(&self, progress: &dyn Progress) -> Result<()> {
        let Self { dir, weights, out, pieces, unused, .. } = self;
        let failed = |error| Error::file(out, error);
        let partial = Partial::folder(out).map_err(failed)?;
        let config = format!("{:#}\n", self.config(dir, pieces, unused)?);
        fs::write(partial.path().join(folder::CONFIG), config).map_err(failed)?;
        for file in folder::files_to_copy(dir) {
            let copy = partial.path().join(&file);
            fs::create_dir_all(copy.parent().unwrap_or(&copy)).map_err(failed)?;
            fs::read(dir.join(file)).and_then(|bytes| fs::write(copy, bytes)).map_err(failed)?;
        }
        let mut writer =
            safetensors::Writer::create_raw(partial.path().join(folder::WEIGHTS), self.tensors().cloned())?;
        for piece in pieces {
            for (tensor, bytes) in piece.tensors.iter().zip(self.encode(weights, piece)?) {
                writer.write_raw(tensor, &bytes)?;
                progress.advance(bytes.len() as u64);
            }
        }
        for tensor in unused {
            writer.write_raw(tensor, weights.raw(tensor)?)?;
            progress.advance(tensor.byte_len()? as u64);
        }
        writer.finish()?;
        partial.finish().map_err(failed)?;
        Ok(())
    }

    fn plan(&self, weights: &safetensors::File) -> Result<Vec<Piece>> {
        let is_stored = |entry: &&Entry| matches!(entry.stored, Stored::Tensors { .. });
        let mut entries = Vec::from_iter(self.checkpoint.entries().iter().filter(is_stored).map(as_in_folder));
        entries.dedup_by(|a, b| !a.slot.is_stack() && stored(a).0 == stored(b).0);
        // The experts' gates and up projections share a rotation.
        let is_gate_or_up = |entry: &Entry| entry.slot.is_stack() && entry.slot.role == Role::GateOrUp;
        let pieces = entries.chunk_by(|a, b| is_gate_or_up(a) && is_gate_or_up(b));
        pieces.map(|entries| self.piece(weights, entries)).collect()
    }

    fn piece(&self, weights: &safetensors::File, entries: &[Entry]) -> Result<Piece> {
        let slot = &entries[0].slot;
        let format = self.recipe.format(slot, self.checkpoint.spec());
        let mut tensors = Vec::new();
        if format.is_dense() {
            // One stored tensor may hold two entries.
            let mut names = Vec::from_iter(entries.iter().flat_map(|entry| stored(entry).0));
            names.dedup();
            for name in names {
                tensors.push(RawInfo::new(name, format.name(), weights.tensor(name)?.shape()));
            }
        } else {
            for entry in entries {
                for module in self.modules(entry).names() {
                    tensors.extend(paro::weight_tensors(&module, format, slot.matrix())?);
                }
            }
            if let Some(rounds) = self.scheme.rounds {
                let prefix = self.modules(&entries[0]).rotation_prefix;
                tensors.extend(RotationData::tensors(&prefix, rounds, slot.matrix()[1]));
            }
        }
        Ok(Piece { entries: entries.into(), is_quantized: !format.is_dense(), tensors })
    }

    /// The modules that an entry becomes.
    fn modules(&self, entry: &Entry) -> Modules {
        let (prefix, name) = folder::split_prefix(&stored(entry).0[0]);
        let ways = self.checkpoint.architecture().folder_names(&entry.slot);
        let for_each_expert = ways.into_iter().find(|way| way.layout == Layout::PerExpert);
        let way = for_each_expert.unwrap_or_else(|| StoredName { name: name.into(), layout: Layout::Same });
        Modules::new(&entry.slot, &way, prefix)
    }

    /// The bytes of each of a piece's tensors.
    fn encode(&self, weights: &safetensors::File, piece: &Piece) -> Result<Vec<Vec<u8>>> {
        let Self { checkpoint, recipe, scheme, .. } = *self;
        let entries = Vec::from_iter(&piece.entries);
        let format = recipe.format(&entries[0].slot, checkpoint.spec());
        if !piece.is_quantized {
            return piece.tensors.iter().map(|tensor| Ok(weights.tensor(&tensor.name)?.encode(format)?)).collect();
        }
        let (encoded, rotation) = if scheme.rounds.is_some() {
            let importance = self.importance(&entries[0].slot);
            let (encoded, rotation) = checkpoint.read_rotated(&entries, format, importance.as_deref())?;
            (encoded, Some(rotation))
        } else {
            let each =
                entries.iter().map(|entry| checkpoint.read_as(entry, format, self.importance(&entry.slot).as_deref()));
            (each.collect::<Result<_>>()?, None)
        };
        let mut arrays = Vec::new();
        for (entry, encoded) in entries.iter().zip(encoded) {
            let slot = &entry.slot;
            let bytes = stored(entry).1.redo_rows(encoded.data()?.bytes(), slot);
            for matrix in bytes.chunks(bytes.len() / self.modules(entry).names().len()) {
                arrays.extend(paro::export_weight(TensorData::new(&slot.name, format, &slot.matrix(), matrix)?)?);
            }
        }
        Ok(arrays.into_iter().chain(rotation.iter().flat_map(RotationData::export)).collect())
    }

    /// In the folder's order of the columns.
    fn importance(&self, slot: &Slot) -> Option<Vec<f32>> {
        let importance = measured(self.imatrix?, self.checkpoint, slot)?;
        Some(Tiling::of_columns(slot).map_or_else(|| importance.into(), |tiling| tiling.undo(importance)))
    }

    /// The model's own, with the layers that are kept and the way that they are stored.
    fn config(&self, dir: &Path, pieces: &[Piece], unused: &[RawInfo]) -> Result<Value> {
        let mut json: Value = read_json(&dir.join(folder::CONFIG))?;
        json["tie_word_embeddings"] = self.checkpoint.spec().tied.into();
        let text = if json["text_config"].is_object() { &mut json["text_config"] } else { &mut json };
        text["tie_word_embeddings"] = self.checkpoint.spec().tied.into();
        let layers = self.checkpoint.config().layers;
        for key in ["num_hidden_layers", "n_layer"] {
            if let Some(count) = text.get_mut(key) {
                *count = layers.into();
            }
        }
        if let Some(kinds) = text.get_mut("layer_types").and_then(Value::as_array_mut) {
            kinds.truncate(layers);
        }

        let is_left = |piece: &&Piece| {
            let slot = &piece.entries[0].slot;
            let is_linear = match slot.role {
                Role::Embedding | Role::Positions | Role::Output => false,
                Role::Vector => slot.stem == SHARED_EXPERT_GATE,
                _ => true,
            };
            is_linear && !piece.is_quantized
        };
        let left = pieces.iter().filter(is_left).flat_map(|piece| &piece.tensors);
        let left = left.chain(unused.iter().filter(|tensor| tensor.shape.len() > 1));
        let dense = Vec::from_iter(left.map(|tensor| tensor.name.trim_end_matches(".weight").to_owned()));
        json["quantization_config"] = self.scheme.to_json(&dense);
        Ok(json)
    }
}

/// A matrix that shares its tensor with others stands for the whole tensor, which becomes one module.
fn as_in_folder(entry: &Entry) -> Entry {
    let (names, layout) = stored(entry);
    if !entry.slot.is_projection() || entry.slot.is_stack() || layout.stored_rows(&entry.slot) == entry.slot.shape[0] {
        return entry.clone();
    }
    Entry {
        slot: Slot { shape: layout.stored_shape(&entry.slot), ..entry.slot.clone() },
        format: entry.format,
        stored: Stored::Tensors { names: names.into(), layout: Layout::Same },
    }
}

/// The names and layout of an entry of a piece.
fn stored(entry: &Entry) -> (&[String], Layout) {
    let Stored::Tensors { names, layout } = &entry.stored else { unreachable!("a piece has only stored tensors") };
    (names, *layout)
}

//! A model as an AWQ or ParoQuant folder.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use lowbit_formats::TensorData;
use lowbit_formats::imatrix::Imatrix;
use lowbit_formats::paro::{self, RotationData};
use lowbit_formats::safetensors::{self, RawInfo};
use serde_json::Value;

use super::{Quantized, Recipe, encode_rotated};
use crate::checkpoint::schema::{ROPE_DIVISORS, Role};
use crate::checkpoint::{Entry, folder};
use crate::config::Scheme;
use crate::text::read_json;
use crate::{Checkpoint, Error, Progress, Result, Unit};

/// What is copied from the model's folder, if it is there.
const COMPANIONS: [&str; 8] = [
    folder::TOKENIZER,
    folder::TOKENIZER_CONFIG,
    folder::GENERATION_CONFIG,
    folder::CHAT_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
];

/// Entries that are encoded together, and the tensors that they become.
struct Piece<'a> {
    entries: Vec<&'a Entry>,
    is_quantized: bool,
    tensors: Vec<RawInfo>,
}

pub(super) struct Job<'a> {
    pub checkpoint: &'a Checkpoint,
    pub recipe: Recipe,
    pub scheme: Scheme,
    pub imatrix: Option<&'a Imatrix>,
}

impl<'a> Job<'a> {
    /// Sets the report's bytes. The folder appears whole or not at all.
    pub fn write(&self, out: &Path, report: &mut Quantized, progress: &dyn Progress) -> Result<()> {
        let refusal = || Error::Argument(format!("{} is made from an unquantized Hugging Face folder", self.recipe));
        let (dir, weights) = self.checkpoint.plain_folder().ok_or_else(refusal)?;
        if out.exists() && !fs::read_dir(out).is_ok_and(|mut files| files.next().is_none()) {
            return Err(Error::file(out, format!("{} makes a new folder, and this name is taken", self.recipe)));
        }
        let pieces = self.plan(weights)?;
        let tensors = Vec::from_iter(pieces.iter().flat_map(|piece| piece.tensors.clone()));
        report.bytes = tensors.iter().map(RawInfo::byte_len).sum::<Result<usize, _>>()? as u64;

        let failed = |error| Error::file(out, error);
        let mut builder = tempfile::Builder::new();
        let partial =
            builder.prefix(".lowbit-").suffix(".partial").tempdir_in(out.parent().unwrap_or(out)).map_err(failed)?;
        fs::write(partial.path().join(folder::CONFIG), format!("{:#}\n", self.config(dir, &pieces)?))
            .map_err(failed)?;
        for name in COMPANIONS.into_iter().filter(|name| dir.join(name).is_file()) {
            fs::read(dir.join(name)).and_then(|bytes| fs::write(partial.path().join(name), bytes)).map_err(failed)?;
        }
        let mut writer = safetensors::Writer::create_raw(partial.path().join(folder::WEIGHTS), tensors)?;
        progress.begin(&format!("encoding as {}", self.recipe), report.bytes, Unit::Bytes);
        for piece in &pieces {
            for (tensor, bytes) in piece.tensors.iter().zip(self.encode(weights, piece)?) {
                writer.write_raw(tensor, &bytes)?;
                progress.advance(bytes.len() as u64);
            }
        }
        writer.finish()?;
        fs::rename(partial.path(), out).map_err(failed)?;
        progress.end();
        Ok(())
    }

    fn plan(&self, weights: &safetensors::File) -> Result<Vec<Piece<'a>>> {
        let entries = Vec::from_iter(self.checkpoint.entries().iter().filter(|entry| entry.slot.name != ROPE_DIVISORS));
        let expands = |entry: &Entry| entry.slot.is_stack() && entry.slot.role == Role::GateOrUp;
        let piece = |entries: &[&'a Entry]| {
            let (slot, stored) = (&entries[0].slot, &entries[0].stored_names[0]);
            let (format, mut tensors) = (self.recipe.format(slot, self.checkpoint.config()), Vec::new());
            if format.is_dense() {
                // One stored tensor may hold two entries.
                let mut names = Vec::from_iter(entries.iter().flat_map(|entry| &entry.stored_names));
                names.dedup();
                for name in names {
                    tensors.push(RawInfo::new(name, format.name(), weights.tensor(name)?.shape()));
                }
            } else {
                let front = stored.strip_suffix(&slot.folder_name.replace('*', "0")).unwrap_or_default();
                for module in entries.iter().flat_map(|entry| entry.slot.modules()) {
                    tensors.extend(paro::weight_tensors(&format!("{front}{module}"), format, slot.matrix())?);
                }
                let (prefix, k) = (format!("{front}{}", slot.rotation_prefix()), slot.matrix()[1]);
                tensors.extend(
                    self.scheme.rounds.into_iter().flat_map(|rounds| RotationData::tensors(&prefix, rounds, k)),
                );
            }
            Ok(Piece { entries: entries.into(), is_quantized: !format.is_dense(), tensors })
        };
        entries.chunk_by(|a, b| expands(a) && expands(b)).map(piece).collect()
    }

    /// The bytes of each of a piece's tensors.
    fn encode(&self, weights: &safetensors::File, piece: &Piece) -> Result<Vec<Vec<u8>>> {
        let Self { checkpoint, recipe, scheme, imatrix } = *self;
        let format = recipe.format(&piece.entries[0].slot, checkpoint.config());
        if !piece.is_quantized {
            return piece.tensors.iter().map(|tensor| Ok(weights.tensor(&tensor.name)?.encode(format)?)).collect();
        }
        let importance = |entry: &Entry| imatrix?.get(&entry.slot.name);
        let (encoded, rotation) = if scheme.rounds.is_some() {
            let (encoded, rotation) = encode_rotated(checkpoint, &piece.entries, format, importance(piece.entries[0]))?;
            (encoded, Some(rotation))
        } else {
            let each = piece.entries.iter().map(|entry| checkpoint.read_as(entry, format, importance(entry)));
            (each.collect::<Result<_>>()?, None)
        };
        let mut arrays = Vec::new();
        for (Entry { slot, .. }, bytes) in piece.entries.iter().zip(encoded) {
            let bytes: Cow<[u8]> = slot.layout.redo_rows(bytes.data()?.bytes(), slot.shape[0]);
            for matrix in bytes.chunks(bytes.len() / slot.modules().count()) {
                arrays.extend(paro::export_weight(TensorData::new(&slot.name, format, &slot.matrix(), matrix)?)?);
            }
        }
        Ok(arrays.into_iter().chain(rotation.iter().flat_map(RotationData::export)).collect())
    }

    /// The model's own, with the layers that are kept and the way that they are stored.
    fn config(&self, dir: &Path, pieces: &[Piece]) -> Result<Value> {
        let (mut json, layers) = (read_json::<Value>(&dir.join(folder::CONFIG))?, self.checkpoint.config().layers);
        for key in ["num_hidden_layers", "n_layer"] {
            json.get_mut(key).into_iter().for_each(|count| *count = layers.into());
        }
        json.get_mut("layer_types").and_then(Value::as_array_mut).into_iter().for_each(|kinds| kinds.truncate(layers));
        let is_left = |piece: &&Piece| {
            let slot = &piece.entries[0].slot;
            !piece.is_quantized && slot.layer.is_some() && slot.role != Role::Vector
        };
        let left = pieces.iter().filter(is_left).flat_map(|piece| &piece.tensors);
        let dense = Vec::from_iter(left.map(|tensor| tensor.name.trim_end_matches(".weight").to_owned()));
        json["quantization_config"] = self.scheme.to_json(&dense);
        Ok(json)
    }
}

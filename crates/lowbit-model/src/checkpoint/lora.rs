//! A PEFT adapter, merged into each matrix as that is read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use lowbit_formats::{Format, TensorData, safetensors};
use rayon::prelude::*;

use super::{Checkpoint, Entry, Source, Stored};
use crate::config::LoraConfig;
use crate::layout::Layout;
use crate::schema::{Role, SHARED_EXPERT_GATE, Slot};
use crate::{Error, Result, folder};

/// What PEFT puts before a module's name in the base model.
const PREFIX: &str = "base_model.model.";
const A: &str = ".lora_A.weight";
const B: &str = ".lora_B.weight";
const MAGNITUDES: &str = ".lora_magnitude_vector";

/// An entry, and what an adapter does to it.
pub(crate) struct Adapted {
    pub base: Entry,
    /// `[rank, K]`.
    a: Vec<f32>,
    /// `[N, rank]`, already scaled.
    b: Vec<f32>,
    /// DoRA's length for each row.
    magnitudes: Option<Vec<f32>>,
}

impl Adapted {
    /// The merged matrix in `format`, from the base's values.
    pub(super) fn merge(&self, mut values: Vec<f32>, format: Format) -> Result<Vec<u8>> {
        let slot = &self.base.slot;
        let columns = as_matrix(slot).matrix()[1];
        let rank = self.a.len() / columns;
        values.par_chunks_mut(columns).zip(self.b.par_chunks(rank)).enumerate().for_each(|(index, (row, b))| {
            for (a, &b) in self.a.chunks(columns).zip(b) {
                row.iter_mut().zip(a).for_each(|(value, a)| *value += b * a);
            }
            if let Some(magnitudes) = &self.magnitudes {
                let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                let factor = magnitudes[index] / length as f32;
                row.iter_mut().for_each(|value| *value *= factor);
            }
        });
        let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
        Ok(TensorData::new(&slot.name, Format::F32, &slot.shape, &bytes)?.encode(format)?)
    }
}

impl Checkpoint {
    /// Merges the LoRA adapter that PEFT has saved in a folder, as its `merge_and_unload` does. After an error the
    /// checkpoint is as it was.
    ///
    /// A dense matrix keeps its type. A quantized one becomes f16, since its own format would round the update away.
    pub fn merge_lora(&mut self, dir: impl AsRef<Path>) -> Result<()> {
        let dir = dir.as_ref();
        let config = LoraConfig::read(&dir.join(folder::ADAPTER_CONFIG))?;
        let file = safetensors::open(dir.join(folder::ADAPTER_WEIGHTS))?;
        let mut adapter = Adapter { config, file: &file, taken: BTreeSet::new() };
        let modules = file.tensors().filter_map(|tensor| tensor.name().strip_prefix(PREFIX)?.strip_suffix(A));
        let modules = BTreeMap::from_iter(modules.map(|module| (folder::split_prefix(module).1, module)));

        let is_gguf = matches!(self.source, Source::Gguf(_));
        let bases = if is_gguf { self.architecture.alike_in_gguf() } else { vec![self.architecture] };
        let mut entries = self.entries.clone();
        for entry in entries.iter_mut().filter(|entry| is_linear_layer(&entry.slot)) {
            let mut ways = bases.iter().flat_map(|base| base.folder_names(&entry.slot));
            let found = ways.find_map(|way| Some((modules.get(way.name.strip_suffix(".weight")?)?, way.layout)));
            let Some((module, layout)) = found else { continue };
            // The file may have its heads in another order than the adapter.
            if is_gguf && entry.slot.delta.is_some() {
                return Err(Error::Unsupported(format!(
                    "adapter for {module} in a GGUF file; give the model's folder"
                )));
            }
            let adapted = Arc::new(adapter.take(module, layout, entry)?);
            entry.format = if entry.format.is_dense() { entry.format } else { Format::F16 };
            entry.stored = Stored::Adapted(adapted);
        }
        adapter.finish()?;
        self.entries = entries;
        self.adapters.push(dir.into());
        Ok(())
    }
}

/// Whether a slot is the weight of a linear layer other than an expert or the output matrix.
fn is_linear_layer(slot: &Slot) -> bool {
    match slot.role {
        Role::Embedding | Role::Positions | Role::Output => false,
        Role::Vector => slot.stem == SHARED_EXPERT_GATE,
        _ => !slot.is_stack(),
    }
}

/// A linear layer with one output is stored as a vector.
fn as_matrix(slot: &Slot) -> Slot {
    if let [columns] = slot.shape[..] { Slot { shape: vec![1, columns], ..slot.clone() } } else { slot.clone() }
}

struct Adapter<'a> {
    config: LoraConfig,
    file: &'a safetensors::File,
    taken: BTreeSet<String>,
}

impl Adapter<'_> {
    /// `layout` is that of the module's weight in a folder.
    fn take(&mut self, module: &str, layout: Layout, base: &Entry) -> Result<Adapted> {
        let slot = &as_matrix(&base.slot);
        let rank = self.file.tensor(&format!("{PREFIX}{module}{A}"))?.shape().first().map_or(1, |&rank| rank.max(1));
        let rows = layout.stored_rows(slot);
        let in_slot_order = |values: Vec<f32>| {
            let stored = Vec::from_iter(values.chunks(values.len() / rows));
            Vec::from_iter((0..slot.shape[0]).map(|row| stored[layout.stored_row(slot, row)])).concat()
        };
        let a = self.values(module, A, &[rank, slot.shape[1]])?;
        let scale = self.config.scale(module, rank);
        let b = in_slot_order(self.values(module, B, &[rows, rank])?).into_iter().map(|b| b * scale).collect();
        let magnitudes = self.config.is_dora.then(|| self.values(module, MAGNITUDES, &[rows])).transpose()?;
        Ok(Adapted { base: base.clone(), a, b, magnitudes: magnitudes.map(in_slot_order) })
    }

    fn values(&mut self, module: &str, suffix: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = format!("{PREFIX}{module}{suffix}");
        let tensor = self.file.tensor(&name)?;
        if tensor.shape() != shape {
            let cause = format!("{name} has shape {:?}, not {shape:?}", tensor.shape());
            return Err(Error::Argument(format!("the adapter is another model's: {cause}")));
        }
        self.taken.insert(name);
        Ok(tensor.to_f32())
    }

    /// Refuses an adapter of which anything that the text model would feel is left over.
    fn finish(self) -> Result<()> {
        let names = self.file.tensors().map(|tensor| tensor.name());
        let is_left = |name: &&str| {
            let in_model = folder::split_prefix(name.strip_prefix(PREFIX).unwrap_or(name)).1;
            !self.taken.contains(*name) && !folder::is_beside_the_text_model(in_model)
        };
        if let Some(name) = names.chain(self.file.other_tensors().map(|(name, _)| name)).find(is_left) {
            let known = "linear layers other than experts and the output matrix";
            return Err(Error::Unsupported(format!("tensor {name} in the adapter; lowbit merges into {known}")));
        }
        if self.taken.is_empty() {
            return Err(Error::Argument("the adapter has nothing for the text model".into()));
        }
        Ok(())
    }
}

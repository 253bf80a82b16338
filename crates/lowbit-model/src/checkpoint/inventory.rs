//! Matches the tensors that a file holds with the slots of its model. None may be missing or left over.

use std::collections::{BTreeMap, BTreeSet};

use lowbit_formats::{Format, TensorData, gguf, nvfp4, safetensors};

use super::{Entry, Stored};
use crate::arch::StoredName;
use crate::schema::Slot;
use crate::{Error, Result, folder};

pub(super) struct Inventory<'a> {
    file: File<'a>,
    /// Each tensor's stored name, under its name without a folder's optional prefix.
    names: BTreeMap<String, &'a str>,
    taken: BTreeSet<&'a str>,
}

enum File<'a> {
    Gguf(&'a gguf::File),
    Safetensors(&'a safetensors::File),
}

impl<'a> Inventory<'a> {
    pub fn of_gguf(file: &'a gguf::File) -> Self {
        let names = file.names().filter(|name| !folder::is_activation_scale(name));
        Self { file: File::Gguf(file), names: names.map(|name| (name.into(), name)).collect(), taken: BTreeSet::new() }
    }

    pub fn of_folder(file: &'a safetensors::File) -> Result<Self> {
        let mut names = BTreeMap::new();
        for name in file.names() {
            if folder::is_buffer(name) || folder::is_activation_scale(name) {
                continue;
            }
            if let Some(twin) = names.insert(folder::split_prefix(name).1.into(), name) {
                return Err(Error::Invalid(format!("{twin} and {name} are two tensors for one weight")));
            }
        }
        Ok(Self { file: File::Safetensors(file), names, taken: BTreeSet::new() })
    }

    /// The stored name of a tensor, if there is one.
    pub fn find(&self, name: &str) -> Option<&'a str> {
        self.names.get(name).copied()
    }

    /// Leaves one tensor, under the name `embedding`, unless there are two that differ. Says whether there is one.
    pub fn tie(&mut self, embedding: &str, output: &str) -> Result<bool> {
        let Some(stored_output) = self.find(output) else { return Ok(true) };
        if let Some(stored_embedding) = self.find(embedding) {
            let (a, b) = (self.tensor(stored_embedding)?, self.tensor(stored_output)?);
            if a.format() != b.format() || a.shape() != b.shape() || a.bytes() != b.bytes() {
                return Ok(false);
            }
        }
        self.names.remove(output);
        self.names.entry(embedding.into()).or_insert(stored_output);
        Ok(true)
    }

    /// Fills a slot from the first of `ways` in which the file has it.
    pub fn take(&mut self, slot: Slot, ways: &[StoredName]) -> Result<Entry> {
        let is_present = |way: &&StoredName| self.find(&way.name.replace('*', "0")).is_some();
        let StoredName { name, layout } = ways.iter().find(is_present).unwrap_or(&ways[0]);
        let expected = layout.stored_shape(&slot);
        let mut parts = Vec::<TensorData>::new();
        for name in layout.stored_names(name, &slot) {
            let name = self.find(&name).ok_or_else(|| Error::Invalid(format!("the tensor {name} is missing")))?;
            let part = self.tensor(name)?;
            // To ggml, a vector and a matrix of one row are the same.
            let is_row = matches!(self.file, File::Gguf(_)) && part.shape().strip_prefix(&[1]) == Some(&expected);
            if part.shape() != expected && !is_row {
                let cause = format!("{name} has shape {:?}, but the configuration implies {expected:?}", part.shape());
                return Err(Error::Invalid(cause));
            }
            if let Some(first) = parts.first().filter(|first| first.format() != part.format()) {
                let cause = format!("{name} is {}, but {} is {}", part.format(), first.name(), first.format());
                return Err(Error::Invalid(cause));
            }
            self.taken.insert(name);
            parts.push(part);
        }
        let names = parts.iter().map(|part| part.name().into()).collect();
        let format = if layout.function().is_some() { Format::F32 } else { parts[0].format() };
        Ok(Entry { slot, format, stored: Stored::Tensors { names, layout: *layout } })
    }

    /// Gives the entries in `nvfp4` the scales beside them. Gemma 4 has a slot for those of its experts' down
    /// projections, and then applies them itself, so this comes once every slot is filled.
    pub fn take_scales(&mut self, entries: &mut [Entry]) {
        let in_slots = self.taken.clone();
        for entry in entries.iter_mut().filter(|entry| entry.format == Format::Nvfp4) {
            let Stored::Tensors { names, layout } = &entry.stored else { continue };
            let scales = nvfp4::scale_name(&names[0]).and_then(|name| self.find(&name));
            let Some(scales) = scales.filter(|name| !in_slots.contains(name)) else { continue };
            self.taken.insert(scales);
            entry.stored = Stored::Scaled { name: names[0].clone(), layout: *layout };
            entry.format = Format::Nvfp4Scaled;
        }
    }

    pub fn mark_taken(&mut self, stored_name: &str) {
        self.taken.extend(self.find(folder::split_prefix(stored_name).1));
    }

    /// Gives the stored names of the tensors that no slot has taken. Each must be one that the model `may_have`.
    pub fn finish(self, may_have: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let left = self.names.iter().filter(|(_, stored)| !self.taken.contains(*stored));
        left.map(|(name, &stored)| match may_have(name) {
            true => Ok(stored.into()),
            false => Err(Error::Unsupported(format!("tensor {stored}, which this configuration has no use for"))),
        })
        .collect()
    }

    fn tensor(&self, stored_name: &str) -> Result<TensorData<'a>> {
        Ok(match self.file {
            File::Gguf(file) => file.tensor(stored_name)?,
            File::Safetensors(file) => file.tensor(stored_name)?,
        })
    }
}

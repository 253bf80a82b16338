//! The quantized modules of an AWQ or ParoQuant folder, each of which is several tensors.

use std::collections::BTreeMap;

use lowbit_formats::paro::{self, RotationData};
use lowbit_formats::{Format, safetensors};

use super::Entry;
use super::layout::Layout;
use super::schema::{Role, Slot};
use crate::config::Scheme;
use crate::{Error, Result};

/// How an entry whose stored names are modules is rotated.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotated {
    prefix: String,
    rounds: usize,
}

impl Slot {
    /// The modules that hold it when it is quantized: one, or one for each expert, even where the unquantized model
    /// stacks them.
    pub fn modules(&self) -> impl Iterator<Item = String> + use<> {
        let expand = if self.layout == Layout::HalfOfRows(0) { "experts.*.gate_proj" } else { "experts.*.up_proj" };
        let stem = self.folder_name.trim_end_matches(".weight");
        let pattern = stem.replace("input_linear", expand).replace("output_linear", "experts.*.down_proj");
        (0..if self.is_stack() { self.shape[0] } else { 1 })
            .map(move |expert| pattern.replace('*', &expert.to_string()))
    }

    /// What the names of its rotation's tensors begin with. A layer's experts have two between them.
    pub fn rotation_prefix(&self) -> String {
        let module = self.modules().next().unwrap_or_default();
        match module.split_once("experts.").filter(|_| self.is_stack()) {
            Some((layer, _)) => {
                format!("{layer}experts.{}_weight_", if self.role == Role::Down { "down" } else { "gate_up" })
            }
            None => format!("{module}."),
        }
    }

    /// The shape of each module's weight.
    pub fn matrix(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("a module is a matrix")
    }
}

/// The slot's entry if the folder has it quantized, with the keys in `names` of all its tensors.
pub(super) fn find(
    file: &safetensors::File,
    Scheme { format, rounds }: Scheme,
    slot: &Slot,
    names: &BTreeMap<&str, &str>,
) -> Result<Option<(Entry, Vec<String>)>> {
    let mark = if format == Format::Mxfp4 { ".weight_scale" } else { ".qweight" };
    let is_product = !matches!(slot.role, Role::Vector | Role::Embedding | Role::Positions);
    let first = slot.modules().next().filter(|_| is_product).map(|module| module + mark);
    // Whatever the folder puts in front of this module's name, it puts in front of the others.
    let Some(front) = first.and_then(|key| names.get(&*key)?.strip_suffix(&key)) else { return Ok(None) };

    let (mut keys, mut stored_names) = (Vec::new(), Vec::new());
    for module in slot.modules() {
        let stored = format!("{front}{module}");
        for tensor in paro::weight_tensors(&stored, format, slot.matrix())? {
            file.raw(&tensor)?;
            keys.push(tensor.name[front.len()..].to_owned());
        }
        stored_names.push(stored);
    }
    let rotated = rounds.map(|rounds| Rotated { prefix: format!("{front}{}", slot.rotation_prefix()), rounds });
    if let Some(rotated) = &rotated {
        rotated.read(file, slot)?;
        keys.extend(RotationData::tensors(&slot.rotation_prefix(), 0, 0).map(|tensor| tensor.name));
    }
    Ok(Some((Entry { slot: slot.clone(), format, stored_names, is_modules: true, rotated }, keys)))
}

/// An entry's blocks in GGUF's layout.
pub(super) fn read(file: &safetensors::File, Entry { slot, format, stored_names, .. }: &Entry) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(slot.bytes(*format));
    for module in stored_names {
        bytes.extend(paro::read_weight(file, module, *format, slot.matrix())?.into_bytes());
    }
    Ok(match slot.layout {
        Layout::SplitPairs(_) => slot.layout.undo(&[&bytes], &slot.shape, 0, 0..slot.shape[0]).into(),
        _ => bytes,
    })
}

impl Rotated {
    pub(super) fn read(&self, file: &safetensors::File, slot: &Slot) -> Result<RotationData> {
        RotationData::read(file, &self.prefix, self.rounds, slot.matrix()[1]).map_err(Error::from)
    }
}

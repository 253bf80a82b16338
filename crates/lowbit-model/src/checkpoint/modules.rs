//! The quantized modules of an AWQ or ParoQuant folder, each of which is several tensors.

use lowbit_formats::paro::{self, RotationData};
use lowbit_formats::{Format, safetensors};

use super::inventory::Inventory;
use super::{Entry, Stored};
use crate::arch::StoredName;
use crate::config::Scheme;
use crate::layout::Layout;
use crate::schema::{Role, Slot};
use crate::{Result, folder};

/// The modules that hold a slot when it is quantized: one, or one for each expert, even where the unquantized model
/// stacks them.
#[derive(Clone)]
pub(crate) struct Modules {
    /// With `*` for an expert's number.
    pattern: String,
    count: usize,
    layout: Layout,
    /// What the names of the rotation's tensors begin with. A layer's experts have two rotations between them.
    pub rotation_prefix: String,
}

impl Modules {
    /// `way` is one of the slot's names in a folder that puts `prefix` before them. For experts it is that of each one.
    pub fn new(slot: &Slot, way: &StoredName, prefix: &str) -> Self {
        let pattern = format!("{prefix}{}", way.name.trim_end_matches(".weight"));
        let rotation_prefix = match pattern.split_once('*') {
            Some((experts, _)) if slot.role == Role::Down => format!("{experts}down_weight_"),
            Some((experts, _)) => format!("{experts}gate_up_weight_"),
            None => format!("{pattern}."),
        };
        let count = if slot.is_stack() { slot.shape[0] } else { 1 };
        Self { pattern, count, layout: way.layout, rotation_prefix }
    }

    /// The slot's modules, if the folder has it quantized.
    pub(super) fn find(inventory: &Inventory, scheme: Scheme, slot: &Slot, ways: &[StoredName]) -> Option<Self> {
        if matches!(slot.role, Role::Vector | Role::Embedding | Role::Positions) {
            return None;
        }
        let mark = if scheme.format == Format::Mxfp4 { ".weight_scale" } else { ".qweight" };
        ways.iter().filter(|way| slot.is_stack() == (way.layout == Layout::PerExpert)).find_map(|way| {
            let first = Self::new(slot, way, "").names().next()? + mark;
            Some(Self::new(slot, way, folder::split_prefix(inventory.find(&first)?).0))
        })
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = String> {
        (0..self.count).map(|expert| self.pattern.replace('*', &expert.to_string()))
    }

    /// Checks all their tensors, and makes them the slot's.
    pub(super) fn take(
        self,
        file: &safetensors::File,
        inventory: &mut Inventory,
        Scheme { format, rounds }: Scheme,
        slot: Slot,
    ) -> Result<Entry> {
        for module in self.names() {
            for tensor in paro::weight_tensors(&module, format, self.matrix(&slot))? {
                file.raw(&tensor)?;
                inventory.mark_taken(&tensor.name);
            }
            // Some folders keep the weight that was quantized.
            inventory.mark_taken(&format!("{module}.weight"));
        }
        if let Some(rounds) = rounds {
            self.read_rotation(file, rounds, &slot)?;
            for tensor in RotationData::tensors(&self.rotation_prefix, rounds, slot.matrix()[1]) {
                inventory.mark_taken(&tensor.name);
            }
        }
        Ok(Entry { slot, format, stored: Stored::Modules { modules: self, rounds } })
    }

    /// Their blocks, in GGUF's layout.
    pub(super) fn read(&self, file: &safetensors::File, format: Format, slot: &Slot) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(slot.bytes(format));
        for module in self.names() {
            bytes.extend(paro::read_weight(file, &module, format, self.matrix(slot))?.into_bytes());
        }
        Ok(match self.layout {
            // A module is `[N, K]` even where the dense weight is transposed.
            Layout::Same | Layout::Transposed | Layout::PerExpert => bytes,
            layout => layout.undo(&[&bytes], slot, 0, 0..slot.shape[0]).into(),
        })
    }

    /// `[N, K]` of each, which may have the rows of other slots too.
    fn matrix(&self, slot: &Slot) -> [usize; 2] {
        [self.layout.stored_rows(slot), slot.matrix()[1]]
    }

    pub(super) fn read_rotation(&self, file: &safetensors::File, rounds: usize, slot: &Slot) -> Result<RotationData> {
        Ok(RotationData::read(file, &self.rotation_prefix, rounds, slot.matrix()[1])?)
    }
}

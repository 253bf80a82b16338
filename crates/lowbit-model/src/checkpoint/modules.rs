//! The quantized modules of a folder, each of which is several tensors.

use lowbit_formats::paro::{self, RotationData};
use lowbit_formats::{Format, safetensors};

use super::inventory::Inventory;
use super::module::{self, Module};
use super::{Entry, Stored};
use crate::arch::StoredName;
use crate::config::Quantization;
use crate::layout::Layout;
use crate::schema::{Role, Slot};
use crate::{Error, Result, folder};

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
    /// Under act-order, the input that each column of the blocks takes, for one module after another.
    pub column_order: Option<Vec<u32>>,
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
        Self { pattern, count, layout: way.layout, rotation_prefix, column_order: None }
    }

    /// The slot's modules, if the folder has it quantized.
    pub(super) fn find(
        inventory: &Inventory,
        quantization: Quantization,
        slot: &Slot,
        ways: &[StoredName],
    ) -> Option<Self> {
        if matches!(slot.role, Role::Vector | Role::Embedding | Role::Positions) {
            return None;
        }
        let marks = module::marks(quantization);
        ways.iter().filter(|way| slot.is_stack() == (way.layout == Layout::PerExpert)).find_map(|way| {
            let first = Self::new(slot, way, "").names().next()?;
            let marked = marks.iter().find_map(|mark| inventory.find(&format!("{first}{mark}")))?;
            Some(Self::new(slot, way, folder::split_prefix(marked).0))
        })
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = String> {
        (0..self.count).map(|expert| self.pattern.replace('*', &expert.to_string()))
    }

    /// Checks all their tensors, and makes them the slot's.
    pub(super) fn take(
        mut self,
        file: &safetensors::File,
        inventory: &mut Inventory,
        quantization: Quantization,
        slot: Slot,
    ) -> Result<Entry> {
        let matrix = self.matrix(&slot);
        let mut formats = Vec::new();
        let mut orders = Vec::new();
        for module in Vec::from_iter(self.names()) {
            // Some folders keep the weight that was quantized.
            inventory.mark_taken(&format!("{module}.weight"));
            if let Quantization::Paro(scheme) = quantization {
                for tensor in paro::weight_tensors(&module, scheme.format, matrix)? {
                    file.raw(&tensor)?;
                    inventory.mark_taken(&tensor.name);
                }
                formats.push(scheme.format);
                continue;
            }
            let checked = Module::new(file, &module, quantization, Some(matrix))?.check()?;
            checked.tensors.iter().for_each(|name| inventory.mark_taken(name));
            formats.push(checked.format);
            orders.push(checked.column_order);
        }
        if orders.iter().any(Option::is_some) {
            let in_order = || Vec::from_iter(0..matrix[1] as u32);
            self.column_order = Some(orders.into_iter().flat_map(|order| order.unwrap_or_else(in_order)).collect());
        }
        formats.dedup();
        let format = match (&formats[..], quantization) {
            (&[format], _) => format,
            (_, Quantization::Grid(_)) => Format::Int8,
            _ => {
                return Err(Error::Unsupported(format!(
                    "experts {}, of which some are FP8 and some NVFP4",
                    self.pattern
                )));
            }
        };
        if let Some(rounds) = quantization.rounds() {
            self.read_rotation(file, rounds, &slot)?;
            for tensor in RotationData::tensors(&self.rotation_prefix, rounds, slot.matrix()[1]) {
                inventory.mark_taken(&tensor.name);
            }
        }
        Ok(Entry { slot, format, stored: Stored::Modules { modules: self, quantization } })
    }

    /// Their blocks, in GGUF's layout.
    pub(super) fn read(&self, file: &safetensors::File, quantization: Quantization, entry: &Entry) -> Result<Vec<u8>> {
        let slot = &entry.slot;
        let mut bytes = Vec::with_capacity(entry.bytes());
        for module in self.names() {
            bytes.extend(match quantization {
                Quantization::Paro(_) => {
                    paro::read_weight(file, &module, entry.format, self.matrix(slot))?.into_bytes()
                }
                _ => Module::new(file, &module, quantization, Some(self.matrix(slot)))?.read(entry.format)?,
            });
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

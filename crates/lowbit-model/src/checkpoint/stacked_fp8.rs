//! A layer's experts in FP8 as `transformers` holds them: the codes of them all in one tensor, and their scales in another.

use lowbit_formats::safetensors::{File, RawInfo};
use lowbit_formats::{Format, fp8};

use super::floats::{E4M3, covered};
use super::inventory::Inventory;
use super::module::require_whole_blocks;
use super::{Entry, Stored};
use crate::arch::StoredName;
use crate::config::{Floats, Quantization};
use crate::layout::Layout;
use crate::schema::Slot;
use crate::{Error, Result};

/// What the name of the scales has after that of the codes.
const SCALES: &str = "_scale_inv";

#[derive(Clone)]
pub(crate) struct StackedFp8 {
    /// That of the codes.
    name: String,
    layout: Layout,
    floats: Floats,
}

impl StackedFp8 {
    /// The slot's tensors, if the folder has it in this form.
    pub(super) fn find(
        inventory: &Inventory,
        quantization: Quantization,
        slot: &Slot,
        ways: &[StoredName],
    ) -> Option<Self> {
        let Quantization::Floats(floats) = quantization else { return None };
        let has_whole_rows = |way: &&StoredName| matches!(way.layout, Layout::Same | Layout::HalfOfRows(_));
        ways.iter().filter(|_| slot.is_stack()).filter(has_whole_rows).find_map(|way| {
            let name = inventory.find(&format!("{}{SCALES}", way.name))?.strip_suffix(SCALES)?;
            Some(Self { name: name.into(), layout: way.layout, floats })
        })
    }

    /// Checks both tensors, and makes them the slot's.
    pub(super) fn take(self, file: &File, inventory: &mut Inventory, slot: Slot) -> Result<Entry> {
        require_whole_blocks(&self.name, Format::Fp8, slot.matrix()[1])?;
        file.raw(&self.codes(&slot))?;
        self.covered(file, &slot)?;
        inventory.mark_taken(&self.name);
        inventory.mark_taken(&self.scales());
        Ok(Entry { slot, format: Format::Fp8, stored: Stored::StackedFp8(self) })
    }

    /// The slot's blocks, with no value changed.
    pub(super) fn read(&self, file: &File, slot: &Slot) -> Result<Vec<u8>> {
        let (shape, covered) = (self.matrix(slot), self.covered(file, slot)?);
        let codes = file.raw(&self.codes(slot))?;
        let scales = file.tensor(&self.scales())?.to_f32();
        let experts = slot.shape[0];
        let each = codes.chunks(codes.len() / experts).zip(scales.chunks(scales.len() / experts));
        let mut bytes = Vec::new();
        for (expert, (codes, scales)) in each.enumerate() {
            bytes.extend(fp8::import(&format!("{}[{expert}]", self.name), shape, codes, scales, covered)?.into_bytes());
        }
        Ok(match self.layout {
            Layout::Same => bytes,
            layout => layout.undo(&[&bytes], slot, 0, 0..experts).into(),
        })
    }

    /// `[N, K]` of each expert, which may have the rows of another slot too.
    fn matrix(&self, slot: &Slot) -> [usize; 2] {
        [self.layout.stored_rows(slot), slot.matrix()[1]]
    }

    fn codes(&self, slot: &Slot) -> RawInfo {
        RawInfo::new(self.name.clone(), E4M3, &self.layout.stored_shape(slot))
    }

    fn scales(&self) -> String {
        format!("{}{SCALES}", self.name)
    }

    /// The rows and columns under each scale. A gate and an up projection may have one each.
    fn covered(&self, file: &File, slot: &Slot) -> Result<[usize; 2]> {
        let (name, experts) = (self.scales(), slot.shape[0]);
        match file.tensor(&name)?.shape() {
            [first, of_each @ ..] if *first == experts => {
                covered(&name, of_each, self.matrix(slot), self.floats.block.or(Some(slot.matrix())))
            }
            shape => Err(Error::Invalid(format!("{name} has shape {shape:?}, but there are {experts} experts"))),
        }
    }
}

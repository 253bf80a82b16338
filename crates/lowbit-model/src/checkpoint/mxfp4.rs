//! Experts as gpt-oss stores them: MXFP4's codes in one tensor, and its scales in another.

use lowbit_formats::safetensors::{File, RawInfo};
use lowbit_formats::{Format, mxfp4};

use super::inventory::Inventory;
use super::{Entry, Stored};
use crate::Result;
use crate::arch::StoredName;
use crate::layout::Layout;
use crate::schema::Slot;

const CODES: &str = "_blocks";
const SCALES: &str = "_scales";

#[derive(Clone)]
pub(crate) struct Mxfp4Experts {
    /// What the names of both tensors begin with.
    name: String,
    layout: Layout,
}

impl Mxfp4Experts {
    /// The slot's tensors, if the folder has it in this form.
    pub(super) fn find(inventory: &Inventory, ways: &[StoredName]) -> Option<Self> {
        ways.iter().find_map(|way| {
            let name = inventory.find(&way.name)?.strip_suffix(CODES)?;
            Some(Self { name: name.into(), layout: way.layout })
        })
    }

    /// Checks both tensors, and makes them the slot's.
    pub(super) fn take(self, file: &File, inventory: &mut Inventory, slot: Slot) -> Result<Entry> {
        let format = Format::Mxfp4;
        let blocks = format.row_bytes(slot.matrix()[1])? / format.block_bytes();
        let scales = [slot.shape[0], self.layout.stored_rows(&slot), blocks];
        let codes = [&scales[..], &[format.block_len() / 2]].concat();
        for (suffix, shape) in [(CODES, &codes[..]), (SCALES, &scales)] {
            let tensor = RawInfo::new(format!("{}{suffix}", self.name), "u8", shape);
            file.raw(&tensor)?;
            inventory.mark_taken(&tensor.name);
        }
        Ok(Entry { slot, format, stored: Stored::Mxfp4(self) })
    }

    /// The slot's blocks, with no value changed.
    pub(super) fn read(&self, file: &File, slot: &Slot) -> Result<Vec<u8>> {
        let bytes = mxfp4::read_gpt_oss(file, &self.name)?.into_bytes();
        Ok(self.layout.undo(&[&bytes], slot, 0, 0..slot.shape[0]).into())
    }
}

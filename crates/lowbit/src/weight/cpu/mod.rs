//! A weight on the CPU: panels of 32 rows, so that each row has a lane of a vector and no sum crosses lanes.
//!
//! A format with a [`Decoder`](decoders::Decoder) has its rows interleaved, as [`Interleaving`] says. Any other keeps
//! them as on disk. Either way a panel is as large as its rows were, and the last is filled up with zeros.

pub(crate) mod decoders;
mod interleave;
mod shuffle;

use std::ops::Range;

pub(crate) use interleave::{Fields, Interleaving};

use super::Rows;
use crate::cpu::{Allocation, Cpu};
use crate::{Format, Result};

/// Rows in a panel.
pub(crate) const PANEL: usize = 32;
/// The most values in a block. Every block's length divides it.
pub(crate) const MAX_BLOCK: usize = 256;

pub(crate) struct Packed {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    row_bytes: usize,
    panels: Allocation,
}

impl Packed {
    pub fn zeros(cpu: &Cpu, format: Format, rows: usize, columns: usize) -> Result<Self> {
        let row_bytes = format.row_bytes(columns)?;
        Ok(Self {
            format,
            rows,
            columns,
            row_bytes,
            panels: cpu.alloc_weight(rows.next_multiple_of(PANEL) * row_bytes)?,
        })
    }

    /// Packs the rows of whole panels, which `source` counts from zero.
    pub fn fill(&mut self, cpu: &Cpu, rows: Range<usize>, source: Rows) {
        let format = self.format;
        let row_bytes = self.row_bytes;
        let panel_bytes = PANEL * self.row_bytes;
        let panels = &mut self.panels[rows.start * row_bytes..rows.end.next_multiple_of(PANEL) * row_bytes];
        let share = cpu.share(rows.len().div_ceil(PANEL), 1);
        cpu.run_chunks(panels, share * panel_bytes, |task, panels| {
            let mut gathered = Vec::with_capacity(panel_bytes);
            for (index, panel) in (task * share..).zip(panels.chunks_mut(panel_bytes)) {
                gathered.clear();
                for (line, row) in (index * PANEL..rows.len()).take(PANEL).enumerate() {
                    gathered.extend_from_slice(source(row));
                    gathered.resize((line + 1) * row_bytes, 0);
                }
                match Interleaving::of(format) {
                    Some(order) => order.pack(&mut gathered, panel),
                    None => panel[..gathered.len()].copy_from_slice(&gathered),
                }
            }
        });
    }

    pub fn bytes(&self) -> usize {
        self.panels.len()
    }

    pub fn panel(&self, index: usize) -> &[u8] {
        &self.panels[index * PANEL * self.row_bytes..][..PANEL * self.row_bytes]
    }

    /// Gives back a row as it was on disk.
    pub fn restore(&self, row: usize, blocks: &mut [u8]) {
        let panel = self.panel(row / PANEL);
        let row = row % PANEL;
        match Interleaving::of(self.format) {
            Some(order) => order.restore(panel, row, blocks),
            None => blocks.copy_from_slice(&panel[row * self.row_bytes..][..self.row_bytes]),
        }
    }

    /// The exact values of a row from column `start` on. `start` and the length are whole blocks.
    pub fn decode_row(&self, row: usize, start: usize, out: &mut [f32]) {
        let bytes = |values: usize| values / self.format.block_len() * self.format.block_bytes();
        let panel = self.panel(row / PANEL);
        let row = row % PANEL;
        let mut restored = [0; 4 * MAX_BLOCK];
        for (start, out) in (start..).step_by(MAX_BLOCK).zip(out.chunks_mut(MAX_BLOCK)) {
            let at = bytes(start);
            let len = bytes(out.len());
            let blocks = match Interleaving::of(self.format) {
                Some(order) => {
                    order.restore(&panel[PANEL * at..], row, &mut restored[..len]);
                    &restored[..len]
                }
                None => &panel[row * self.row_bytes + at..][..len],
            };
            self.format.decode(blocks, out).expect("the lengths are whole blocks");
        }
    }
}

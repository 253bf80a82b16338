//! A weight on the CPU.

use crate::cpu::HostBytes;
use crate::{Format, Result};

pub(crate) struct Packed {
    format: Format,
    row_bytes: usize,
    blocks: HostBytes,
}

impl Packed {
    pub fn new(format: Format, _rows: usize, columns: usize, bytes: &[u8]) -> Result<Self> {
        let mut blocks = HostBytes::zeros(bytes.len())?;
        blocks.copy_from_slice(bytes);
        Ok(Self { format, row_bytes: format.row_bytes(columns)?, blocks })
    }

    pub fn bytes(&self) -> usize {
        self.blocks.len()
    }

    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let blocks = &self.blocks[row * self.row_bytes..][..self.row_bytes];
        self.format.decode(blocks, out).expect("the output is one row long");
    }
}

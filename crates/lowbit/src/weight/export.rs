//! From a packed weight back to its blocks, and to parts of it.

use std::ops::Range;

use super::{GATE_RUN, Placed, Weight};
use crate::error::require;
use crate::{Error, Result, Stream, TensorData};

impl Weight {
    /// Its blocks in its [format](Self::format), as they were loaded: if it is gated, the gate's and then the up projection's. The stream is of its
    /// device.
    pub fn to_blocks(&self, stream: &Stream) -> Result<Vec<u8>> {
        if self.gated { self.unstacked(stream, [2, 1, self.rows()], self.rows) } else { self.packed_rows(stream) }
    }

    /// The blocks of `parts` tensors of `count` matrices, which lie `stride` rows apart with the parts' runs in turn.
    pub(super) fn unstacked(
        &self,
        stream: &Stream,
        [parts, count, rows]: [usize; 3],
        stride: usize,
    ) -> Result<Vec<u8>> {
        let packed = self.packed_rows(stream)?;
        let row_bytes = self.format.row_bytes(self.columns)?;
        let mut blocks = zeros(parts * count * rows * row_bytes)?;
        for (index, out) in blocks.chunks_mut(row_bytes.max(1)).enumerate() {
            let part = index / rows / count;
            let matrix = index / rows % count;
            let row = index % rows;
            let place = matrix * stride + (row / GATE_RUN * parts + part) * GATE_RUN + row % GATE_RUN;
            out.copy_from_slice(&packed[place * row_bytes..][..row_bytes]);
        }
        Ok(blocks)
    }

    fn packed_rows(&self, stream: &Stream) -> Result<Vec<u8>> {
        let placed = self.on(stream, "to_blocks")?;
        let row_bytes = self.format.row_bytes(self.columns)?;
        let mut blocks = zeros(self.rows * row_bytes)?;
        match placed {
            _ if blocks.is_empty() => {}
            Placed::Cpu(cpu, packed) => cpu.run_chunks(&mut blocks, row_bytes, |row, out| packed.restore(row, out)),
            Placed::Gpu(queue, packed) => packed.restore(queue, &mut blocks)?,
        }
        Ok(blocks)
    }

    /// Like [`load`](Self::load), for a range of the rows and a range of the columns, which begins and ends between
    /// blocks. Nothing is encoded again, and the rest of the tensor is not read.
    ///
    /// ```
    /// # use lowbit::{Device, Format, TensorData, Weight};
    /// # let stream = Device::cpu().stream()?;
    /// let blocks = Weight::quantize(&stream, &[0.5; 6 * 128], [6, 128], Format::Q4_0)?.to_blocks(&stream)?;
    /// let data = TensorData::new("down", Format::Q4_0, &[6, 128], &blocks)?;
    /// assert_eq!(Weight::load_part(&stream, data, 0..6, 64..128)?.columns(), 64);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    pub fn load_part(stream: &Stream, data: TensorData, rows: Range<usize>, columns: Range<usize>) -> Result<Self> {
        const OP: &str = "load";
        if let Some(joined) = data.joined() {
            return Self::load_part(stream, joined.data(), rows, columns);
        }
        let name = data.name();
        let shape = data.shape();
        let format = data.format();
        require!(shape.len() == 2, Shape, OP, "`{name}` has the shape {shape:?}, not [N, K]");
        let fits = [&rows, &columns].iter().zip(shape).all(|(part, &len)| part.start <= part.end && part.end <= len);
        require!(fits, Shape, OP, "`{name}` is {shape:?}, and has no part [{rows:?}, {columns:?}]");
        let block = format.block_len();
        let is_whole = columns.start.is_multiple_of(block) && columns.end.is_multiple_of(block);
        require!(is_whole, Shape, OP, "the columns {columns:?} of `{name}` cut a block of {block} values of {format}");
        let stride = format.row_bytes(shape[1])?;
        let part = format.row_bytes(columns.start)?..format.row_bytes(columns.end)?;
        let blocks_of = |row| &data.bytes()[(rows.start + row) * stride..][part.clone()];
        Self::pack(stream, name, format, [rows.len(), columns.len()], &blocks_of)
    }
}

fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::no_host_memory(len))?;
    bytes.resize(len, 0);
    Ok(bytes)
}

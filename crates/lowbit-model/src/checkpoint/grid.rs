//! A module of AWQ, GPTQ or compressed-tensors, as blocks with the same values.
//!
//! All three pack codes and zero points into little-endian words of 32 bits, from the lowest bits up:
//!
//! | | a word of codes has | a word of zero points has | scales |
//! | --- | --- | --- | --- |
//! | AWQ | rows 0, 2, 4, 6, 1, 3, 5, 7 of one column | the same rows of one group | `[groups, N]` |
//! | GPTQ | neighbouring columns of one row | neighbouring rows of one group | `[groups, N]` |
//! | compressed-tensors | the same | the same | `[N, groups]` |
//!
//! compressed-tensors may instead have a signed byte for each code and each zero point, in the order of its scales.
//!
//! Under act-order, the columns of a group are scattered over the row. The blocks then have them sorted by group.

use lowbit_formats::safetensors::{File, RawInfo};
use lowbit_formats::{Format, grid};
use rayon::prelude::*;

use super::module::{Checked, matrix_shape, require_whole_blocks};
use crate::config::{Grid, Packing};
use crate::{Error, Result};

/// The rows of one task. AWQ and GPTQ store neighbouring rows side by side, so these share their cache lines.
const TASK_ROWS: usize = 64;

/// What the name of a module's scales ends with.
pub(super) fn scales_suffix(packing: Packing) -> &'static str {
    match packing {
        Packing::CompressedTensors | Packing::CompressedBytes => ".weight_scale",
        Packing::Awq | Packing::Gptq | Packing::GptqV2 => ".scales",
    }
}

fn codes_suffix(packing: Packing) -> &'static str {
    match packing {
        Packing::CompressedTensors => ".weight_packed",
        Packing::CompressedBytes => ".weight",
        Packing::Awq | Packing::Gptq | Packing::GptqV2 => ".qweight",
    }
}

/// A module whose tensors have the types and shapes that its `[N, K]` implies.
pub(super) struct GridModule<'a> {
    name: &'a str,
    file: &'a File,
    grid: Grid,
    rows: usize,
    columns: usize,
}

impl<'a> GridModule<'a> {
    pub fn new(file: &'a File, name: &'a str, grid: Grid, [rows, columns]: [usize; 2]) -> Self {
        Self { name, file, grid, rows, columns }
    }

    /// `[N, K]`, as its codes imply it.
    pub fn stored_shape(file: &File, name: &str, grid: Grid) -> Result<[usize; 2]> {
        let [first, second] = matrix_shape(file, &format!("{name}{}", codes_suffix(grid.packing)))?;
        let codes = |words: usize| words.saturating_mul(32 / grid.bits);
        Ok(match grid.packing {
            Packing::Awq => [codes(second), first],
            Packing::Gptq | Packing::GptqV2 => [second, codes(first)],
            Packing::CompressedTensors => [first, codes(second)],
            Packing::CompressedBytes => [first, second],
        })
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    pub fn check(&self) -> Result<Checked> {
        let name = self.name;
        let scales = self.scales()?;
        let all_f16 = scales.dtype == "f16" || self.file.tensor(&scales.name)?.to_f32().into_iter().all(grid::is_f16);
        let format = if all_f16 { self.grid.format(self.columns) } else { Format::Int8 };
        require_whole_blocks(name, format, self.columns)?;
        let mut tensors = Vec::new();
        for tensor in [self.codes(), scales].into_iter().chain(self.zeros()) {
            self.file.raw(&tensor)?;
            tensors.push(tensor.name);
        }
        // AutoGPTQ gives every module a bias, of zeros if the model has none.
        let bias = format!("{name}.bias");
        if self.file.tensor(&bias).is_ok_and(|bias| bias.to_f32().iter().all(|&value| value == 0.0)) {
            tensors.push(bias);
        }
        tensors.extend([format!("{name}.weight_shape"), self.groups_name()]);
        Ok(Checked { format, tensors, column_order: self.column_order()? })
    }

    pub fn read(&self, format: Format) -> Result<Vec<u8>> {
        let Self { rows, columns, grid: Grid { packing, bits, .. }, .. } = *self;
        let words = self.words(rows);
        match packing {
            Packing::Awq => self.read_with(format, |row, column| 32 * column * words + awq_bit(row)),
            Packing::Gptq | Packing::GptqV2 => {
                self.read_with(format, |row, column| 32 * (column * bits / 32 * rows + row) + column * bits % 32)
            }
            Packing::CompressedTensors => self.read_with(format, |row, column| (row * columns + column) * bits),
            Packing::CompressedBytes => self.read_with(format, |row, column| (row * columns + column) * 8),
        }
    }

    /// `place` gives the first bit of a row's and a column's code.
    fn read_with(&self, format: Format, place: impl Fn(usize, usize) -> usize + Sync) -> Result<Vec<u8>> {
        let order = self.column_order()?.unwrap_or_else(|| (0..self.columns as u32).collect());
        let (len, size) = (format.block_len(), format.block_bytes());
        let codes = self.file.raw(&self.codes())?;
        let scales = self.file.tensor(&self.scales()?.name)?.to_f32();
        let zeros = self.zeros().map(|zeros| self.read_zeros(&zeros)).transpose()?;

        let row_bytes = format.row_bytes(self.columns)?;
        let mut blocks = vec![0; self.rows * row_bytes];
        let packed = blocks.par_chunks_mut(TASK_ROWS * row_bytes).enumerate().try_for_each(|(task, out)| {
            let mut block = vec![0; len];
            for (index, first) in (0..self.columns).step_by(len).enumerate() {
                for (row, out) in (task * TASK_ROWS..).zip(out.chunks_mut(row_bytes)) {
                    for (&column, code) in order[first..].iter().zip(&mut block) {
                        *code = self.field(codes, place(row, column as usize));
                    }
                    let (scale_index, zero_bit) = self.places(row, first / self.group());
                    let zero = zeros.as_ref().map_or(1 << (self.grid.bits - 1), |zeros| self.field(zeros, zero_bit));
                    grid::pack(format, scales[scale_index], zero, &block, &mut out[index * size..][..size])?;
                }
            }
            Ok::<(), lowbit_formats::Error>(())
        });
        packed.map_err(|cause| Error::Unsupported(format!("module {}: {cause}", self.name)))?;
        Ok(blocks)
    }

    /// The words of zero points, with the one put back that GPTQ's first format takes off each. GPTQModel does both
    /// to whole words, so a zero point of 0 borrows from its neighbour.
    fn read_zeros(&self, tensor: &RawInfo) -> Result<Vec<u8>> {
        if self.grid.packing != Packing::Gptq {
            return Ok(self.file.raw(tensor)?.into());
        }
        let ones = u32::MAX / ((1 << self.grid.bits) - 1);
        let words = self.file.raw(tensor)?.as_chunks().0.iter();
        Ok(words.flat_map(|&word| u32::from_le_bytes(word).wrapping_add(ones).to_le_bytes()).collect())
    }

    /// The index of a row's and a group's scale, and the first bit of its zero point.
    fn places(&self, row: usize, group: usize) -> (usize, usize) {
        let bit = row * self.grid.bits;
        let start = 32 * group * self.words(self.rows);
        match self.grid.packing {
            Packing::Awq => (group * self.rows + row, start + awq_bit(row)),
            Packing::Gptq | Packing::GptqV2 => (group * self.rows + row, start + bit),
            Packing::CompressedTensors => {
                (row * self.groups() + group, 32 * (bit / 32 * self.groups() + group) + bit % 32)
            }
            Packing::CompressedBytes => (row * self.groups() + group, 8 * (row * self.groups() + group)),
        }
    }

    /// A code or a zero point, counted from the least.
    fn field(&self, words: &[u8], bit: usize) -> u8 {
        match self.grid.packing {
            Packing::CompressedBytes => words[bit / 8].wrapping_add(1 << (self.grid.bits - 1)),
            _ => (words[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - self.grid.bits)),
        }
    }

    /// The name of the tensor that may give each column's group.
    fn groups_name(&self) -> String {
        let suffix = if self.grid.packing.is_compressed_tensors() { "weight_g_idx" } else { "g_idx" };
        format!("{}.{suffix}", self.name)
    }

    /// The columns sorted by their groups, unless they are so already.
    fn column_order(&self) -> Result<Option<Vec<u32>>> {
        let name = self.groups_name();
        if !self.file.contains(&name) {
            if self.grid.scatters_groups && self.groups() > 1 {
                return Err(Error::Invalid(format!("the folder has act-order, but no tensor {name}")));
            }
            return Ok(None);
        }
        let groups = self.file.raw(&RawInfo::new(&name, "i32", &[self.columns]))?.as_chunks().0;
        let group_of = |column: &u32| u32::from_le_bytes(groups[*column as usize]) as usize;
        let mut order = Vec::from_iter(0..self.columns as u32);
        order.sort_by_key(group_of);
        if !order.iter().map(group_of).eq((0..self.columns).map(|place| place / self.group())) {
            return Err(Error::Invalid(format!("{name} does not give each group {} columns", self.group())));
        }
        Ok((!order.is_sorted()).then_some(order))
    }

    fn codes(&self) -> RawInfo {
        let shape = match self.grid.packing {
            Packing::Awq => [self.columns, self.words(self.rows)],
            Packing::Gptq | Packing::GptqV2 => [self.words(self.columns), self.rows],
            Packing::CompressedTensors => [self.rows, self.words(self.columns)],
            Packing::CompressedBytes => [self.rows, self.columns],
        };
        RawInfo::new(format!("{}{}", self.name, codes_suffix(self.grid.packing)), self.field_type(), &shape)
    }

    /// They may have any float type.
    fn scales(&self) -> Result<RawInfo> {
        let packing = self.grid.packing;
        let shape =
            if packing.is_compressed_tensors() { [self.rows, self.groups()] } else { [self.groups(), self.rows] };
        let name = format!("{}{}", self.name, scales_suffix(packing));
        Ok(RawInfo::new(&name, self.file.tensor(&name)?.format().name(), &shape))
    }

    fn zeros(&self) -> Option<RawInfo> {
        let (suffix, shape) = match self.grid.packing {
            packing if packing.is_compressed_tensors() && self.grid.symmetric => return None,
            Packing::CompressedBytes => ("weight_zero_point", [self.rows, self.groups()]),
            Packing::CompressedTensors => ("weight_zero_point", [self.words(self.rows), self.groups()]),
            _ => ("qzeros", [self.groups(), self.words(self.rows)]),
        };
        Some(RawInfo::new(format!("{}.{suffix}", self.name), self.field_type(), &shape))
    }

    fn field_type(&self) -> &'static str {
        if self.grid.packing == Packing::CompressedBytes { "i8" } else { "i32" }
    }

    /// The columns in a group. The last of a row may have fewer.
    fn group(&self) -> usize {
        self.grid.group.unwrap_or(self.columns)
    }

    fn groups(&self) -> usize {
        self.columns.div_ceil(self.group())
    }

    /// Those that so many codes take.
    fn words(&self, codes: usize) -> usize {
        (codes * self.grid.bits).div_ceil(32)
    }
}

/// The first bit of a row's field, among those of one column or group.
fn awq_bit(row: usize) -> usize {
    row / 8 * 32 + row % 8 / 2 * 4 + row % 2 * 16
}

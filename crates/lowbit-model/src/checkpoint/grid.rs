//! A module of AWQ, GPTQ or compressed-tensors, as blocks with the same values.
//!
//! All three pack codes and zero points into little-endian words of 32 bits, from the lowest bits up:
//!
//! | | a word of codes has | a word of zero points has | scales |
//! | --- | --- | --- | --- |
//! | AWQ | rows 0, 2, 4, 6, 1, 3, 5, 7 of one column | the same rows of one group | `[groups, N]` |
//! | GPTQ | neighbouring columns of one row | neighbouring rows of one group | `[groups, N]` |
//! | compressed-tensors | the same | the same | `[N, groups]` |

use lowbit_formats::safetensors::{File, RawInfo};
use lowbit_formats::{Format, grid};
use rayon::prelude::*;

use crate::config::{Grid, Packing};
use crate::{Error, Result};

/// The rows of one task. AWQ and GPTQ store neighbouring rows side by side, so these share their cache lines.
const TASK_ROWS: usize = 64;

/// What the name of a module's codes ends with.
pub(super) fn codes_suffix(packing: Packing) -> &'static str {
    if packing == Packing::CompressedTensors { ".weight_packed" } else { ".qweight" }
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

    /// Checks all but the scales' values, and gives the names of its tensors.
    pub fn check(&self) -> Result<Vec<String>> {
        let Self { name, columns, .. } = *self;
        let block = self.format().block_len();
        if !columns.is_multiple_of(block) {
            return Err(Error::Unsupported(format!("module {name}: {block} does not divide its {columns} inputs")));
        }
        let mut names = Vec::new();
        for tensor in [self.codes(), self.scales()?].into_iter().chain(self.zeros()) {
            self.file.raw(&tensor)?;
            names.push(tensor.name);
        }
        let [shape, order, bias] = ["weight_shape", "g_idx", "bias"].map(|suffix| format!("{name}.{suffix}"));
        if self.file.contains(&order) {
            self.require_groups_in_order(&order)?;
        }
        // AutoGPTQ gives every module a bias, of zeros if the model has none.
        if self.file.tensor(&bias).is_ok_and(|bias| bias.to_f32().iter().all(|&value| value == 0.0)) {
            names.push(bias);
        }
        names.extend([shape, order]);
        Ok(names)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let Self { rows, columns, grid: Grid { packing, bits, .. }, .. } = *self;
        let words = self.words(rows);
        match packing {
            Packing::Awq => self.read_with(|row, column| 32 * column * words + awq_bit(row)),
            Packing::Gptq | Packing::GptqV2 => {
                self.read_with(|row, column| 32 * (column * bits / 32 * rows + row) + column * bits % 32)
            }
            Packing::CompressedTensors => self.read_with(|row, column| (row * columns + column) * bits),
        }
    }

    /// `place` gives the first bit of a row's and a column's code.
    fn read_with(&self, place: impl Fn(usize, usize) -> usize + Sync) -> Result<Vec<u8>> {
        let format = self.format();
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
                    for (column, code) in (first..).zip(&mut block) {
                        *code = self.field(codes, place(row, column));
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
        let ones = if self.grid.packing == Packing::Gptq { u32::MAX / ((1 << self.grid.bits) - 1) } else { 0 };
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
        }
    }

    fn field(&self, words: &[u8], bit: usize) -> u8 {
        (words[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - self.grid.bits))
    }

    /// With act-order, the columns of a group are scattered over the row, and no block format holds that.
    fn require_groups_in_order(&self, name: &str) -> Result<()> {
        let stored = self.file.raw(&RawInfo::new(name, "i32", &[self.columns]))?.as_chunks().0.iter();
        let in_order = (0..self.columns).map(|column| column / self.group());
        if stored.map(|&group| u32::from_le_bytes(group) as usize).eq(in_order) {
            return Ok(());
        }
        Err(Error::Unsupported(format!("act-order (desc_act) without static groups: {name} reorders the columns")))
    }

    fn codes(&self) -> RawInfo {
        let shape = match self.grid.packing {
            Packing::Awq => [self.columns, self.words(self.rows)],
            Packing::Gptq | Packing::GptqV2 => [self.words(self.columns), self.rows],
            Packing::CompressedTensors => [self.rows, self.words(self.columns)],
        };
        RawInfo::new(format!("{}{}", self.name, codes_suffix(self.grid.packing)), "i32", &shape)
    }

    /// They may have any float type.
    fn scales(&self) -> Result<RawInfo> {
        let (suffix, shape) = match self.grid.packing {
            Packing::CompressedTensors => ("weight_scale", [self.rows, self.groups()]),
            _ => ("scales", [self.groups(), self.rows]),
        };
        let name = format!("{}.{suffix}", self.name);
        Ok(RawInfo::new(&name, self.file.tensor(&name)?.format().name(), &shape))
    }

    fn zeros(&self) -> Option<RawInfo> {
        let (suffix, shape) = match self.grid.packing {
            Packing::CompressedTensors if self.grid.symmetric => return None,
            Packing::CompressedTensors => ("weight_zero_point", [self.words(self.rows), self.groups()]),
            _ => ("qzeros", [self.groups(), self.words(self.rows)]),
        };
        Some(RawInfo::new(format!("{}.{suffix}", self.name), "i32", &shape))
    }

    fn format(&self) -> Format {
        self.grid.format(self.columns)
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

//! A weight on a GPU: tiles of 16 rows, the same on every family.
//!
//! Tiles lie in the order `[K / depth][N / 16]`, so that any run of rows at one depth is a single copy. Rows and
//! columns past the matrix are zero bytes, which every format decodes to zeros.

mod formats;
mod rule;
mod tile;

use std::{mem, ops};

use lowbit_formats::{Scale, fp8};
use lowbit_gpu::{Buffer, In};
use rayon::prelude::*;
pub(crate) use tile::{TILE_ROWS, TileLayout};

use super::Rows;
use crate::{DType, Format, Result};

/// How much is packed on the host while as much is sent on.
const UPLOAD_BYTES: usize = 4 << 20;
/// No integer code of any format is larger, and no code of `fp8`.
const MAX_CODE: f64 = 128.0;
const MAX_FP8_CODE: f64 = 512.0;
const MAX_E4M3: f32 = 448.0;
/// The largest zero point that e4m3 holds exactly with every code of int4 taken off it.
const MAX_E4M3_ZERO_POINT: f64 = 16.0;
/// How far a weight's bound may lie above its largest value, before a gain that allows for the bound costs it digits.
const MAX_BOUND_OVER_PEAK: f64 = 1024.0;

pub(crate) struct Packed {
    pub buffer: Buffer,
    codebook: Buffer,
    pub layout: &'static TileLayout,
    pub rows: usize,
    pub columns: usize,
    range: Range,
}

/// How large a weight's finite numbers are.
#[derive(Clone, Copy, Default)]
struct Range {
    /// The largest value, or a smaller one that is near enough to its tile's bound.
    peak: f64,
    /// Nothing that decoding can meet is larger. It allows for `MAX_CODE` under any scale.
    bound: f64,
    /// Whether some offset is more than `MAX_E4M3_ZERO_POINT` times its factor, or in `fp8` a tile's row has two scales.
    misfits_e4m3: bool,
}

impl Packed {
    /// Room for a weight, all of whose rows must be filled.
    pub fn new(stream: &lowbit_gpu::Stream, layout: &'static TileLayout, rows: usize, columns: usize) -> Result<Self> {
        let buffer = stream.alloc(rows.div_ceil(TILE_ROWS) * columns.div_ceil(layout.depth) * layout.bytes())?;
        let codebook = stream.alloc(layout.codebook.len())?;
        stream.upload(&codebook, 0, &layout.codebook)?;
        Ok(Self { buffer, codebook, layout, rows, columns, range: Range::default() })
    }

    /// Packs the rows of whole tiles, which `source` counts from zero.
    pub fn fill(&mut self, stream: &lowbit_gpu::Stream, rows: ops::Range<usize>, source: Rows) -> Result<()> {
        let (layout, steps) = (self.layout, self.steps());
        // A strip is a run of rows, packed as a matrix of its own. Each of its steps is one copy.
        let upload = |top: usize, strip: &[u8]| {
            (0..steps).try_for_each(|step| {
                let place = step * self.row_tiles() + (rows.start + top) / TILE_ROWS;
                let len = strip.len() / steps;
                stream.upload(&self.buffer, place * layout.bytes(), &strip[step * len..][..len])
            })
        };

        let strip_rows = TILE_ROWS * UPLOAD_BYTES.div_ceil(steps.max(1) * layout.bytes());
        let (mut packing, mut sending) = (Vec::new(), Vec::new());
        let (mut sent_top, mut range) = (0, self.range);
        for top in (0..rows.len()).step_by(strip_rows) {
            let strip = top..rows.len().min(top + strip_rows);
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| range = range.join(pack_strip(layout, source, strip, steps, &mut packing)));
                upload(sent_top, &sending)
            })?;
            mem::swap(&mut packing, &mut sending);
            sent_top = top;
        }
        upload(sent_top, &sending)?;
        self.range = range;
        // Kernels read a weight before they wait for earlier work, on whichever stream they run.
        Ok(stream.record()?.synchronize()?)
    }

    /// Gives back every row as it was on disk.
    pub fn restore(&self, stream: &lowbit_gpu::Stream, blocks: &mut [u8]) -> Result<()> {
        let layout = self.layout;
        let row_bytes = self.layout.format.row_bytes(self.columns)?;
        let mut tiles = vec![0; self.row_tiles() * layout.bytes()];
        for step in 0..self.steps() {
            stream.download(&self.buffer, step * tiles.len(), &mut tiles)?;
            let pairs = blocks.par_chunks_mut(TILE_ROWS * row_bytes).zip(tiles.par_chunks(layout.bytes()));
            pairs.for_each(|(rows, tile)| {
                let mut unpacked = vec![0; layout.bytes()];
                layout.unpack(tile, &mut unpacked);
                for (row, piece) in rows.chunks_mut(row_bytes).zip(unpacked.chunks(layout.row_bytes)) {
                    let row = &mut row[step * layout.row_bytes..];
                    let len = row.len().min(piece.len());
                    row[..len].copy_from_slice(&piece[..len]);
                }
            });
        }
        Ok(())
    }

    /// The addresses of the tiles and of the format's codebook, for a kernel on `stream`.
    pub fn inputs(&self, stream: &lowbit_gpu::Stream) -> [In; 2] {
        [&self.buffer, &self.codebook].map(|buffer| stream.input(buffer, 0))
    }

    pub fn row_tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// The number of tiles along K.
    pub fn steps(&self) -> usize {
        self.columns.div_ceil(self.layout.depth)
    }

    /// Whether one gain can bring the weight into 16 bits. A huge scale over codes of zero would set it too low for
    /// the real values.
    pub fn can_be_rounded(&self) -> bool {
        self.range.bound <= (MAX_BOUND_OVER_PEAK * self.range.peak).min(2f64.powi(126))
    }

    /// Whether it is whole runs of 128 columns, each of which is exactly one scale times codes of e4m3. It says so only of
    /// `fp8`, and of `int4` with its zero points taken off.
    pub fn fits_e4m3(&self) -> bool {
        self.columns > 0 && self.columns.is_multiple_of(128) && !self.range.misfits_e4m3
    }

    /// The power of two that kernels multiply the weight by as they round it to `operand`, and divide the accumulators by.
    ///
    /// It puts the largest values at the top of f16's range, so that no weight overflows and small ones keep their
    /// digits. For bf16 it leaves the headroom that `Fragments` in fragments.cuh needs.
    pub fn gain(&self, operand: DType) -> f32 {
        let exponent = self.exponent();
        match (operand, self.layout.format) {
            (DType::F16, Format::F16) | (DType::Bf16, Format::Bf16) => 1.0,
            (DType::F16, _) => 2f32.powi(15 - exponent),
            (DType::Bf16, _) => 2f32.powi(-exponent.max(6)),
            _ => 1.0,
        }
    }

    /// The same for the scales that meet dot products of int8, which need room for 24 bits of those.
    pub fn int8_gain(&self) -> f32 {
        2f32.powi(100 - self.exponent().max(100))
    }

    /// Of a power of two that is above the weight's values.
    fn exponent(&self) -> i32 {
        self.range.bound.log2().ceil().clamp(-100.0, 126.0) as i32
    }
}

/// Packs some `rows` as a matrix of their own.
fn pack_strip(layout: &TileLayout, source: Rows, rows: ops::Range<usize>, steps: usize, out: &mut Vec<u8>) -> Range {
    let row_tiles = rows.len().div_ceil(TILE_ROWS);
    out.resize(steps * row_tiles * layout.bytes(), 0);
    // Going along the rows reads the file in its order.
    let mut by_step =
        Vec::from_iter(out.chunks_mut(row_tiles * layout.bytes()).map(|run| run.chunks_mut(layout.bytes())));
    let mut tiles = Vec::with_capacity(steps * row_tiles);
    for top in rows.clone().step_by(TILE_ROWS) {
        tiles.extend(by_step.iter_mut().enumerate().filter_map(|(step, run)| Some((top, step, run.next()?))));
    }
    let pack = |blocks: &mut Vec<u8>, (top, step, tile): (usize, usize, &mut [u8])| {
        blocks.fill(0);
        for (line, row) in blocks.chunks_mut(layout.row_bytes).zip((top..rows.end).map(source)) {
            let piece = row.chunks(layout.row_bytes).nth(step).unwrap_or_default();
            line[..piece.len()].copy_from_slice(piece);
        }
        layout.pack(blocks, tile);
        Range::of(layout.format, blocks)
    };
    let each = tiles.into_par_iter().with_min_len(16);
    each.map_init(|| vec![0; layout.bytes()], pack).reduce(Range::default, Range::join)
}

impl Range {
    /// Of the blocks of one tile.
    fn of(format: Format, blocks: &[u8]) -> Self {
        const MAX_VALUES: usize = TILE_ROWS * tile::MAX_DEPTH;
        let len = blocks.len() / format.block_bytes() * format.block_len();
        let finite = |value: f64| if value.is_finite() { value.abs() } else { 0.0 };
        if format == Format::Fp8 {
            return blocks.chunks(2 * format.block_bytes()).map(Self::of_fp8).fold(Self::default(), Self::join);
        }
        if format.is_dense() {
            let rows = blocks.chunks(blocks.len() / TILE_ROWS);
            let peak = rows.map(|row| peak_of(format, row)).fold(0.0, f64::max);
            return Self { peak, bound: peak, misfits_e4m3: false };
        }
        let scales = &mut [Scale::default(); MAX_VALUES / 16][..len / format.group_len()];
        format.unpack_scales(blocks, scales).expect("the lengths agree");
        let (mut range, mut widest) = (Self::default(), 0);
        for (group, scale) in scales.iter().enumerate() {
            let (factor, offset) = (f64::from(scale.factor), f64::from(scale.offset));
            range.misfits_e4m3 |= offset.abs() > MAX_E4M3_ZERO_POINT * factor.abs();
            let bound = MAX_CODE * finite(factor) + finite(offset);
            if bound > range.bound {
                (range.bound, widest) = (bound, group * format.group_len() / format.block_len());
            }
        }
        // The block with the largest scale nearly always has a value that is near enough to the bound.
        range.peak = peak_of(format, &blocks[widest * format.block_bytes()..][..format.block_bytes()]);
        if range.bound > MAX_BOUND_OVER_PEAK * range.peak {
            range.peak = blocks.chunks(format.block_bytes()).map(|block| peak_of(format, block)).fold(0.0, f64::max);
        }
        range
    }

    /// Of the two blocks of a tile's row.
    fn of_fp8(blocks: &[u8]) -> Self {
        let mut range = Self::default();
        let mut shared = None;
        for (scale, largest) in fp8::extents(blocks).filter(|&extent| extent != (0.0, 0.0)) {
            // wgmma would take a larger code for a NaN.
            range.misfits_e4m3 |= *shared.get_or_insert(scale) != scale || largest > MAX_E4M3;
            let scale = if scale.is_finite() { f64::from(scale.abs()) } else { 0.0 };
            range.peak = range.peak.max(scale * f64::from(largest));
            range.bound = range.bound.max(scale * MAX_FP8_CODE);
        }
        range
    }

    fn join(self, other: Self) -> Self {
        let misfits_e4m3 = self.misfits_e4m3 || other.misfits_e4m3;
        Self { peak: self.peak.max(other.peak), bound: self.bound.max(other.bound), misfits_e4m3 }
    }
}

/// The largest finite magnitude in whole blocks, which cover at most a row of a tile.
fn peak_of(format: Format, blocks: &[u8]) -> f64 {
    let values = &mut [0.0; tile::MAX_DEPTH][..blocks.len() / format.block_bytes() * format.block_len()];
    format.decode(blocks, values).expect("the lengths agree");
    // Magnitudes are in the order of their bits, which vectorizes.
    let bits = values.iter().map(|value| if value.is_finite() { value.abs().to_bits() } else { 0 });
    f32::from_bits(bits.fold(0, u32::max)).into()
}

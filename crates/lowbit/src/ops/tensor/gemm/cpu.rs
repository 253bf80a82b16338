//! A task takes a block of the output. For each stretch of k it converts its part of both operands into memory of its
//! own, and multiplies that. A vector's lanes are rows: neighbouring pixels of a convolution.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Axis, Gemm};
use crate::cpu::Cpu;
use crate::cpu::simd::{Isa, Simd, with_simd};
use crate::kernel::elements::host::{Compute, Elements};
use crate::kernel::elements::walk::Walk;
use crate::{DType, Result};

/// A block's rows and columns, and a stretch of k. Together they fit in the L2 cache.
const ROWS: usize = 256;
const COLUMNS: usize = 40 * TILE;
const DEPTH: usize = 128;
/// The columns whose accumulators are in registers at once.
const TILE: usize = 6;
/// What the rows of a block are rounded up to: a multiple of any tile's.
const ROW_UNIT: usize = 64;
/// Keeps the lines of a stretch out of each other's sets in the L1 cache.
const PADDING: usize = 16;
/// The fewest multiply-accumulates that are worth a task.
const MIN_TASK_MACS: usize = 1 << 20;
/// A shorter k counts as this long, since storing the block then takes most of the time.
const MIN_COUNTED_DEPTH: usize = 8;

/// A matmul, with its operands in memory.
struct Work<'a> {
    a: Elements<'a>,
    b: Elements<'a>,
    out: Elements<'a>,
    bias: Option<Elements<'a>>,
    /// Between rows and between columns.
    bias_steps: [usize; 2],
    relu: bool,
    axes: [Axis; 2],
    /// Through the rows: a's image, the place on each axis, and out.
    rows: Walk<4>,
    /// Through k: a's channel, the tap on each axis, and b.
    depth: Walk<4>,
    /// Between the columns of b and of out.
    column_steps: [usize; 2],
}

pub(super) fn run(cpu: &Cpu, gemm: Gemm) -> Result<()> {
    if gemm.a.dtype() == DType::F64 { run_in::<f64>(cpu, gemm) } else { run_in::<f32>(cpu, gemm) }
}

fn run_in<C: Compute>(cpu: &Cpu, gemm: Gemm) -> Result<()> {
    let axes @ [y, x] = gemm.axes();
    let Gemm { mut a, mut b, epilogue, mut out, mut batches, mut images, columns, mut channels, .. } = gemm;
    let (mut columns, [b_step, out_step, bias_step]) = columns;
    let mut column_steps = [b_step, out_step];
    let mut bias_steps = [0, bias_step];
    // A plain matmul is transposed where that makes its rows neighbours in the output.
    if gemm.axes.is_none() && columns > 1 && (out_step < images.1[1] || images.0 == 1) {
        (a, b) = (b, a);
        batches = batches.of([1, 0, 2, 3]);
        bias_steps = [bias_step, 0];
        (images, (columns, column_steps)) = ((columns, column_steps), images);
        channels.1.reverse();
    }
    let pair = |(count, [first, last]): (usize, [usize; 2])| (count, [first, 0, 0, last]);
    let rows = [pair(images), (y.places, [0, 1, 0, y.steps[2]]), (x.places, [0, 0, 1, x.steps[2]])];
    let depth = [pair(channels), (y.taps, [0, 1, 0, y.steps[1]]), (x.taps, [0, 0, 1, x.steps[1]])];
    let [rows, depth] = [rows, depth].map(|dims| Walk::new(dims.into_iter()));
    let a = Elements::input(a);
    let b = Elements::input(b);
    let out = Elements::output(&mut out);
    let bias = epilogue.bias.map(Elements::input);
    let relu = epilogue.relu;
    let work = Work { a, b, out, bias, bias_steps, relu, axes, rows, depth, column_steps };

    let row_blocks = rows.count().div_ceil(ROWS);
    let column_blocks = columns.div_ceil(COLUMNS);
    let height = rows.count().min(ROWS).next_multiple_of(ROW_UNIT);
    let width = columns.min(COLUMNS).next_multiple_of(TILE);
    let room = DEPTH * (height + PADDING + width) + width * height;
    let blocks = batches.count() * row_blocks * column_blocks;
    let isa = cpu.isa;
    let block_macs = height * width * depth.count().max(MIN_COUNTED_DEPTH);
    let share = cpu.share(blocks, MIN_TASK_MACS / block_macs);
    cpu.run_chunks(&mut cpu.scratch::<C>(blocks.div_ceil(share) * room)?, room, |task, room| {
        for block in task * share..blocks.min((task + 1) * share) {
            let row = block / column_blocks % row_blocks * ROWS;
            let column = block % column_blocks * COLUMNS;
            let counts = [ROWS.min(rows.count() - row), COLUMNS.min(columns - column)];
            work.block(isa, batches.locate(block / column_blocks / row_blocks), [row, column], counts, room);
        }
    });
    Ok(())
}

impl Work<'_> {
    fn block<C: Compute>(
        &self,
        isa: Isa,
        at: [usize; 4],
        [row, column]: [usize; 2],
        [rows, columns]: [usize; 2],
        room: &mut [C],
    ) {
        let (height, width) = (rows.next_multiple_of(ROW_UNIT), columns.next_multiple_of(TILE));
        let (a, room) = room.split_at_mut(DEPTH * (height + PADDING));
        let (b, room) = room.split_at_mut(DEPTH * width);
        let acc = &mut room[..width * height];
        let weights = self.depth.of([3]);
        let zero = C::default();
        acc.fill(zero);
        for first in (0..self.depth.count()).step_by(DEPTH) {
            let depth = DEPTH.min(self.depth.count() - first);
            for (k, line) in a.chunks_mut(height + PADDING).take(depth).enumerate() {
                self.read_rows(at[0], first + k, row, &mut line[..rows]);
                line[rows..].fill(zero);
            }
            for (index, line) in b.chunks_mut(DEPTH).take(columns).enumerate() {
                let start = at[1] + (column + index) * self.column_steps[0];
                for ([offset], part) in weights.runs(first..first + depth) {
                    self.b.read(start + offset, weights.steps()[0], &mut line[part]);
                }
            }
            b[DEPTH * columns..].fill(zero);
            let a = &a[..depth * (height + PADDING)];
            match C::DTYPE {
                DType::F32 => multiply_f32(isa, cast_slice(a), cast_slice(b), cast_slice_mut(acc), height),
                _ => multiply_f64(isa, cast_slice(a), cast_slice(b), cast_slice_mut(acc), height),
            }
        }
        let mut biases = [zero; ROWS];
        for (acc, column) in acc.chunks_mut(height).zip(column..column + columns) {
            let acc = &mut acc[..rows];
            let [row_step, column_step] = self.bias_steps;
            if let Some(bias) = self.bias {
                bias.read(at[3] + row * row_step + column * column_step, row_step, &mut biases[..rows]);
                acc.iter_mut().zip(&biases).for_each(|(sum, &bias)| *sum = sum.plus(bias));
            }
            if self.relu {
                acc.iter_mut().for_each(|sum| *sum = if *sum < zero { zero } else { *sum });
            }
            for ([.., offset], part) in self.rows.runs(row..row + rows) {
                // SAFETY: it is an output, and each block belongs to one task.
                unsafe {
                    self.out.write(at[2] + column * self.column_steps[1] + offset, self.rows.steps()[3], &acc[part])
                };
            }
        }
    }

    /// The values that some rows of a have for one k.
    fn read_rows<C: Compute>(&self, start: usize, k: usize, row: usize, values: &mut [C]) {
        let [channel, taps @ .., _] = self.depth.locate(k);
        let [image_step, moves @ .., _] = self.rows.steps();
        for ([image, places @ .., _], part) in self.rows.runs(row..row + values.len()) {
            let values = &mut values[part];
            let mut at = (start + channel + image) as isize;
            let mut step = image_step;
            let mut inside = 0..values.len();
            for (dim, axis) in self.axes.iter().enumerate() {
                let first = axis.origin + (places[dim] * axis.stride) as isize + taps[dim] as isize * axis.dilation;
                // How many of the run lie before a pixel.
                let before = |pixel: usize| match (pixel as isize - first, moves[dim] * axis.stride) {
                    (..=0, _) => 0,
                    (_, 0) => values.len(),
                    (distance, 1) => distance as usize,
                    (distance, stride) => (distance as usize).div_ceil(stride),
                };
                inside = inside.start.max(before(0))..inside.end.min(before(axis.len));
                at = at.wrapping_add(first.wrapping_mul(axis.steps[0] as isize));
                step = step.wrapping_add((moves[dim] * axis.stride).wrapping_mul(axis.steps[0]));
            }
            if inside.len() < values.len() {
                values.fill(C::default());
            }
            if !inside.is_empty() {
                self.a.read((at as usize).wrapping_add(inside.start.wrapping_mul(step)), step, &mut values[inside]);
            }
        }
    }
}

/// Adds a stretch's `a · b` to `acc`, which has `height` for each column.
fn multiply_f32(isa: Isa, a: &[f32], b: &[f32], acc: &mut [f32], height: usize) {
    with_simd!(isa, simd => multiply_f32_with(simd, a, b, acc, height));
}

#[inline(always)]
fn multiply_f32_with<S: Simd>(simd: S, a: &[f32], b: &[f32], acc: &mut [f32], height: usize) {
    for row in (0..height).step_by(2 * S::LANES) {
        for (b, acc) in b.as_chunks::<DEPTH>().0.as_chunks::<TILE>().0.iter().zip(acc.chunks_mut(TILE * height)) {
            let mut tile = [[simd.float(0.0); 2]; TILE];
            for (k, line) in (0..DEPTH).zip(a.chunks_exact(height + PADDING)) {
                let line = &line[row..row + 2 * S::LANES];
                let low = simd.load(line);
                let high = simd.load(&line[S::LANES..]);
                for (tile, b) in tile.iter_mut().zip(b) {
                    let b = simd.float(b[k]);
                    *tile = [simd.mul_add(low, b, tile[0]), simd.mul_add(high, b, tile[1])];
                }
            }
            for (column, vectors) in tile.into_iter().enumerate() {
                for (half, vector) in vectors.into_iter().enumerate() {
                    let acc = &mut acc[column * height + row + half * S::LANES..];
                    simd.store(simd.load(acc) + vector, acc);
                }
            }
        }
    }
}

/// The same in f64, for the compiler to put into vectors.
fn multiply_f64(isa: Isa, a: &[f64], b: &[f64], acc: &mut [f64], height: usize) {
    const LANES: usize = 32;
    with_simd!(isa, _ => for row in (0..height).step_by(LANES) {
        for (b, acc) in b.chunks(DEPTH).zip(acc.chunks_mut(height)) {
            let mut tile = [0.0; LANES];
            for (b, line) in b.iter().zip(a.chunks_exact(height + PADDING)) {
                for (sum, a) in tile.iter_mut().zip(&line[row..row + LANES]) {
                    *sum += a * b;
                }
            }
            acc[row..].iter_mut().zip(tile).for_each(|(sum, part)| *sum += part);
        }
    });
}

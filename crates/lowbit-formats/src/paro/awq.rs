//! Between blocks of `int4` or `int5` and AWQ's arrays, whose rows are inputs or groups and whose columns are outputs.
//!
//! The arrays are the scales, and then the codes and the zero points of each plane.

use half::f16;
use rayon::prelude::*;

use super::GROUP;
use crate::codec::zero_point::{read_codes, write_codes};
use crate::error::{Error, Result, ensure};
use crate::{Format, TensorData};

/// Some bits of every output's code or zero point.
struct Plane {
    width: usize,
    /// Their place in the code.
    shift: usize,
    /// An output's first bit in a row.
    place: fn(usize) -> usize,
}

/// From its lowest nibble up, a word has the outputs 0, 2, 4, 6, 1, 3, 5 and 7. Fifth bits are in their own order.
const PLANES: [Plane; 2] = [
    Plane { width: 4, shift: 0, place: |n| n / 8 * 32 + n % 8 / 2 * 4 + n % 2 * 16 },
    Plane { width: 1, shift: 4, place: |n| n },
];

impl Plane {
    fn row_bytes(&self, outputs: usize) -> usize {
        outputs * self.width / 8
    }

    /// Moves an output's bits between a row and a code.
    fn get(&self, row: &[u8], bit: usize) -> u8 {
        (row[bit / 8] >> (bit % 8) & ((1 << self.width) - 1)) << self.shift
    }

    fn put(&self, row: &mut [u8], bit: usize, code: u8) {
        row[bit / 8] |= (code >> self.shift & ((1 << self.width) - 1)) << (bit % 8);
    }
}

/// The arrays have the sizes that the shape implies.
pub(super) fn join(format: Format, [n, k]: [usize; 2], arrays: &[&[u8]]) -> Result<Vec<u8>> {
    let scales = arrays[0].as_chunks::<2>().0;
    let size = format.block_bytes();
    let groups = k / GROUP;
    if let Some(at) = scales.iter().position(|&scale| !f16::from_le_bytes(scale).is_finite()) {
        return Err(Error::Invalid(format!("scale {at} is not finite")));
    }
    let mut blocks = vec![0; n * groups * size];
    // The rows of a task are neighbouring outputs, so a group's part of the arrays stays in the cache for them all.
    const RUN: usize = 64;
    blocks.par_chunks_mut((RUN * groups * size).max(1)).enumerate().for_each(|(task, rows)| {
        for group in 0..groups {
            for (output, row) in (task * RUN..).zip(rows.chunks_mut(groups * size)) {
                let block = &mut row[group * size..][..size];
                let mut codes = [0; GROUP];
                block[..2].copy_from_slice(&scales[group * n + output]);
                for (plane, pair) in PLANES.iter().zip(arrays[1..].chunks(2)) {
                    let len = plane.row_bytes(n);
                    let bit = (plane.place)(output);
                    let inputs = pair[0][group * GROUP * len..].chunks(len);
                    codes.iter_mut().zip(inputs).for_each(|(code, input)| *code |= plane.get(input, bit) as i8);
                    block[2] |= plane.get(&pair[1][group * len..], bit);
                }
                write_codes(&codes, block);
            }
        }
    });
    Ok(blocks)
}

/// The weight is a matrix whose outputs fill whole words.
pub(super) fn split(weight: TensorData) -> Result<Vec<Vec<u8>>> {
    let n = weight.shape()[0];
    let k = weight.shape()[1];
    let size = weight.format().block_bytes();
    let groups = k / GROUP;
    let planes = if weight.format() == Format::Int5 { &PLANES[..] } else { &PLANES[..1] };
    let block = |output: usize, group: usize| &weight.bytes()[(output * groups + group) * size..][..size];
    let levels = 8 << planes.len();
    let fits = weight.bytes().chunks(size).all(|block| block[2] < levels);
    ensure!(fits, "{weight:?} has a zero point outside its {levels} codes");

    let mut arrays = vec![(0..groups * n).flat_map(|at| &block(at % n, at / n)[..2]).copied().collect()];
    for plane in planes {
        let len = plane.row_bytes(n);
        let (mut inputs, mut zeros) = (vec![0; k * len], vec![0; groups * len]);
        let parts = inputs.par_chunks_mut((GROUP * len).max(1)).zip(zeros.par_chunks_mut(len.max(1)));
        parts.enumerate().for_each(|(group, (inputs, zeros))| {
            for output in 0..n {
                let block = block(output, group);
                let bit = (plane.place)(output);
                let mut codes = [0; GROUP];
                read_codes(block, &mut codes);
                inputs.chunks_mut(len).zip(codes).for_each(|(input, code)| plane.put(input, bit, code as u8));
                plane.put(zeros, bit, block[2]);
            }
        });
        arrays.extend([inputs, zeros]);
    }
    Ok(arrays)
}

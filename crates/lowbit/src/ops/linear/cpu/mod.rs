//! The product on the CPU.
//!
//! One loop serves every M. It decodes 32 columns of a panel of 32 rows into registers and runs up to 64 tokens past
//! them, with their sums in the first-level cache. For one token that is a single pass through the weight's memory;
//! for many, decoding costs next to nothing. Each sum is taken by one thread in the order of the columns, so a result
//! depends neither on the threads nor on the other tokens.

#[cfg(feature = "diagnostics")]
pub(super) mod cases;
mod int8;
mod native;
mod panel;
mod source;

use std::ops::Range;

pub(crate) use panel::Sums;
use panel::{Arithmetic, Kernel, Tokens};
use source::{Batch, Form, adopt};
pub(crate) use source::{Source, encode, encoded_bytes};

use super::Operands;
use crate::Result;
use crate::cpu::{Cpu, Reader, Writer};
use crate::weight::cpu::decoders::GROUP;
use crate::weight::cpu::{PANEL, Packed};

/// Tokens that are encoded at a time, which bounds the scratch memory.
pub(crate) const BATCH: usize = 256;
/// Tokens that pass a decoded group.
const TILE: usize = 64;
/// The fewest products that are worth a task.
const LEAST_PRODUCTS: usize = 1 << 15;

pub(super) fn run(cpu: &Cpu, weight: &Packed, Operands { x, mut y, bias, int8, .. }: Operands) -> Result<()> {
    let (tokens, to) = (y.shape()[0], [y.strides()[0], y.strides()[1]]);
    let (x, y, bias) = (Source::new(&x), Writer::new(&mut y), bias.map(|bias| (Reader::new(&bias), bias.strides()[0])));
    let write = |first_token: usize, row: usize, sums: &mut [Sums]| {
        let len = PANEL.min(weight.rows - row);
        if let Some((bias, stride)) = bias {
            let mut values = [0.0; PANEL];
            bias.read(row * stride, stride, &mut values[..len]);
            sums.iter_mut().for_each(|sums| sums.0.iter_mut().zip(values).for_each(|(sum, bias)| *sum += bias));
        }
        for (token, sums) in (first_token..).zip(sums) {
            // SAFETY: a product hands over each token's sums for each row once.
            unsafe { y.write(token * to[0] + row * to[1], to[1], &sums.0[..len]) };
        }
    };
    Product { weight, rows: 0..weight.rows, x, tokens, row_of: &|token| token, write: &write }.run(cpu, int8)
}

/// Some rows of a weight times tokens that may lie anywhere.
pub(crate) struct Product<'a> {
    pub weight: &'a Packed,
    /// They start with a panel.
    pub rows: Range<usize>,
    pub x: Source<'a>,
    pub tokens: usize,
    /// A token's row of `x`.
    pub row_of: &'a (dyn Fn(usize) -> usize + Sync),
    /// Takes the sums of the tokens from the given one on, for the panel that starts at the given one of `rows`.
    pub write: &'a (dyn Fn(usize, usize, &mut [Sums]) + Sync),
}

impl Product<'_> {
    pub fn run(&self, cpu: &Cpu, int8: bool) -> Result<()> {
        let format = self.weight.format;
        match self.x.0 {
            Form::Encoded(rows) => self.with(cpu, Kernel::of(format), |batch| adopt(cpu, rows, batch)),
            Form::Floats(x) if format.is_dense() => self.with(cpu, native::dense(format), |batch| x.fill(cpu, batch)),
            Form::Floats(x) if int8 => self.with::<int8::Int8>(cpu, Kernel::of(format), |batch| x.fill(cpu, batch)),
            Form::Floats(x) => self.with::<native::Native>(cpu, Kernel::of(format), |batch| x.fill(cpu, batch)),
        }
    }

    fn with<A: Arithmetic>(&self, cpu: &Cpu, kernel: Kernel<A>, fill: impl Fn(Batch<A>)) -> Result<()> {
        let Self { weight, write, row_of, .. } = *self;
        let (isa, base, panels) = (cpu.isa, self.rows.start / PANEL, self.rows.len().div_ceil(PANEL));
        for first in (0..self.tokens).step_by(BATCH) {
            let count = BATCH.min(self.tokens - first);
            // An odd stride spreads a tile's groups over the sets of the cache.
            let stride = count | 1;
            let mut encoded = cpu.scratch::<A>(weight.columns.div_ceil(GROUP) * stride)?;
            fill(Batch { groups: &mut encoded, stride, tokens: first..first + count, row_of, zero: kernel.zero });

            let (encoded, tiles) = (&*encoded, count.div_ceil(TILE));
            let least = LEAST_PRODUCTS / (PANEL * weight.columns * count.min(TILE)).max(1);
            let share = cpu.share(panels, least);
            let shares = panels.div_ceil(share);
            cpu.run(tiles * shares, |task| {
                let (token, first_panel) = (task / shares * TILE, task % shares * share);
                let tokens = Tokens { encoded, stride, first: token };
                let sums = &mut [Sums::ZERO; TILE][..TILE.min(count - token)];
                for panel in first_panel..panels.min(first_panel + share) {
                    sums.fill(Sums::ZERO);
                    (kernel.multiply)(isa, weight, base + panel, tokens, sums);
                    write(first + token, panel * PANEL, sums);
                }
            });
        }
        Ok(())
    }
}

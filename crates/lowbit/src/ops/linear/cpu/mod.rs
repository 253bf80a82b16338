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

use std::ops::Range;

use int8::Int8;
use native::Native;
use panel::{Arithmetic, Kernel, Sums, Tokens};

use super::Operands;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, Reader, Writer};
use crate::weight::cpu::decoders::GROUP;
use crate::weight::cpu::{PANEL, Packed};
use crate::{Format, Result};

/// Tokens that are encoded at a time, which bounds the scratch memory.
const BATCH: usize = 256;
/// Tokens that pass a decoded group.
const TILE: usize = 64;
/// Groups of a token that are read at a time.
const RUN: usize = 4;
/// The least work that is worth a task: activations to encode, and products to sum.
const LEAST_VALUES: usize = 1 << 13;
const LEAST_PRODUCTS: usize = 1 << 15;

pub(super) fn run(cpu: &Cpu, weight: &Packed, Operands { x, mut y, bias, int8 }: Operands) -> Result<()> {
    let (tokens, from, to) = (x.shape()[0], [x.strides()[0], x.strides()[1]], [y.strides()[0], y.strides()[1]]);
    let (x, y, bias) = (Reader::new(&x), Writer::new(&mut y), bias.map(|bias| (Reader::new(&bias), bias.strides()[0])));
    let read = |token: usize, column: usize, out: &mut [f32]| x.read(token * from[0] + column * from[1], from[1], out);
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
    Product { weight, tokens, read: &read, write: &write }.run(cpu, int8)
}

/// A weight times tokens that may lie anywhere.
#[derive(Clone, Copy)]
struct Product<'a> {
    weight: &'a Packed,
    tokens: usize,
    /// Fetches a token's activations from a column on.
    read: &'a (dyn Fn(usize, usize, &mut [f32]) + Sync),
    /// Takes the sums of the tokens from the given one on, for the panel that starts at the given row.
    write: &'a (dyn Fn(usize, usize, &mut [Sums]) + Sync),
}

impl Product<'_> {
    fn run(self, cpu: &Cpu, int8: bool) -> Result<()> {
        match self.weight.format {
            Format::F32 | Format::F16 | Format::Bf16 => self.with::<Native>(cpu, native::dense(self.weight.format)),
            format if int8 => self.with::<Int8>(cpu, Kernel::of(format)),
            format => self.with::<Native>(cpu, Kernel::of(format)),
        }
    }

    fn with<A: Arithmetic>(self, cpu: &Cpu, kernel: Kernel<A>) -> Result<()> {
        let Self { weight, write, .. } = self;
        let (isa, panels) = (cpu.isa, weight.rows.div_ceil(PANEL));
        for first in (0..self.tokens).step_by(BATCH) {
            let count = BATCH.min(self.tokens - first);
            // An odd stride spreads a tile's groups over the sets of the cache.
            let stride = count | 1;
            let mut encoded = cpu.scratch::<A>(weight.columns.div_ceil(GROUP) * stride)?;
            self.encode(cpu, first..first + count, kernel.zero, &mut encoded, stride);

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
                    (kernel.multiply)(isa, weight, panel, tokens, sums);
                    write(first + token, panel * PANEL, sums);
                }
            });
        }
        Ok(())
    }

    /// Lays the tokens out group by group, `stride` apart. Columns past the last are zero.
    fn encode<A: Arithmetic>(self, cpu: &Cpu, tokens: Range<usize>, zero: i32, out: &mut [A], stride: usize) {
        let (isa, columns) = (cpu.isa, self.weight.columns);
        let share = cpu.share(columns.div_ceil(RUN * GROUP), LEAST_VALUES / (RUN * GROUP * tokens.len())) * RUN;
        cpu.run_chunks(out, share * stride, |task, out| {
            let mut values = [[0.0; GROUP]; RUN];
            for (start, out) in (task * share * GROUP..).step_by(RUN * GROUP).zip(out.chunks_mut(RUN * stride)) {
                let len = (RUN * GROUP).min(columns - start);
                values.as_flattened_mut()[len..].fill(0.0);
                with_simd!(isa, _ => for (place, token) in tokens.clone().enumerate() {
                    (self.read)(token, start, &mut values.as_flattened_mut()[..len]);
                    for (group, values) in values[..len.div_ceil(GROUP)].iter().enumerate() {
                        out[group * stride + place] = A::encode(values, zero);
                    }
                });
            }
        });
    }
}

//! The matmul on the CPU.
//!
//! One loop serves every M. It decodes 32 columns of a panel of 32 rows and multiplies up to 64 tokens by them, with their
//! accumulators in the L1 cache. In a GEMM, decoding then costs next to nothing. A GEMV is memory-bound, and a core reads
//! faster from several places at once, so it takes two panels in step. Each output is accumulated by one thread in the
//! order of the columns, so a result depends neither on the threads nor on the other tokens.

mod int8;
mod native;
mod panel;
mod source;

use std::ops::Range;

use arrayvec::ArrayVec;
pub(crate) use panel::Accumulators;
use panel::{Arithmetic, Kernel, Walk};
use source::{Form, adopt};
pub(crate) use source::{Source, encode, encoded_bytes};

use super::Operands;
use crate::Result;
use crate::cpu::simd::{Isa, with_simd};
use crate::cpu::{Cpu, Reader, Writer, part};
use crate::weight::cpu::decoders::GROUP;
use crate::weight::cpu::{PANEL, Packed};

/// Tokens that are encoded at a time, which bounds the scratch memory.
const BATCH: usize = 256;
/// Tokens that pass a decoded group.
pub(crate) const TILE: usize = 64;
/// The most tokens that are bound by memory, and the panels that they take in step.
const MAX_GEMV_TOKENS: usize = 2;
const STREAMS: usize = 2;
/// The fewest multiply-accumulates (MACs) that are worth a task.
const MIN_TASK_MACS: usize = 1 << 15;
/// Each task starts its streams cold. So with few tokens a thread has one, unless each can have this many MACs.
const MIN_STREAMED_MACS: usize = 1 << 20;
const MAX_STREAMED_TASKS: usize = 8;
/// With many tokens a thread has several, so that the others can take over from one that is held up.
const TASKS_PER_THREAD: usize = 16;

pub(super) fn run(cpu: &Cpu, weight: &Packed, operands: Operands) -> Result<()> {
    let Operands { x, mut y, bias, gated, times_gate, gate, int8 } = operands;
    let isa = cpu.isa;
    let [tokens, n] = [y.shape()[0], y.shape()[1]];
    let [token_stride, row_stride] = [y.strides()[0], y.strides()[1]];
    let x = Source::new(&x);
    let y = Writer::new(&mut y);
    let bias = bias.map(|bias| (Reader::new(&bias), bias.strides()[0]));
    let write = |first_token: usize, row: usize, acc: &mut [Accumulators]| {
        let (row, len) = if gated { (row / 2, PANEL / 2) } else { (row, PANEL) };
        let len = len.min(n - row);
        if let Some((bias, stride)) = bias {
            let mut values = [0.0; PANEL];
            bias.read(row * stride, stride, &mut values[..len]);
            acc.iter_mut().for_each(|acc| acc.add(&values));
        }
        with_simd!(isa, _ => for (token, acc) in (first_token..).zip(acc) {
            let start = token * token_stride + row * row_stride;
            if gated {
                acc.gate(gate);
            } else if times_gate {
                let mut gates = [0.0; PANEL];
                // SAFETY: as below.
                unsafe { y.read(start, row_stride, &mut gates[..len]) };
                gate.apply(&mut gates, &acc.0);
                acc.0 = gates;
            }
            // SAFETY: a matmul hands over each token's accumulators for each row once.
            unsafe { y.write(start, row_stride, &acc.0[..len]) };
        });
    };
    for first in (0..tokens).step_by(BATCH) {
        let x_rows = first..tokens.min(first + BATCH);
        let tiles: ArrayVec<_, { BATCH / TILE }> = Tile::cut(0, x_rows.clone()).collect();
        let panels = weight.rows.div_ceil(PANEL);
        Matmul { weight, x, x_rows, tiles: &tiles, panels, row_of: &|token| token, write: &write }.run(cpu, int8)?;
    }
    Ok(())
}

/// Tokens that meet the same rows of a weight.
pub(crate) struct Tile {
    first_panel: usize,
    tokens: Range<usize>,
}

impl Tile {
    /// Tiles of nearly equal size.
    pub fn cut(first_panel: usize, tokens: Range<usize>) -> impl Iterator<Item = Self> {
        let count = tokens.len().div_ceil(TILE);
        (0..count).map(move |index| Self { first_panel, tokens: part(&tokens, count, index) })
    }
}

/// Tiles of tokens that may lie anywhere, each times its own rows of a weight.
pub(crate) struct Matmul<'a> {
    pub weight: &'a Packed,
    pub x: Source<'a>,
    /// The rows of `x` that the tokens are among.
    pub x_rows: Range<usize>,
    pub tiles: &'a [Tile],
    /// The panels that each tile meets.
    pub panels: usize,
    /// A token's row of `x`.
    pub row_of: &'a (dyn Fn(usize) -> usize + Sync),
    /// The epilogue. It takes the first token, the panel's first row, and the accumulators of the tokens from that one on.
    pub write: &'a (dyn Fn(usize, usize, &mut [Accumulators]) + Sync),
}

impl Matmul<'_> {
    pub fn run(&self, cpu: &Cpu, int8: bool) -> Result<()> {
        let format = self.weight.format;
        let first = self.x_rows.start;
        match self.x.0 {
            Form::Encoded(groups) => self.run_kernel(cpu, Kernel::of(format), |zero, out| {
                adopt(cpu, &groups[first * self.groups()..], zero, out)
            }),
            Form::Floats(x) if int8 => {
                self.run_kernel::<int8::Int8>(cpu, Kernel::of(format), |zero, out| x.encode(cpu, first, zero, out))
            }
            Form::Floats(x) => {
                let kernel = if format.has_integer_codes() { Kernel::of(format) } else { native::of_floats(format) };
                self.run_kernel(cpu, kernel, |zero, out| x.encode(cpu, first, zero, out))
            }
        }
    }

    fn groups(&self) -> usize {
        self.weight.columns.div_ceil(GROUP)
    }

    fn run_kernel<A: Arithmetic>(&self, cpu: &Cpu, kernel: Kernel<A>, encode: impl Fn(i32, &mut [A])) -> Result<()> {
        let mut encoded = cpu.scratch::<A>(self.x_rows.len() * self.groups())?;
        encode(kernel.zero, &mut encoded);

        let sizes = self.tiles.iter().map(|tile| tile.tokens.len());
        let is_gemv = sizes.clone().all(|size| size <= MAX_GEMV_TOKENS);
        let tokens = sizes.sum::<usize>();
        let macs = (self.panels * PANEL * self.weight.columns).saturating_mul(tokens);
        let per_thread = if is_gemv {
            (macs / cpu.threads() / MIN_STREAMED_MACS).clamp(1, MAX_STREAMED_TASKS)
        } else {
            TASKS_PER_THREAD
        };
        let isa = cpu.isa;
        let encoded = &*encoded;
        let walks = 0..self.tiles.len() * self.panels;
        let tasks = (per_thread * cpu.threads()).min(macs / MIN_TASK_MACS).max(1).min(walks.len());
        cpu.run(tasks, |task| match part(&walks, tasks, task) {
            own if is_gemv => self.walk::<A, STREAMS, MAX_GEMV_TOKENS>(isa, &kernel, encoded, own),
            own => self.walk::<A, 1, TILE>(isa, &kernel, encoded, own),
        });
        Ok(())
    }

    /// Takes some of the walks, which are numbered through the panels of each tile in turn, `N` at a time.
    fn walk<A: Arithmetic, const N: usize, const TOKENS: usize>(
        &self,
        isa: Isa,
        kernel: &Kernel<A>,
        encoded: &[A],
        own: Range<usize>,
    ) {
        let mut acc = [[Accumulators::ZERO; TOKENS]; N];
        let mut rows = [[&encoded[..0]; TOKENS]; N];
        let len = self.groups();
        for step in 0..own.len().div_ceil(N) {
            let numbers = (0..N).map_while(|stream| part(&own, N, stream).nth(step));
            let places: ArrayVec<_, N> = numbers.map(|n| (&self.tiles[n / self.panels], n % self.panels)).collect();
            let mut walks = ArrayVec::<_, N>::new();
            for ((&(tile, panel), acc), rows) in places.iter().zip(&mut acc).zip(&mut rows) {
                let acc = &mut acc[..tile.tokens.len()];
                let rows = &mut rows[..tile.tokens.len()];
                if step == 0 || panel == 0 {
                    let row = |token| &encoded[((self.row_of)(token) - self.x_rows.start) * len..][..len];
                    rows.iter_mut().zip(tile.tokens.clone()).for_each(|(out, token)| *out = row(token));
                }
                acc.fill(Accumulators::ZERO);
                walks.push(Walk { panel: self.weight.panel(tile.first_panel + panel), tokens: rows, acc });
            }
            (kernel.multiply)(isa, self.weight, &mut walks);
            for ((tile, panel), walk) in places.into_iter().zip(walks) {
                (self.write)(tile.tokens.start, panel * PANEL, walk.acc);
            }
        }
    }
}

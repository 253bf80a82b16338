//! Where a product finds its activations, and how they are laid out for it.

use std::ops::Range;

use super::int8::Int8;
use super::panel::Arithmetic;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, Reader};
use crate::weight::cpu::decoders::GROUP;
use crate::{Input, Result, View, ViewMut};

/// Groups of a token that are read at a time.
const RUN: usize = 4;
/// The fewest activations that are worth a task.
const LEAST_VALUES: usize = 1 << 13;

/// A matrix of activations.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a>(pub(super) Form<'a>);

#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    Floats(Floats<'a>),
    /// The groups of each row in turn.
    Encoded(&'a [Int8]),
}

#[derive(Clone, Copy)]
pub(super) struct Floats<'a> {
    reader: Reader<'a>,
    strides: [usize; 2],
    columns: usize,
}

/// Tokens laid out group by group.
pub(super) struct Batch<'a, A> {
    pub groups: &'a mut [A],
    /// From one group to the next.
    pub stride: usize,
    pub tokens: Range<usize>,
    /// A token's row of the source.
    pub row_of: &'a (dyn Fn(usize) -> usize + Sync),
    /// The weight's [`Decoder::ZERO`](crate::weight::cpu::decoders::Decoder::ZERO).
    pub zero: i32,
}

impl<'a> Source<'a> {
    pub fn new(x: &Input<'a>) -> Self {
        Self(match x.is_encoded() {
            true => Form::Encoded(bytemuck::cast_slice(x.view.host::<u32>())),
            false => Form::Floats(Floats::new(&x.view)),
        })
    }
}

impl<'a> Floats<'a> {
    fn new(x: &View<'a>) -> Self {
        Self { reader: Reader::new(x), strides: [x.strides()[0], x.strides()[1]], columns: x.shape()[1] }
    }

    /// Encodes up to `RUN` groups of a row, from column `start` on. Columns past the last are zero.
    #[inline(always)]
    fn encode<'b, A: Arithmetic>(self, row: usize, start: usize, zero: i32, out: impl Iterator<Item = &'b mut A>) {
        let (mut values, [row_stride, stride]) = ([[0.0; GROUP]; RUN], self.strides);
        let len = (RUN * GROUP).min(self.columns - start);
        self.reader.read(row * row_stride + start * stride, stride, &mut values.as_flattened_mut()[..len]);
        for (values, out) in values.iter().zip(out) {
            *out = A::encode(values, zero);
        }
    }

    pub fn fill<A: Arithmetic>(self, cpu: &Cpu, Batch { groups, stride, tokens, row_of, zero }: Batch<A>) {
        let runs = self.columns.div_ceil(RUN * GROUP);
        let (isa, share) = (cpu.isa, cpu.share(runs, LEAST_VALUES / (RUN * GROUP * tokens.len())) * RUN);
        cpu.run_chunks(groups, share * stride, |task, out| {
            for (start, out) in (task * share * GROUP..).step_by(RUN * GROUP).zip(out.chunks_mut(RUN * stride)) {
                with_simd!(isa, _ => for (place, token) in tokens.clone().enumerate() {
                    self.encode(row_of(token), start, zero, out[place..].iter_mut().step_by(stride));
                });
            }
        });
    }
}

/// Fills a batch from rows that are encoded already.
pub(super) fn adopt(cpu: &Cpu, rows: &[Int8], Batch { groups, stride, tokens, row_of, zero }: Batch<Int8>) {
    let len = groups.len() / stride;
    let share = cpu.share(len, LEAST_VALUES / (GROUP * tokens.len()));
    cpu.run_chunks(groups, share * stride, |task, out| {
        for (group, out) in (task * share..).zip(out.chunks_mut(stride)) {
            tokens.clone().zip(out).for_each(|(token, out)| *out = rows[row_of(token) * len + group].against(zero));
        }
    });
}

/// The size of an encoded row.
pub(crate) fn encoded_bytes(columns: usize) -> usize {
    columns.div_ceil(GROUP) * size_of::<Int8>()
}

/// Encodes the matrix `x`, which is not empty, into contiguous `words`.
pub(crate) fn encode(cpu: &Cpu, x: View, mut words: ViewMut) -> Result<()> {
    let (isa, floats, len) = (cpu.isa, Floats::new(&x), x.shape()[1].div_ceil(GROUP));
    let share = cpu.share(x.shape()[0], LEAST_VALUES / floats.columns);
    cpu.run_chunks(bytemuck::cast_slice_mut::<u32, Int8>(words.host()), share * len, |task, rows| {
        for (row, out) in (task * share..).zip(rows.chunks_mut(len)) {
            with_simd!(isa, _ => for (run, out) in out.chunks_mut(RUN).enumerate() {
                floats.encode(row, run * RUN * GROUP, 0, out.iter_mut());
            });
        }
    });
    Ok(())
}

//! Where a matmul finds its activations, and their encoding for it.

use super::int8::Int8;
use super::panel::Arithmetic;
use crate::cpu::simd::with_simd;
use crate::cpu::{Cpu, Reader};
use crate::weight::cpu::decoders::GROUP;
use crate::{Input, Result, View, ViewMut};

/// Groups of a token that are read at a time.
const RUN: usize = 8;
/// The fewest activations that are worth a task.
const MIN_TASK_VALUES: usize = 1 << 12;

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

impl<'a> Source<'a> {
    pub fn new(x: &Input<'a>) -> Self {
        if x.is_encoded() {
            Self(Form::Encoded(bytemuck::cast_slice(x.view.host::<u32>())))
        } else {
            Self(Form::Floats(Floats::new(&x.view)))
        }
    }
}

impl<'a> Floats<'a> {
    fn new(x: &View<'a>) -> Self {
        Self { reader: Reader::new(x), strides: [x.strides()[0], x.strides()[1]], columns: x.shape()[1] }
    }

    /// Fills `out` with the groups of each row in turn, from row `first` on. Columns past the last are zero.
    pub fn encode<A: Arithmetic>(self, cpu: &Cpu, first: usize, zero: i32, out: &mut [A]) {
        let isa = cpu.isa;
        let len = self.columns.div_ceil(GROUP).max(1);
        let [row_stride, stride] = self.strides;
        let share = cpu.share(out.len() / len, MIN_TASK_VALUES / (len * GROUP));
        cpu.run_chunks(out, share * len, |task, rows| {
            let mut values = [[0.0; GROUP]; RUN];
            with_simd!(isa, _ => for (row, out) in (first + task * share..).zip(rows.chunks_mut(len)) {
                for (start, out) in (0..).step_by(RUN * GROUP).zip(out.chunks_mut(RUN)) {
                    let whole = values[..out.len()].as_flattened_mut();
                    let (present, past) = whole.split_at_mut(whole.len().min(self.columns - start));
                    self.reader.read(row * row_stride + start * stride, stride, present);
                    past.fill(0.0);
                    for (values, out) in values.iter().zip(out) {
                        *out = A::encode(values, zero);
                    }
                }
            });
        });
    }
}

/// Copies groups that are encoded already, for a weight with this zero.
pub(super) fn adopt(cpu: &Cpu, groups: &[Int8], zero: i32, out: &mut [Int8]) {
    let share = cpu.share(out.len(), MIN_TASK_VALUES);
    cpu.run_chunks(out, share, |task, out| {
        out.iter_mut().zip(&groups[task * share..]).for_each(|(out, group)| *out = group.against(zero));
    });
}

/// The size of an encoded row.
pub(crate) fn encoded_bytes(columns: usize) -> usize {
    columns.div_ceil(GROUP) * size_of::<Int8>()
}

/// Encodes the matrix `x`, which is not empty, into contiguous `words`.
pub(crate) fn encode(cpu: &Cpu, x: View, mut words: ViewMut) -> Result<()> {
    Floats::new(&x).encode(cpu, 0, 0, bytemuck::cast_slice_mut::<u32, Int8>(words.host()));
    Ok(())
}

//! Stretches of a view's last dimension, as f32.

use super::{Reader, Writer};
use crate::{View, ViewMut};

/// Independent sums, so that the compiler can keep them in vectors.
const LANES: usize = 16;
/// The fewest values that are worth a task, where each takes a few instructions.
pub(crate) const MIN_TASK_VALUES: usize = 1 << 13;

/// The offset of the element `at`, and the step to the next one in its row.
#[inline(always)]
pub(crate) fn locate(strides: &[usize], at: &[usize]) -> (usize, usize) {
    (at.iter().zip(strides).map(|(index, stride)| index * stride).sum(), strides[at.len() - 1])
}

/// Fills `values` from the element `at` onwards.
pub(crate) fn load(view: &View, at: &[usize], values: &mut [f32]) {
    let (start, step) = locate(view.strides(), at);
    Reader::new(view).read(start, step, values);
}

/// Rounds `values` into the view, from the element `at` onwards.
pub(crate) fn store(view: &mut ViewMut, at: &[usize], values: &[f32]) {
    let (start, step) = locate(view.strides(), at);
    // SAFETY: no other thread has this writer.
    unsafe { Writer::new(view).write(start, step, values) }
}

/// A view of `RANK` dimensions, for the tasks of an op to read.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, const RANK: usize> {
    reader: Reader<'a>,
    pub strides: [usize; RANK],
}

/// The same, to write.
pub(crate) struct RowsMut<'a, const RANK: usize> {
    writer: Writer<'a>,
    strides: [usize; RANK],
}

impl<'a, const RANK: usize> Rows<'a, RANK> {
    pub fn new(view: View<'a>) -> Self {
        Self { reader: Reader::new(&view), strides: view.strides().try_into().expect("the op has checked the rank") }
    }

    pub fn load(&self, at: [usize; RANK], values: &mut [f32]) {
        let (start, step) = locate(&self.strides, &at);
        self.reader.read(start, step, values);
    }

    /// The memory from the element `at` to the end of the view, if rows are contiguous f32.
    pub fn in_place(&self, at: [usize; RANK]) -> Option<&'a [f32]> {
        let (start, step) = locate(&self.strides, &at);
        self.reader.as_f32().filter(|_| step == 1).map(|elements| &elements[start..])
    }

    /// As many values as `room` holds, from the element `at` onwards. They are copied to it only if they must be.
    pub fn get<'b>(&'b self, at: [usize; RANK], room: &'b mut [f32]) -> &'b [f32] {
        if let Some(values) = self.in_place(at) {
            return &values[..room.len()];
        }
        self.load(at, room);
        room
    }
}

impl<'a, const RANK: usize> RowsMut<'a, RANK> {
    pub fn new(view: &'a mut ViewMut) -> Self {
        Self { strides: view.strides().try_into().expect("the op has checked the rank"), writer: Writer::new(view) }
    }

    /// Loads from `input`, or for an op that runs in place from this view.
    ///
    /// # Safety
    /// No other thread may write those elements meanwhile.
    pub unsafe fn load_input(&self, input: &Option<Rows<RANK>>, at: [usize; RANK], values: &mut [f32]) {
        let (start, step) = locate(&self.strides, &at);
        match input {
            Some(input) => input.load(at, values),
            // SAFETY: the caller's promise.
            None => unsafe { self.writer.read(start, step, values) },
        }
    }

    /// # Safety
    /// No other thread may touch those elements meanwhile.
    pub unsafe fn store(&self, at: [usize; RANK], values: &[f32]) {
        let (start, step) = locate(&self.strides, &at);
        // SAFETY: the caller's promise.
        unsafe { self.writer.write(start, step, values) }
    }
}

/// The sum of `term` over the pairs of two slices of one length, in a fixed order.
#[inline(always)]
pub(crate) fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|i| sums[i] += term(a[i], b[i]));
    }
    let quarters: [f32; 4] = std::array::from_fn(|i| (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]));
    quarters.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b))).sum()
}

/// The sum of `term` over a row. Stretches are added in f64, so that the error does not grow with the row's length.
#[inline(always)]
pub(crate) fn sum_row(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut total = 0.0;
    for stretch in row.chunks(MIN_TASK_VALUES) {
        total += f64::from(sum_pairs(stretch, stretch, |x, _| term(x)));
    }
    total as f32
}

/// The largest of `least` and the values that are numbers.
#[inline(always)]
pub(crate) fn peak(values: &[f32], least: f32) -> f32 {
    values.iter().fold(least, |peak, &value| peak.max(value))
}

//! Operands that lie inside a larger tensor, so that an access outside them shows.

use super::round_all;
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

const GUARD: usize = 256;

/// How an operand lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// Contiguous and aligned.
    Plain,
    /// With a gap after each row that keeps it aligned.
    Padded,
    /// With an odd offset and an odd gap after each row.
    Odd,
    /// With its first and last dimensions swapped.
    Transposed,
    /// With any offset, and any gap after each row.
    Spaced { offset: usize, gap: usize },
}

impl Placement {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Padded, Self::Odd, Self::Transposed];
}

pub(crate) struct Fenced {
    pub(super) tensor: Tensor,
    window: Window,
    fence: f32,
}

/// Where the operand is in the flat tensor: `outer` with its rows cut to `row`.
struct Window {
    start: usize,
    outer: Vec<usize>,
    row: usize,
    transposed: bool,
}

macro_rules! through {
    ($window:expr, $flat:expr) => {{
        let Window { start, outer, row, transposed } = $window;
        let last = outer.len() - 1;
        ($flat.narrow(0, *start..start + outer.iter().product::<usize>()))
            .and_then(|view| {
                view.reshape(outer)?.narrow(last, 0..*row)?.transpose(last, if *transposed { 0 } else { last })
            })
            .expect("the window is inside the tensor")
    }};
}

impl Fenced {
    pub(super) fn new(
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        placement: Placement,
        values: &[f32],
        fence: f32,
    ) -> Result<Self> {
        let mut outer = shape.to_vec();
        let last = shape.len() - 1;
        let transposed = placement == Placement::Transposed;
        let block = dtype.block_len();
        outer[last] /= block;
        if transposed {
            outer.swap(0, last);
        }
        let row = outer[last];
        outer[last] = match placement {
            Placement::Plain | Placement::Transposed => row,
            Placement::Padded => row.next_multiple_of(8) + 24,
            Placement::Odd => (row + 2) | 1,
            Placement::Spaced { gap, .. } => row + gap,
        };
        let start = match placement {
            Placement::Odd => GUARD + 1,
            Placement::Spaced { offset, .. } => GUARD + offset,
            _ => GUARD,
        };
        let len = start + outer.iter().product::<usize>() + GUARD;
        let window = Window { start, outer, row, transposed };
        let mut flat = vec![fence; len * block];
        let layout = through!(&window, View::from_slice(&flat[..len], [len])?).layout;
        assert_eq!(values.len(), layout.count() * block);
        let places = layout.runs().flat_map(|run| run.start * block..run.end * block);
        places.zip(values).for_each(|(at, &value)| flat[at] = value);
        let fence = round_all(dtype, &vec![fence; block])[0];
        Ok(Self { tensor: Tensor::from_f32(stream, dtype, &flat, [len])?, window, fence })
    }

    pub fn view(&self) -> View<'_> {
        through!(&self.window, self.tensor.view())
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        through!(&self.window, self.tensor.view_mut())
    }

    /// The elements, and whether everything around them is as it was.
    pub(super) fn read(&self, stream: &Stream) -> Result<(Vec<f32>, bool)> {
        let mut flat = self.tensor.view().to_f32_vec(stream)?;
        let layout = self.view().layout;
        let block = self.tensor.dtype().block_len();
        let places = layout.runs().flat_map(|run| run.start * block..run.end * block);
        let values = Vec::from_iter(places.map(|at| std::mem::replace(&mut flat[at], self.fence)));
        Ok((values, flat.iter().all(|&value| value == self.fence)))
    }
}

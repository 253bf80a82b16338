//! Operands whose last row starts 2³¹ elements after their first.

use super::{Case, Needs, Placement, Trial, bound};
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

const STRIDE: usize = 131_072;

/// [`ROWS`](Self::ROWS) rows of bf16, of which all but the last are zeros.
pub(crate) struct Far {
    tensor: Tensor,
    len: usize,
}

impl Far {
    pub const ROWS: usize = 16_385;

    pub fn new(stream: &Stream, last: &[f32]) -> Result<Self> {
        let mut far = Self { tensor: Tensor::zeros(stream, DType::Bf16, [Self::ROWS, STRIDE])?, len: last.len() };
        far.view_mut()?.select(0, Self::ROWS - 1)?.copy_from_f32(stream, last)?;
        Ok(far)
    }

    pub fn view(&self) -> Result<View<'_>> {
        self.tensor.view().narrow(1, 0..self.len)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.tensor.view_mut().narrow(1, 0..self.len)
    }

    pub fn last(&self, stream: &Stream) -> Result<Vec<f32>> {
        self.view()?.select(0, Self::ROWS - 1)?.to_f32_vec(stream)
    }
}

/// An op's case for such operands.
pub(crate) fn far(op: &str, body: fn(&mut Trial) -> Result<()>) -> Case {
    Case::new(format!("{op}/edge/offsets-past-32-bits"), body).needs(Needs::Hardware)
}

impl Trial<'_> {
    /// Holds the last far row against that row run alone.
    ///
    /// `call` maps each row of a bf16 matrix to one of another. `lens` are the lengths of those rows.
    pub fn far_as_alone(&mut self, lens: [usize; 2], call: &dyn Fn(View, ViewMut) -> Result<()>) -> Result<()> {
        let (last, row) = self.gaussian(DType::Bf16, &[1, lens[0]], Placement::Plain)?;
        let alone = self.twice((DType::Bf16, &[1, lens[1]], Placement::Plain), |out| call(row.view(), out))?;
        let x = Far::new(self.stream, &last)?;
        let mut out = Far::new(self.stream, &vec![f32::NAN; lens[1]])?;
        call(x.view()?, out.view_mut()?)?;
        self.close(&out.last(self.stream)?, &Vec::from_iter(alone.into_iter().map(f64::from)), bound(&[DType::Bf16]));
        Ok(())
    }
}

//! Large random operands for benchmarks.

use crate::testing::Random;
use crate::{DType, Result, Stream, Tensor, copy};

/// A prime, so that no shape's rows are alike.
const PERIOD: usize = 65_521;

/// A tensor of Gaussian values that repeat, so that a large one is quick to make and to look up.
pub(crate) struct Noise {
    pub tensor: Tensor,
    pub values: Period,
}

pub(crate) struct Period(Vec<f32>);

impl Period {
    /// The element with this row-major index.
    pub fn at(&self, index: usize) -> f64 {
        self.0[index % PERIOD].into()
    }
}

impl Noise {
    pub fn new(stream: &Stream, name: &str, dtype: DType, shape: &[usize]) -> Result<Self> {
        let values = Random::named(name).gaussian(PERIOD, dtype);
        let count = shape.iter().product();
        let period = Tensor::from_slice(stream, &values, [PERIOD])?;
        let mut tensor = Tensor::zeros(stream, dtype, shape)?;
        let whole = [count / PERIOD, PERIOD];
        let mut flat = tensor.view_mut().reshape([count])?;
        let end = count - count % PERIOD;
        copy(stream, period.view().broadcast(whole)?, flat.view_mut().narrow(0, 0..end)?.reshape(whole)?)?;
        copy(stream, period.view().narrow(0, 0..count - end)?, flat.narrow(0, end..count)?)?;
        Ok(Self { tensor, values: Period(values) })
    }
}

//! What the benchmarks of the general tensor ops share.

use crate::testing::Random;
use crate::tools::bench::{Measurement, Report, sampled_rows_error};
use crate::{Activations, DType, DeviceKind, Format, Result, Stream, Tensor, View, copy};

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
        let (values, count) = (Random::named(name).gaussian(PERIOD, dtype), shape.iter().product());
        let period = Tensor::from_slice(stream, &values, [PERIOD])?;
        let (mut tensor, whole) = (Tensor::zeros(stream, dtype, shape)?, [count / PERIOD, PERIOD]);
        let (mut flat, end) = (tensor.view_mut().reshape([count])?, count - count % PERIOD);
        copy(stream, period.view().broadcast(whole)?, flat.view_mut().narrow(0, 0..end)?.reshape(whole)?)?;
        copy(stream, period.view().narrow(0, 0..count - end)?, flat.narrow(0, end..count)?)?;
        Ok(Self { tensor, values: Period(values) })
    }
}

/// One size for the CPU and another for a GPU.
pub(crate) fn by_device<T>(stream: &Stream, cpu: T, gpu: T) -> T {
    if stream.device().kind() == DeviceKind::Cpu { cpu } else { gpu }
}

/// A timed case, before it is checked.
pub(crate) struct Timed {
    pub op: &'static str,
    pub dtype: DType,
    pub shape: [usize; 3],
    pub seconds: f64,
    /// Of the type `dtype`, that a call must move.
    pub elements: usize,
    pub operations: usize,
}

impl Timed {
    /// Holds the matrix `out` against a reference for its elements, reports the case, and says whether to go on.
    pub fn report(
        self,
        (stream, report): (&Stream, Report),
        out: View,
        reference: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<bool> {
        Ok(report(self.check(stream, out, reference)?).is_continue())
    }

    pub fn check(
        self,
        stream: &Stream,
        out: View,
        reference: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<Measurement> {
        let Self { op, dtype, shape, seconds, elements, operations } = self;
        let columns = out.shape()[1].min(256);
        let row = |row| (0..columns).map(|column| reference(row, column)).collect();
        let error = sampled_rows_error(stream, out.narrow(1, 0..columns)?, row)?;
        let (format, activations) = (dtype.name().parse::<Format>()?, Activations::Native);
        let (bytes, operations) = ((elements * dtype.size()) as f64, operations as f64);
        Ok(Measurement { op, format, activations, shape, tiling: None, seconds, error, bytes, operations })
    }
}

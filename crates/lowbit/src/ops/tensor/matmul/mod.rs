//! Matmuls of dense matrices.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod library;

use library::{Algorithm, Translation};

use super::gemm::{Epilogue, Gemm, require_operands};
use crate::error::require;
use crate::kernel::elements::walk::{Walk, dims};
use crate::kernel::tunings::Tunings;
use crate::stream::Queue;
use crate::{Result, Stream, Unary, View, ViewMut};

const OP: &str = "matmul";

/// `out = a b + bias`, for batches of matrices with any strides. For a transposed operand, pass a transposed view.
///
/// ```
/// # use lowbit::{DType, Device, Matmul, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (a, mut out) = (Tensor::from_slice(&stream, &[3f32, 4.0], [1, 2])?, Tensor::zeros(&stream, DType::F32, [1, 1])?);
/// Matmul::new().run(&stream, &a, a.view().transpose(0, 1)?, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [25.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Matmul<'a> {
    epilogue: Epilogue<'a>,
}

impl<'a> Matmul<'a> {
    /// With no bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds this vector, of any type of number, to each row.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { epilogue: Epilogue { bias: Some(bias.into()), ..self.epilogue } }
    }

    /// Ends with a ReLU.
    pub fn relu(self) -> Self {
        Self { epilogue: Epilogue { relu: true, ..self.epilogue } }
    }

    /// `a` is `[…, M, K]`, `b` is `[…, K, N]` and `out` is `[…, M, N]`, to whose leading dimensions theirs broadcast.
    ///
    /// `a` and `b` are both f64, f32, f16 or bf16. `out` has their type, or is f32 if they have 16 bits.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        a: impl Into<View<'b>>,
        b: impl Into<View<'b>>,
        out: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        self.run_by(stream, a.into(), b.into(), out.into(), None).map(drop)
    }

    /// Gives the algorithm that ran, which is the own kernel if the library lacks the wanted one.
    fn run_by<'b>(
        &self,
        stream: &Stream,
        a: View<'b>,
        b: View<'b>,
        out: ViewMut<'b>,
        wanted: Option<Algorithm>,
    ) -> Result<Algorithm> {
        let gemm = self.check(stream, a, b, out)?;
        if let (Queue::Gpu(queue), Some(translation)) = (&stream.queue, Translation::new(&gemm)) {
            let chosen = || Algorithm::choose(Tunings::of_process(), queue.gpu(), &translation.gemm);
            if let algorithm @ Algorithm::Library(rank) = wanted.unwrap_or_else(chosen)
                && translation.run(queue, &gemm, rank)?
            {
                if self.epilogue.relu {
                    Unary::Relu.run_in_place(stream, gemm.out)?;
                }
                return Ok(algorithm);
            }
        }
        gemm.run(stream).map(|()| Algorithm::Own)
    }

    fn check<'b>(&self, stream: &Stream, a: View<'b>, b: View<'b>, out: ViewMut<'b>) -> Result<Gemm<'b>>
    where
        'a: 'b,
    {
        require_operands(stream, OP, [("a", a), ("b", b), ("out", out.view())])?;
        let fitted = || {
            let (batch, &[m, n]) = out.shape().split_last_chunk()?;
            let &[rows, k] = a.shape().last_chunk()?;
            let stretch = |view: View<'b>, shape: [usize; 2]| view.broadcast([batch, &shape].concat()).ok();
            (rows == m && b.shape().last_chunk() == Some(&[k, n])).then_some([stretch(a, [m, k])?, stretch(b, [k, n])?])
        };
        let shapes = [a.shape(), b.shape(), out.shape()];
        require!(fitted().is_some(), Shape, OP, "{:?} times {:?} does not give {:?}", shapes[0], shapes[1], shapes[2]);
        let [a, b] = fitted().expect("just checked");
        let rank = out.shape().len() - 2;
        let m = a.shape()[rank];
        let k = b.shape()[rank];
        let n = b.shape()[rank + 1];
        let strides = [a.strides(), b.strides(), out.strides()];
        let [[a_row, a_k], [b_k, b_column], [out_row, out_column]] = strides.map(|of| [of[rank], of[rank + 1]]);
        let batches = dims(&out.shape()[..rank], strides).map(|(size, [a, b, out])| (size, [a, b, out, 0]));
        let mut batches = Walk::new(batches);
        let mut images = (m, [a_row, out_row]);

        // Matrices that follow one another and meet the same b are one matrix.
        let (count, [a_step, b_step, out_step, _]) = batches.dims()[0];
        if b_step == 0 && count > 1 && (m == 1 || [a_step, out_step] == [m * a_row, m * out_row]) {
            images = (count * m, if m == 1 { [a_step, out_step] } else { images.1 });
            batches = Walk::new(batches.dims()[1..].iter().rev().copied());
        }
        let columns = (n, [b_column, out_column, self.epilogue.bias_step(stream, OP, n)?]);
        Ok(Gemm { a, b, epilogue: self.epilogue, out, batches, images, axes: None, columns, channels: (k, [a_k, b_k]) })
    }
}

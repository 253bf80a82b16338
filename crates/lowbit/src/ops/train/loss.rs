//! The squared-error loss and its gradient, in one pass.

use lowbit_gpu::{In, Out, Template, kernel_args};

use super::require_scalar;
use crate::cpu::Cpu;
use crate::error::require;
use crate::kernel::elements::device::{DeviceWalk, Operand};
use crate::kernel::elements::host::{Elements, PIECE, TASK};
use crate::kernel::elements::walk::{Walk, dims};
use crate::kernel::template;
use crate::ops::require_alike;
use crate::stream::Queue;
use crate::{DType, Reduce, Result, Stream, View, ViewMut};

const OP: &str = "squared_error";
/// Few enough that summing their results is one launch, which needs no scratch memory of its own.
const MAX_BLOCKS: u64 = 2048;

kernel_args! {
    struct LossArgs { operands: [Operand; 3], scale: In, shares: Out, inverse_count: f32, walk: DeviceWalk }
}

static LOSS: Template = template("SquaredError", "ops/train/loss.cu", LossArgs::DECL);

/// The mean of `(prediction − target)²`, and its gradient with respect to the prediction.
#[derive(Clone, Copy, Debug, Default)]
pub struct SquaredError<'a> {
    scale: Option<View<'a>>,
}

/// A checked call. It is not empty.
struct Call<'a> {
    scale: Option<View<'a>>,
    inputs: [View<'a>; 2],
    gradient: ViewMut<'a>,
    /// Through the gradient and then the inputs.
    walk: Walk<3>,
}

impl<'a> SquaredError<'a> {
    /// The plain form.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the gradient, but not the loss, by one f32 such as [`LossScale::scale`](crate::LossScale::scale).
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()) }
    }

    /// `loss` is one f32. The others have one shape, and each is f32, f16 or bf16.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        prediction: impl Into<View<'b>>,
        target: impl Into<View<'b>>,
        (loss, gradient): (impl Into<ViewMut<'b>>, impl Into<ViewMut<'b>>),
    ) -> Result<()> {
        let inputs = [prediction.into(), target.into()];
        let loss = loss.into();
        let gradient = gradient.into();
        let views = [gradient.view(), inputs[0], inputs[1]];
        require_alike(OP, stream, ["the gradient", "the prediction", "the target"], &views.map(Some))?;
        require_scalar(stream, OP, "the loss", DType::F32, Some(loss.view()))?;
        require_scalar(stream, OP, "the scale", DType::F32, self.scale)?;
        let walk = Walk::sorted(dims(gradient.shape(), views.each_ref().map(View::strides)));
        require!(walk.count() > 0, Shape, OP, "the prediction has no elements");
        let call = Call { scale: self.scale, inputs, gradient, walk };
        let mut loss = loss.reshape([])?;
        match &stream.queue {
            Queue::Cpu(cpu) => call.on_cpu(cpu).map(|mean| loss.host()[0] = mean),
            Queue::Gpu(queue) => call.on_gpu(stream, queue, loss.view_mut()),
        }
    }
}

impl Call<'_> {
    fn on_cpu(mut self, cpu: &Cpu) -> Result<f32> {
        let count = self.walk.count();
        let walks = [0, 1, 2].map(|operand| self.walk.of([operand]));
        let inputs = self.inputs.map(Elements::input);
        let gradient = Elements::output(&mut self.gradient);
        let factor = self.scale.map_or(1.0, |scale| scale.host::<f32>()[0]) * (2.0 / count as f32);
        let mut sums = cpu.scratch::<f64>(count.div_ceil(TASK))?;
        cpu.run_chunks(&mut sums, 1, |task, sum| {
            let mut values = [[0f32; PIECE]; 2];
            let end = count.min((task + 1) * TASK);
            sum[0] = 0.0;
            for first in (task * TASK..end).step_by(PIECE) {
                let [errors, targets] = values.each_mut().map(|values| &mut values[..PIECE.min(end - first)]);
                inputs[0].read_along(&walks[1], first, errors);
                inputs[1].read_along(&walks[2], first, targets);
                for (error, target) in errors.iter_mut().zip(targets) {
                    sum[0] += f64::from(*error - *target).powi(2);
                    *error = (*error - *target) * factor;
                }
                // SAFETY: it is an output, and each piece belongs to one task.
                unsafe { gradient.write_along(&walks[0], first, errors) };
            }
        });
        Ok((sums.iter().sum::<f64>() / count as f64) as f32)
    }

    fn on_gpu(self, stream: &Stream, queue: &lowbit_gpu::Stream, loss: ViewMut) -> Result<()> {
        let Self { scale, inputs: [prediction, target], gradient, walk } = self;
        let width = if walk.steps() == [1; 3] { 8 } else { 1 };
        let operands =
            [Operand::output(queue, &gradient), Operand::input(queue, prediction), Operand::input(queue, target)];
        let [a, b, c] = operands.map(|operand| operand.param(true));
        let kernel = queue.gpu().kernel(&LOSS, &[width.into(), a, b, c])?;
        let blocks = walk.on_device(width).count.div_ceil(kernel.threads().into()).min(MAX_BLOCKS);
        let scratch = queue.scratch(blocks as usize * size_of::<f32>())?;
        let shares = ViewMut::in_buffer(&scratch, 0, DType::F32, &[blocks as usize])?;
        let args = LossArgs {
            operands: std::array::from_fn(|index| operands[index].along(&walk, index, width)),
            scale: Operand::optional(queue, scale).data,
            shares: shares.output(queue),
            inverse_count: 1.0 / walk.count() as f32,
            walk: walk.on_device(width),
        };
        // SAFETY: the kernel touches the elements of the walk, which was made from these views, and a share a block.
        unsafe { queue.launch(&kernel, blocks, &args) }?;
        Reduce::Sum.apply(OP, stream, shares.view(), &[0], loss)
    }
}

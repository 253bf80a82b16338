//! Dynamic loss scaling.

use lowbit_gpu::{Out, Template, kernel_args};

use super::{Entry, Rule, Sweep};
use crate::error::require;
use crate::kernel::template;
use crate::stream::Queue;
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

const OP: &str = "loss scale";

kernel_args! {
    struct AdaptArgs { scale: Out, overflow: Out, streak: Out, interval: u32 }
}

static ADAPT: Template = template("Adapt", "ops/train/adapt.cu", AdaptArgs::DECL);

/// A factor for the loss that keeps 16-bit gradients from vanishing. It lives on the device, and adapts there.
///
/// Each round of training multiplies the loss by [`scale`](Self::scale), calls [`unscale`](Self::unscale), takes a step
/// that is skipped on [`overflow`](Self::overflow), and ends with [`update`](Self::update).
#[derive(Debug)]
pub struct LossScale {
    scale: Tensor,
    overflow: Tensor,
    /// The rounds since the scale last changed.
    streak: Tensor,
    interval: u32,
}

impl LossScale {
    /// It starts at `scale`, is halved by each round that overflows, and is doubled by `interval` in a row that do not.
    pub fn new(stream: &Stream, scale: f32, interval: u32) -> Result<Self> {
        require!(scale.is_normal() && scale > 0.0, Argument, OP, "the scale is {scale}, not a normal number above 0");
        require!(interval > 0, Argument, OP, "the interval is 0");
        let word = || Tensor::zeros(stream, DType::U32, []);
        Ok(Self { scale: Tensor::from_slice(stream, &[scale], [])?, overflow: word()?, streak: word()?, interval })
    }

    /// One f32.
    pub fn scale(&self) -> View<'_> {
        self.scale.view()
    }

    /// One u32, which is 1 if a gradient of this round was not finite, and otherwise 0.
    pub fn overflow(&self) -> View<'_> {
        self.overflow.view()
    }

    /// Divides the first tensor of each pair by the scale, into the second, and notes any result that is not finite.
    /// Their types and layouts are those of a [`Parameter`](crate::Parameter).
    pub fn unscale<'a>(
        &mut self,
        stream: &Stream,
        pairs: impl IntoIterator<Item = (View<'a>, ViewMut<'a>)>,
    ) -> Result<()> {
        self.sweep(stream, pairs.into_iter().map(|(from, to)| Entry::new(Some(from), to)).collect())
    }

    /// Like [`unscale`](Self::unscale). In f16 it loses the small values that the scale was to keep.
    pub fn unscale_in_place<'a>(
        &mut self,
        stream: &Stream,
        gradients: impl IntoIterator<Item = ViewMut<'a>>,
    ) -> Result<()> {
        self.sweep(stream, gradients.into_iter().map(|gradient| Entry::new(None, gradient)).collect())
    }

    fn sweep(&mut self, stream: &Stream, entries: Vec<Entry>) -> Result<()> {
        self.scale().require_on(stream, "unscale", "the scale")?;
        let factor = Some(self.scale.view());
        let word = Some(self.overflow.view_mut());
        Sweep { factor, word, ..Sweep::new("unscale", Rule::Unscale) }.run(stream, entries)
    }

    /// Ends a round: adapts the scale, which stays a normal number, and clears the flag.
    pub fn update(&mut self, stream: &Stream) -> Result<()> {
        self.scale().require_on(stream, OP, "the scale")?;
        let [mut scale, mut overflow, mut streak] =
            [&mut self.scale, &mut self.overflow, &mut self.streak].map(Tensor::view_mut);
        if let Queue::Gpu(queue) = &stream.queue {
            let [scale, overflow, streak] = [scale, overflow, streak].map(|view| view.output(queue));
            let args = AdaptArgs { scale, overflow, streak, interval: self.interval };
            // SAFETY: the kernel touches one word of each.
            return Ok(unsafe { queue.launch(&queue.gpu().kernel(&ADAPT, &[])?, 1, &args) }?);
        }
        let scale = &mut scale.host::<f32>()[0];
        let streak = &mut streak.host::<u32>()[0];
        let overflowed = std::mem::take(&mut overflow.host::<u32>()[0]) != 0;
        *streak += 1;
        if overflowed || *streak == self.interval {
            let next = *scale * if overflowed { 0.5 } else { 2.0 };
            (*scale, *streak) = (if next.is_normal() { next } else { *scale }, 0);
        }
        Ok(())
    }
}

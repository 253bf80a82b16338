//! The steps of training in mixed precision. Those that take a list of tensors are all one [`Sweep`].

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod loss;
mod scale;
mod steps;

pub use loss::SquaredError;
use lowbit_gpu::kernel_args;
pub use scale::LossScale;
pub use steps::{Adam, Parameter, Sgd};

use crate::error::require;
use crate::kernel::elements::walk::{Walk, dims};
use crate::stream::Queue;
use crate::{DType, Result, Stream, View, ViewMut};

/// What a sweep does to each element. cpu.rs and sweep.cu give the formulas.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Copy,
    Unscale,
    Sgd,
    Adam,
}

kernel_args! {
    #[derive(Default)]
    struct Settings {
        rate: f32,
        /// The share of a weight that is added to its gradient, and the share that it loses for each unit of rate.
        decay: f32,
        shrinkage: f32,
        epsilon: f32,
        /// For each moment: β, 1 − β and ln β.
        keep: [f32; 2],
        gain: [f32; 2],
        log_keep: [f32; 2],
    }
}

/// One pass over a list of tensors.
struct Sweep<'a> {
    op: &'static str,
    rule: Rule,
    settings: Settings,
    /// What the rate is multiplied by, or a gradient divided by.
    factor: Option<View<'a>>,
    /// Unless it is zero, nothing changes.
    skip: Option<View<'a>>,
    /// The count of steps so far or, when unscaling, the flag to set.
    word: Option<ViewMut<'a>>,
}

/// Tensors whose elements go together.
struct Entry<'a> {
    out: ViewMut<'a>,
    /// Without one, `out` is read.
    input: Option<View<'a>>,
    /// Two moments, and a copy of `out`.
    others: [Option<ViewMut<'a>>; 3],
}

impl<'a> Entry<'a> {
    fn new(input: Option<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { out, input, others: [None, None, None] }
    }

    fn views(&self) -> [Option<View<'_>>; 5] {
        let [first, second, copy] = self.others.each_ref().map(|view| view.as_ref().map(ViewMut::view));
        [Some(self.out.view()), self.input, first, second, copy]
    }

    fn len(&self) -> usize {
        self.out.layout.count()
    }

    /// The largest finite value of the output's type.
    fn limit(&self) -> f32 {
        match self.out.dtype() {
            DType::F16 => half::f16::MAX.into(),
            DType::Bf16 => half::bf16::MAX.into(),
            _ => f32::MAX,
        }
    }

    fn check(&self, stream: &Stream, op: &'static str, index: usize) -> Result<()> {
        let shape = self.out.shape();
        let strides = self.out.strides();
        for view in self.views().into_iter().flatten() {
            view.require_floats(stream, op, "a tensor of the list")?;
            require!(view.shape() == shape, Shape, op, "entry {index} has both {shape:?} and {:?}", view.shape());
            let walk = Walk::sorted(dims(shape, [strides, view.strides()]));
            let dense = self.len() <= 1 || walk.dims() == [(self.len(), [1, 1])];
            require!(dense, Shape, op, "the tensors of entry {index} have gaps, or lie in different orders");
        }
        Ok(())
    }
}

impl Sweep<'_> {
    fn new(op: &'static str, rule: Rule) -> Self {
        Self { op, rule, settings: Settings::default(), factor: None, skip: None, word: None }
    }

    fn run(self, stream: &Stream, mut entries: Vec<Entry>) -> Result<()> {
        require_scalar(stream, self.op, "the factor", DType::F32, self.factor)?;
        require_scalar(stream, self.op, "the flag", DType::U32, self.skip)?;
        require_scalar(stream, self.op, "the count of steps", DType::U32, self.word.as_ref().map(ViewMut::view))?;
        entries.iter().enumerate().try_for_each(|(index, entry)| entry.check(stream, self.op, index))?;
        entries.retain(|entry| entry.len() > 0);
        match &stream.queue {
            Queue::Cpu(cpu) => cpu::sweep(cpu, self, entries),
            Queue::Gpu(queue) => gpu::sweep(queue, self, entries),
        }
    }
}

fn require_scalar(stream: &Stream, op: &'static str, name: &'static str, of: DType, view: Option<View>) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    require!(view.dtype() == of, DType, op, "{name} is {}, not {of}", view.dtype());
    require!(view.layout.count() == 1, Shape, op, "{name} is {:?}, not one element", view.shape());
    view.require_on(stream, op, name)
}

/// Casts the first tensor of each pair into the second. Their types and layouts are those of a [`Parameter`].
pub fn cast_all<'a>(stream: &Stream, pairs: impl IntoIterator<Item = (View<'a>, ViewMut<'a>)>) -> Result<()> {
    let entries = pairs.into_iter().map(|(from, to)| Entry::new(Some(from), to));
    Sweep::new("cast_all", Rule::Copy).run(stream, entries.collect())
}

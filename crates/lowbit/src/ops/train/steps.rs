//! The optimizers.

use super::{Entry, Rule, Settings, Sweep};
use crate::error::require;
use crate::{DType, Result, Stream, View, ViewMut};

/// Weights with their gradient and their optimizer's state, for one step.
///
/// The tensors have one shape, and each is f32, f16 or bf16. They have no gaps, and their dimensions lie in one order.
pub struct Parameter<'a>(Entry<'a>);

impl<'a> Parameter<'a> {
    /// With no state.
    pub fn new(gradient: impl Into<View<'a>>, weights: impl Into<ViewMut<'a>>) -> Self {
        Self(Entry::new(Some(gradient.into()), weights.into()))
    }

    /// The state of [`Sgd`] with momentum. It starts as zeros.
    pub fn velocity(mut self, velocity: impl Into<ViewMut<'a>>) -> Self {
        self.0.others[0] = Some(velocity.into());
        self
    }

    /// The state of [`Adam`]: the running means of the gradient and of its square. They start as zeros.
    pub fn moments(mut self, first: impl Into<ViewMut<'a>>, second: impl Into<ViewMut<'a>>) -> Self {
        (self.0.others[0], self.0.others[1]) = (Some(first.into()), Some(second.into()));
        self
    }

    /// Also writes the new weights here, rounded to this tensor's type.
    pub fn copy_to(mut self, copy: impl Into<ViewMut<'a>>) -> Self {
        self.0.others[2] = Some(copy.into());
        self
    }
}

/// The settings that every optimizer has.
#[derive(Clone, Copy, Debug)]
struct Common<'a> {
    rate: f64,
    decay: f64,
    factor: Option<View<'a>>,
    skip: Option<View<'a>>,
}

/// Stochastic gradient descent, as PyTorch's: `v = momentum · v + g + decay · w`, and then `w −= rate · v`.
///
/// ```
/// # use lowbit::{Device, Parameter, Sgd, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let (gradient, mut weight) = (Tensor::from_slice(&stream, &[2f32], [1])?, Tensor::from_slice(&stream, &[1f32], [1])?);
/// Sgd::new(0.25).run(&stream, [Parameter::new(&gradient, &mut weight)])?;
/// assert_eq!(weight.view().to_vec::<f32>(&stream)?, [0.5]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Sgd<'a> {
    common: Common<'a>,
    momentum: f64,
}

/// Adam or AdamW, as PyTorch's. The weights and their moments are f32.
#[derive(Clone, Copy, Debug)]
pub struct Adam<'a> {
    common: Common<'a>,
    betas: [f64; 2],
    epsilon: f64,
    shrinkage: f64,
}

macro_rules! common_settings {
    ($($Optimizer:ident),*) => {$(
        impl<'a> $Optimizer<'a> {
            /// Adds this multiple of each weight to its gradient.
            pub fn weight_decay(self, decay: f64) -> Self {
                Self { common: Common { decay, ..self.common }, ..self }
            }

            /// Multiplies the rate by one f32 that is read on the device, so that a graph can follow a schedule.
            pub fn rate_factor(self, factor: impl Into<View<'a>>) -> Self {
                Self { common: Common { factor: Some(factor.into()), ..self.common }, ..self }
            }

            /// Changes nothing unless this one u32, such as [`LossScale::overflow`](crate::LossScale::overflow), is
            /// zero on the device.
            pub fn skip_if(self, flag: impl Into<View<'a>>) -> Self {
                Self { common: Common { skip: Some(flag.into()), ..self.common }, ..self }
            }
        }
    )*};
}
common_settings!(Sgd, Adam);

/// A setting that is finite in f32 and not negative.
fn amount(op: &'static str, name: &str, value: f64) -> Result<f32> {
    require!(
        (0.0..=f32::MAX.into()).contains(&value),
        Argument,
        op,
        "{name} is {value}, not a finite number from 0 on"
    );
    Ok(value as f32)
}

impl<'a> Common<'a> {
    fn new(rate: f64) -> Self {
        Self { rate, decay: 0.0, factor: None, skip: None }
    }

    fn sweep(self, op: &'static str, rule: Rule, settings: Settings) -> Result<Sweep<'a>> {
        let rate = amount(op, "the rate", self.rate)?;
        let decay = amount(op, "the weight decay", self.decay)?;
        let Self { factor, skip, .. } = self;
        Ok(Sweep { op, rule, settings: Settings { rate, decay, ..settings }, factor, skip, word: None })
    }
}

impl Sgd<'_> {
    /// With this learning rate, and no momentum or weight decay.
    pub fn new(rate: f64) -> Self {
        Self { common: Common::new(rate), momentum: 0.0 }
    }

    /// Unless it is zero, each parameter needs a [`velocity`](Parameter::velocity).
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Takes one step.
    pub fn run<'p>(&self, stream: &Stream, parameters: impl IntoIterator<Item = Parameter<'p>>) -> Result<()> {
        const OP: &str = "sgd";
        let entries = Vec::from_iter(parameters.into_iter().map(|parameter| parameter.0));
        for (index, Entry { others: [velocity, second, _], .. }) in entries.iter().enumerate() {
            require!(velocity.is_some() || self.momentum == 0.0, Argument, OP, "entry {index} has no velocity");
            require!(second.is_none(), Argument, OP, "entry {index} has Adam's moments");
        }
        let settings = Settings { keep: [amount(OP, "the momentum", self.momentum)?, 0.0], ..Settings::default() };
        self.common.sweep(OP, Rule::Sgd, settings)?.run(stream, entries)
    }
}

impl Adam<'_> {
    /// With this learning rate, betas of 0.9 and 0.999, an epsilon of 1e-8 and no weight decay.
    pub fn new(rate: f64) -> Self {
        Self { common: Common::new(rate), betas: [0.9, 0.999], epsilon: 1e-8, shrinkage: 0.0 }
    }

    /// How much of each moment a step keeps: from 0, and below 1.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Makes it AdamW: a step first multiplies each weight by `1 − rate · decay`.
    pub fn decoupled_weight_decay(self, decay: f64) -> Self {
        Self { shrinkage: decay, ..self }
    }

    /// Takes one step, and adds it to `steps`, one u32 that starts at zero. Each parameter needs its
    /// [`moments`](Parameter::moments).
    pub fn run<'p>(
        &self,
        stream: &Stream,
        parameters: impl IntoIterator<Item = Parameter<'p>>,
        steps: impl Into<ViewMut<'p>>,
    ) -> Result<()> {
        const OP: &str = "adam";
        let entries = Vec::from_iter(parameters.into_iter().map(|parameter| parameter.0));
        for (index, entry) in entries.iter().enumerate() {
            let [weights, _, first, second, _] = entry.views();
            require!(second.is_some(), Argument, OP, "entry {index} has no moments");
            let wide = [weights, first, second].iter().flatten().all(|view| view.dtype() == DType::F32);
            require!(wide, DType, OP, "the weights and moments of entry {index} are not all f32");
        }
        let betas = self.betas;
        require!(
            betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            Argument,
            OP,
            "the betas {betas:?} are not in [0, 1)"
        );
        let settings = Settings {
            shrinkage: amount(OP, "the weight decay", self.shrinkage)?,
            epsilon: amount(OP, "epsilon", self.epsilon)?,
            keep: betas.map(|beta| beta as f32),
            gain: betas.map(|beta| (1.0 - beta) as f32),
            log_keep: betas.map(|beta| beta.ln() as f32),
            ..Settings::default()
        };
        Sweep { word: Some(steps.into()), ..self.common.sweep(OP, Rule::Adam, settings)? }.run(stream, entries)
    }
}

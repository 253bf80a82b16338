//! The residual stream, and the norms that read it.
//!
//! A block leaves its result as an update, which the next norm adds to the stream in the same launch. The stream is kept
//! divided by [`ModelSpec::residual_scale`](crate::spec::ModelSpec), so that updates need no scaling. In a model with
//! such a scale only norms read it, and their epsilon makes up for the difference.

use std::mem;

use lowbit::{DType, LayerNorm, Producer, RmsNorm, Stream, Tensor, Unary, View, ViewMut};

use super::{Buffer, Loader, Pass, Projection};
use crate::Result;
use crate::spec::NormSpec;

/// What lies between two blocks, with a row for each token of the pass.
pub(crate) struct Hidden {
    /// `[tokens, width]`.
    shape: [usize; 2],
    /// It and `update` are f32, as a few channels grow very large.
    residual: Buffer,
    /// Where a prologue writes the next `residual`.
    spare: Buffer,
    update: Buffer,
    /// Whether `update` is still to be added.
    has_update: bool,
    normed: Buffer,
}

impl Hidden {
    pub(super) fn new(stream: &Stream, width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        Ok(Self {
            shape: [0, width],
            residual: Buffer::new(stream, DType::F32, max_tokens, [width])?,
            spare: Buffer::new(stream, DType::F32, max_tokens, [width])?,
            update: Buffer::new(stream, DType::F32, max_tokens, [width])?,
            has_update: false,
            normed: Buffer::new(stream, dtype, max_tokens, [width])?,
        })
    }

    /// Begins a pass. Gives the residual stream, to be filled, and scratch of the same shape.
    pub fn begin(&mut self, tokens: usize) -> Result<(ViewMut<'_>, ViewMut<'_>)> {
        self.shape[0] = tokens;
        self.has_update = false;
        Ok((self.residual.view_mut(self.shape)?, self.update.view_mut(self.shape)?))
    }

    pub fn tokens(&self) -> usize {
        self.shape[0]
    }

    /// Goes on with only these tokens.
    pub fn keep(&mut self, stream: &Stream, tokens: View) -> Result<()> {
        let kept = [tokens.shape()[0], self.shape[1]];
        for buffer in [&mut self.residual].into_iter().chain(self.has_update.then_some(&mut self.update)) {
            lowbit::index_select(stream, buffer.view(self.shape)?, 0, tokens, self.spare.view_mut(kept)?)?;
            mem::swap(buffer, &mut self.spare);
        }
        self.shape = kept;
        Ok(())
    }

    /// The result of the latest norm.
    pub fn normed(&self) -> Result<View<'_>> {
        self.normed.view(self.shape)
    }

    /// Where a block writes what it adds to the stream.
    pub(super) fn update(&mut self) -> Result<ViewMut<'_>> {
        self.has_update = true;
        self.update.view_mut(self.shape)
    }

    /// The residual stream, with any update added.
    pub(super) fn residual(&mut self, stream: &Stream) -> Result<ViewMut<'_>> {
        if mem::take(&mut self.has_update) {
            lowbit::add_in_place(stream, self.update.view(self.shape)?, self.residual.view_mut(self.shape)?)?;
        }
        self.residual.view_mut(self.shape)
    }

    /// The same in the activations' type, in place of a norm's result.
    pub(super) fn as_activations(&mut self, stream: &Stream) -> Result<View<'_>> {
        self.residual(stream)?;
        lowbit::copy(stream, self.residual.view(self.shape)?, self.normed.view_mut(self.shape)?)?;
        self.normed()
    }
}

pub(crate) fn scale(stream: &Stream, factor: f32, x: ViewMut) -> Result<()> {
    Ok(Unary::Affine { scale: factor.into(), shift: 0.0 }.run_in_place(stream, x)?)
}

pub(crate) enum Norm {
    Rms { epsilon: f32, weight: Tensor },
    Layer { epsilon: f32, weight: Tensor, bias: Tensor },
}

impl Norm {
    /// Its result is divided by `divisor`.
    pub fn load(loader: &Loader, stem: &str, spec: NormSpec, divisor: f32) -> Result<Self> {
        let upload = |values: Vec<f32>| loader.upload(&Vec::from_iter(values.iter().map(|value| value / divisor)));
        let weight = upload(loader.values(loader.weight(stem)?)?)?;
        let scaled = |epsilon: f32| epsilon / loader.spec().residual_scale.powi(2);
        Ok(match spec {
            NormSpec::Rms { epsilon } => Self::Rms { epsilon: scaled(epsilon), weight },
            NormSpec::Layer { epsilon } => {
                Self::Layer { epsilon: scaled(epsilon), weight, bias: upload(loader.values(loader.bias(stem)?)?)? }
            }
        })
    }

    /// Adds any update to the residual stream, and writes the stream's norm.
    pub fn run(&self, stream: &Stream, hidden: &mut Hidden) -> Result<()> {
        let adds = mem::take(&mut hidden.has_update);
        let update = hidden.update.view(hidden.shape)?;
        let residual = hidden.residual.view_mut(hidden.shape)?;
        let normed = hidden.normed.view_mut(hidden.shape)?;
        match self {
            Self::Rms { epsilon, weight } => {
                let norm = RmsNorm::new(*epsilon).weight(weight);
                match adds {
                    true => norm.run_with_residual(stream, update, residual, normed)?,
                    false => norm.run(stream, residual.view(), normed)?,
                }
            }
            Self::Layer { epsilon, weight, bias } => {
                let norm = LayerNorm::new(*epsilon).weight(weight).bias(bias);
                match adds {
                    true => norm.run_with_residual(stream, update, residual, normed)?,
                    false => norm.run(stream, residual.view(), normed)?,
                }
            }
        }
        Ok(())
    }

    /// Normalizes something other than the residual stream.
    pub(super) fn run_in_place(&self, stream: &Stream, x: ViewMut) -> Result<()> {
        Ok(match self {
            Self::Rms { epsilon, weight } => RmsNorm::new(*epsilon).weight(weight).run_in_place(stream, x),
            Self::Layer { epsilon, weight, bias } => {
                LayerNorm::new(*epsilon).weight(weight).bias(bias).run_in_place(stream, x)
            }
        }?)
    }

    /// [Runs](Self::run), and goes on through a projection to `y`. An RMSNorm joins a launch of the projection's, if it can.
    pub fn project(&self, pass: &Pass, hidden: &mut Hidden, projection: &Projection, y: ViewMut) -> Result<()> {
        let can_join = projection.has_prologue() || projection.folds_norm(hidden.tokens());
        let norm = match self {
            Self::Rms { epsilon, weight } if can_join => RmsNorm::new(*epsilon).weight(weight),
            _ => {
                self.run(pass.stream, hidden)?;
                return projection.run(pass, hidden.normed()?, y);
            }
        };
        let Hidden { shape, residual, spare, update, has_update, normed } = hidden;
        let producer = if mem::take(has_update) {
            mem::swap(residual, spare);
            Producer::add_rms_norm(norm, update.view(*shape)?, spare.view(*shape)?, residual.view_mut(*shape)?)
        } else {
            Producer::rms_norm(norm, residual.view(*shape)?)
        };
        projection.run_after(pass, producer, normed.view_mut(*shape)?, y)
    }
}

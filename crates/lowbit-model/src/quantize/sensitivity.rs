//! An estimate of the KL divergence that a format costs in one matrix.
//!
//! An importance matrix tells how large the error in a matrix's outputs is, but not how much those outputs matter. That
//! turns out to depend on little but the matrix's role, once the error is taken relative to the outputs themselves. The
//! constants here are rounded from the diagonal of the Fisher information of SmolLM2-135M and Granite 4.0 350M.

use lowbit_formats::{Format, TensorData};

use crate::schema::{Role, Slot};
use crate::spec::ModelSpec;
use crate::{Checkpoint, Recipe, Result};

/// The values of a matrix that are tried in each format, unless that would be fewer than [`MIN_SAMPLE_ROWS`].
const SAMPLE_VALUES: usize = 1 << 15;
const MIN_SAMPLE_ROWS: usize = 8;

/// Nats for a relative squared error of one in every gate projection, times the model's width: wider models bear more.
const GATE_NATS: f64 = 2000.0;
/// Nats for a squared error of one in every logit. It is half of the probability that two draws differ.
const LOGIT_NATS: f64 = 0.3;
/// No later layer makes up for the last MLP's errors.
const LAST_MLP: f64 = 3.0;
/// A down projection's column counts for at most so many of the median one. See [`Sample::cap_massive_columns`].
const MAX_OVER_MEDIAN: f32 = 100.0;
/// The mean importance of an ordinary down projection's columns is under so many times their median.
const ORDINARY_SKEW: f64 = 4.0;
/// The power of the skew beyond that by which the sensitivity grows.
const SKEW_EXPONENT: f64 = 0.4;

/// Evenly spaced rows of a matrix or of a stack of experts.
pub(super) struct Sample<'a> {
    name: &'a str,
    /// `[rows, 1, K]`, which gives each row an importance of its own, as experts have.
    shape: [usize; 3],
    format: Format,
    bytes: Vec<u8>,
    values: Vec<f32>,
    /// What the encoder is given, for each value.
    importance: Vec<f32>,
    /// What each value's squared error costs.
    nats: Vec<f64>,
}

impl<'a> Sample<'a> {
    pub fn new(
        tensor: TensorData,
        importance: Option<&[f32]>,
        slot: &'a Slot,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let spec = checkpoint.spec();
        let [matrix_rows, columns] = slot.matrix();
        let row_bytes = tensor.format().row_bytes(columns)?;
        let all_rows = tensor.bytes().len() / row_bytes;
        let count = (SAMPLE_VALUES / columns).max(MIN_SAMPLE_ROWS).min(all_rows);
        let rows = (0..count).map(|index| (2 * index + 1) * all_rows / (2 * count));

        let uniform = vec![1.0; columns];
        let by_expert = Vec::from_iter(importance.unwrap_or(&uniform).chunks(columns));
        let importance =
            Vec::from_iter(rows.clone().map(|row| by_expert[row / matrix_rows % by_expert.len()])).concat();
        let bytes = Vec::from_iter(rows.map(|row| &tensor.bytes()[row * row_bytes..][..row_bytes])).concat();
        let (shape, format) = ([count, 1, columns], tensor.format());
        let values = TensorData::new(&slot.name, format, &shape, &bytes)?.to_f32();
        let nats = importance.iter().copied().map(f64::from).collect();

        let mut sample = Self { name: &slot.name, shape, format, bytes, values, importance, nats };
        let factor = match slot.role {
            Role::Output => sample.logit_factor(slot, checkpoint)?,
            Role::Down => sample.cap_massive_columns() * sample.relative(sensitivity(slot, spec)),
            _ => sample.relative(sensitivity(slot, spec)),
        };
        sample.nats.iter_mut().for_each(|nats| *nats *= factor);
        Ok(sample)
    }

    /// The divergence that the matrix would cause in `format`.
    pub fn divergence(&self, format: Format) -> Result<f64> {
        let tensor = TensorData::new(self.name, self.format, &self.shape, &self.bytes)?;
        let encoded = tensor.encode_with_importance(format, &self.importance)?;
        let decoded = TensorData::new(self.name, format, &self.shape, &encoded)?.to_f32();
        Ok(self.cost(decoded.iter().zip(&self.values).map(|(decoded, value)| decoded - value)))
    }

    fn cost(&self, errors: impl Iterator<Item = f32>) -> f64 {
        errors.zip(&self.nats).map(|(error, nats)| nats * f64::from(error).powi(2)).sum()
    }

    /// The factor that makes a squared error of one in every logit cost [`LOGIT_NATS`].
    ///
    /// lowbit measures the output matrix's input after it has divided that by the logits' divisor and cap, and llama.cpp
    /// before. The last norm's weights tell about how large it is before.
    fn logit_factor(&self, slot: &Slot, checkpoint: &Checkpoint) -> Result<f64> {
        let [rows, _, columns] = self.shape;
        let measured: f64 = self.nats[..columns].iter().sum();
        let by_norm = checkpoint.guessed_importance(slot, Recipe::finest_mix())?.unwrap_or_default();
        let by_norm: f64 = by_norm.into_iter().map(f64::from).sum();
        let undivided = if by_norm > measured && measured > 0.0 { by_norm / measured } else { 1.0 };
        Ok(LOGIT_NATS * undivided / f64::from(checkpoint.spec().logit_divisor).powi(2) / rows as f64)
    }

    /// The factor that makes errors as large as the values cost `nats`.
    fn relative(&self, nats: f64) -> f64 {
        let energy = self.cost(self.values.iter().copied());
        if energy > 0.0 { nats / energy } else { 0.0 }
    }

    /// A few down projections make a model's massive activations, from columns that dwarf all others. The encoder fits
    /// those, so they would hide the errors in the rest. Gives the factor by which such a matrix is more sensitive.
    fn cap_massive_columns(&mut self) -> f64 {
        let mut reached = Vec::from_iter(self.importance.iter().copied().filter(|&importance| importance > 0.0));
        reached.sort_unstable_by(f32::total_cmp);
        let Some(&median) = reached.get(reached.len() / 2) else { return 1.0 };
        let mean = self.nats.iter().sum::<f64>() / reached.len() as f64;
        self.nats.iter_mut().for_each(|nats| *nats = nats.min(f64::from(MAX_OVER_MEDIAN * median)));
        (mean / f64::from(median) / ORDINARY_SKEW).max(1.0).powf(SKEW_EXPONENT)
    }
}

/// Nats for a relative squared error of one, in any matrix but the output's.
fn sensitivity(slot: &Slot, spec: &ModelSpec) -> f64 {
    let over_gate = match slot.role {
        Role::Embedding => 6.0,
        Role::Value => 4.0,
        Role::AttentionOutput => 0.6,
        Role::QueryOrKey => 1.0,
        Role::GateOrUp if slot.stem.starts_with("ffn_gate") => 1.0,
        _ => 1.5,
    };
    let layers = spec.layers.len();
    let is_last_mlp = slot.layer == Some(layers - 1) && matches!(slot.role, Role::GateOrUp | Role::Down);
    let gate = GATE_NATS / (spec.config.width * layers) as f64;
    gate * over_gate * if is_last_mlp { LAST_MLP } else { 1.0 }
}

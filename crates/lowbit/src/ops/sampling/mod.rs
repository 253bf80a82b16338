//! The choice of a token from logits.
//!
//! A draw is a race: each token gets an exponential waiting time from a hash of the seed and its id, and the largest
//! probability over time wins. Top-p needs no sorting then. If the tokens above the winner already hold `top_p` of the
//! mass, the race is run again among those, with the same times. So the result is the winner among the tokens that are
//! kept, on any device and in any batch.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod settings;

pub use self::settings::SampleSettings;
use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Result, Stream, View, ViewMut};

const OP: &str = "sample";

/// Draws a token from each row of logits, by that row's own [`SampleSettings`].
///
/// A row's logits pass through the mask, the penalties, the temperature, top-k, top-p and min-p, in that order, as in
/// `transformers`. Tokens with equal logits are kept or dropped together. Log-probabilities are those of the logits as
/// they were given.
///
/// A row fails if it holds a NaN or +∞, if no token is left to draw, or if its slot is out of range. Its token is then
/// 0, and its log-probability NaN.
///
/// ```
/// # use lowbit::{DType, Device, Sample, SampleSettings, Tensor};
/// # let stream = Device::cpu().stream()?;
/// let logits = Tensor::from_slice(&stream, &[0f32, 9.0, 1.0], [1, 3])?;
/// let mut row = SampleSettings::default();
/// (row.temperature, row.top_p, row.seed) = (0.7, 0.9, 42);
/// let settings = Tensor::from_slice(&stream, &row.to_words()?, [1, SampleSettings::WORDS])?;
/// let mut tokens = Tensor::zeros(&stream, DType::U32, [1, 1])?;
/// let mut log_probs = Tensor::zeros(&stream, DType::F32, [1, 1])?;
/// Sample::new(&settings).run(&stream, &logits, &mut tokens, &mut log_probs)?;
/// assert_eq!(tokens.view().to_vec::<u32>(&stream)?, [1]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Sample<'a> {
    settings: View<'a>,
    masks: Option<View<'a>>,
    counts: Option<ViewMut<'a>>,
}

impl<'a> Sample<'a> {
    /// The bit of a [count](Self::counts) that says that the token is in the prompt.
    pub const IN_PROMPT: u32 = 1 << 31;

    /// `settings` is `[rows, SampleSettings::WORDS]` of u32, from [`SampleSettings::to_words`]. It is read on the
    /// device, so a replayed graph sees what it holds then.
    pub fn new(settings: impl Into<View<'a>>) -> Self {
        Self { settings: settings.into(), masks: None, counts: None }
    }

    /// The allowed tokens of the rows that are [masked](SampleSettings::masked): `[slots, ⌈vocab / 32⌉]` of u32, in
    /// which bit `t % 32` of word `t / 32` allows token `t`.
    pub fn masks(self, masks: impl Into<View<'a>>) -> Self {
        Self { masks: Some(masks.into()), ..self }
    }

    /// What the rows with penalties have seen: `[slots, vocab]` of u32, each the number of times that the token was
    /// drawn, plus [`IN_PROMPT`](Self::IN_PROMPT) if it is in the prompt. The op counts the tokens that it draws for
    /// those rows, whose slots must be distinct.
    pub fn counts(self, counts: impl Into<ViewMut<'a>>) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    /// `logits` is `[rows, vocab]`, of any float type. `tokens`, of u32, and `log_probs`, of any float type, are
    /// `[rows, 1 + n]`: the token that is drawn, and then up to `n` of the row's
    /// [alternatives](SampleSettings::alternatives). The rest of a row is left as it was. The rows of every operand of
    /// u32 are contiguous.
    pub fn run(
        self,
        stream: &Stream,
        logits: impl Into<View<'a>>,
        tokens: impl Into<ViewMut<'a>>,
        log_probs: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let (logits, tokens, log_probs) = (logits.into(), tokens.into(), log_probs.into());
        logits.require_floats(stream, OP, "logits")?;
        log_probs.require_floats(stream, OP, "log_probs")?;
        let &[rows, vocab @ 1..=MAX_EXTENT] = logits.shape() else {
            let reason = format!("logits is {:?}, not [rows, vocab] with 1 to {MAX_EXTENT} tokens", logits.shape());
            return Err(crate::Error::Shape { op: OP, reason });
        };
        let shape = log_probs.shape();
        require!(
            matches!(*shape, [r, n] if r == rows && n > 0),
            Shape,
            OP,
            "log_probs is {shape:?}, not [{rows}, 1 + n]"
        );
        require_words(stream, "tokens", tokens.view(), Some(rows), shape[1])?;
        require_words(stream, "settings", self.settings, Some(rows), SampleSettings::WORDS)?;
        if let Some(masks) = self.masks {
            require_words(stream, "masks", masks, None, vocab.div_ceil(32))?;
        }
        if let Some(counts) = &self.counts {
            require_words(stream, "counts", counts.view(), None, vocab)?;
        }
        match &stream.queue {
            _ if rows == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self, logits, tokens, log_probs),
            Queue::Gpu(queue) => gpu::run(queue, self, logits, tokens, log_probs),
        }
    }
}

/// Refuses what is not a matrix of u32 with contiguous rows of `len`, and with so many `rows` if that is given.
fn require_words(stream: &Stream, name: &'static str, view: View, rows: Option<usize>, len: usize) -> Result<()> {
    view.require_indices(stream, OP, name)?;
    let shape = view.shape();
    let fits = shape.len() == 2 && shape[1] == len && rows.is_none_or(|rows| shape[0] == rows);
    require!(fits, Shape, OP, "{name} is {shape:?}, not [{}, {len}]", rows.map_or("slots".into(), |n| n.to_string()));
    require!(len == 1 || view.strides()[1] == 1, Shape, OP, "the rows of {name} are not contiguous");
    Ok(())
}

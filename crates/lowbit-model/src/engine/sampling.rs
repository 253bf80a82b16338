//! The operands of [`Sample`], kept on the device from step to step.

use lowbit::{DType, DeviceKind, Element, Sample, SampleSettings, Stream, Tensor, View, ViewMut};

use super::Token;
use crate::Result;
use crate::layers::Buffer;

pub(crate) struct Sampling {
    vocab: usize,
    /// The most rows in a step, which is also the number of slots.
    max_rows: usize,
    settings: Buffer,
    /// Each is made when a row first needs it.
    counts: Option<Tensor>,
    masks: Option<Tensor>,
    /// The mask of all but the tokens that are [suppressed](Self::suppress), if any are.
    allowed: Option<Vec<u32>>,
    /// The results, with the shape that the latest step gave them.
    tokens: Buffer,
    log_probs: Buffer,
    shape: [usize; 2],
    /// The host's side of each copy, kept so that a step allocates nothing.
    host_words: Vec<u32>,
    host_log_probs: Vec<f32>,
}

impl Sampling {
    pub fn new(stream: &Stream, vocab: usize, max_rows: usize, max_alternatives: usize) -> Result<Self> {
        Ok(Self {
            vocab,
            max_rows,
            settings: Buffer::new(stream, DType::U32, max_rows, [SampleSettings::WORDS])?,
            counts: None,
            masks: None,
            allowed: None,
            tokens: Buffer::new(stream, DType::U32, max_rows, [1 + max_alternatives])?,
            log_probs: Buffer::new(stream, DType::F32, max_rows, [1 + max_alternatives])?,
            shape: [0, 1],
            host_words: Vec::with_capacity(max_rows * SampleSettings::WORDS),
            host_log_probs: Vec::with_capacity(max_rows),
        })
    }

    /// Takes the memory for penalties and masks now. Otherwise their first use does.
    pub fn with_tables(self, stream: &Stream) -> Result<Self> {
        let table = |words| Tensor::zeros(stream, DType::U32, [self.max_rows, words]).map(Some);
        Ok(Self { counts: table(self.vocab)?, masks: table(self.vocab.div_ceil(32))?, ..self })
    }

    /// Keeps every slot from drawing these tokens, once its mask has been set or cleared.
    pub fn suppress(&mut self, tokens: &[i32]) {
        for &token in tokens {
            let allowed = self.allowed.get_or_insert_with(|| vec![u32::MAX; self.vocab.div_ceil(32)]);
            allowed[token as usize / 32] &= !(1 << (token % 32));
        }
    }

    /// Tells the penalties of a slot which tokens its sequence has.
    pub fn set_history(&mut self, stream: &Stream, slot: usize, prompt: &[u32], drawn: &[u32]) -> Result<()> {
        let mut counts = vec![0; self.vocab];
        prompt.iter().for_each(|&token| counts[token as usize] = Sample::IN_PROMPT);
        drawn.iter().for_each(|&token| counts[token as usize] += 1);
        set_row(stream, &mut self.counts, self.max_rows, slot, &counts)
    }

    /// Sets the tokens that a slot may draw, as bits.
    pub fn set_mask(&mut self, stream: &Stream, slot: usize, mut mask: Vec<u32>) -> Result<()> {
        mask.iter_mut().zip(self.allowed.iter().flatten()).for_each(|(word, allowed)| *word &= allowed);
        set_row(stream, &mut self.masks, self.max_rows, slot, &mask)
    }

    /// Lets a slot draw any token that is not suppressed.
    pub fn clear_mask(&mut self, stream: &Stream, slot: usize) -> Result<()> {
        let Some(allowed) = &self.allowed else { return Ok(()) };
        set_row(stream, &mut self.masks, self.max_rows, slot, allowed)
    }

    /// Starts drawing a token from each row of `logits`.
    pub fn run(&mut self, stream: &Stream, logits: View, rows: &[SampleSettings]) -> Result<()> {
        self.host_words.clear();
        for mut row in rows.iter().copied() {
            row.masked |= self.allowed.is_some();
            self.host_words.extend(row.to_words()?);
        }
        let settings_shape = [rows.len(), SampleSettings::WORDS];
        self.settings.view_mut(settings_shape)?.copy_from_slice(stream, &self.host_words)?;
        let mut sample = Sample::new(self.settings.view(settings_shape)?);
        if let Some(masks) = &self.masks {
            sample = sample.masks(masks);
        }
        if let Some(counts) = &mut self.counts {
            sample = sample.counts(counts);
        }
        self.shape = [rows.len(), 1 + rows.iter().map(|row| row.alternatives as usize).max().unwrap_or(0)];
        Ok(sample.run(stream, logits, self.tokens.view_mut(self.shape)?, self.log_probs.view_mut(self.shape)?)?)
    }

    /// The token of each row, on the device.
    pub fn drawn(&self) -> Result<View<'_>> {
        Ok(self.tokens.view(self.shape)?.select(1, 0)?)
    }

    /// Waits for `stream`, which must come after the draw, and brings the results to the host.
    pub fn fetch(&mut self, stream: &Stream) -> Result<()> {
        download(stream, self.tokens.view(self.shape)?, &mut self.host_words, 0)?;
        download(stream, self.log_probs.view(self.shape)?, &mut self.host_log_probs, 0.0)
    }

    /// What was [fetched](Self::fetch) for a row that asked for so many alternatives, unless it failed.
    pub fn result(&self, row: usize, alternatives: usize) -> Option<Token> {
        let first = row * self.shape[1];
        let pair = |at: usize| (self.host_words[at], self.host_log_probs[at]);
        let (id, log_prob) = pair(first);
        let alternatives = (first + 1..=first + alternatives.min(self.vocab)).map(pair).collect();
        (!log_prob.is_nan()).then_some(Token { id, log_prob, alternatives })
    }
}

fn set_row(stream: &Stream, table: &mut Option<Tensor>, rows: usize, row: usize, words: &[u32]) -> Result<()> {
    let table = match table {
        Some(table) => table,
        None => table.insert(Tensor::zeros(stream, DType::U32, [rows, words.len()])?),
    };
    Ok(table.view_mut().select(0, row)?.copy_from_slice(stream, words)?)
}

/// On the CPU this takes no allocation, once `into` has been as long.
fn download<T: Element>(stream: &Stream, view: View, into: &mut Vec<T>, zero: T) -> Result<()> {
    if stream.device().kind() != DeviceKind::Cpu {
        *into = view.to_vec(stream)?;
        return Ok(());
    }
    into.resize(view.shape().iter().product(), zero);
    lowbit::copy(stream, view, ViewMut::from_slice(into, view.shape())?)?;
    Ok(stream.synchronize()?)
}

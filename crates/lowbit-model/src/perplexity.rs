//! Perplexity as `llama-perplexity` defines it, so that the figures can be compared.

use crate::{Error, Progress, Result, Session, Tokenizer, Unit};

/// A text as the runs of tokens on which a model is scored or measured.
#[derive(Clone, Debug)]
pub struct Chunks {
    tokens: Vec<u32>,
    len: usize,
}

impl Chunks {
    /// Cuts `text` into whole chunks of `len` tokens, and keeps the first `limit` of them.
    pub fn new(tokenizer: &Tokenizer, text: &str, len: usize, limit: Option<usize>) -> Result<Self> {
        Self::read(tokenizer, crate::text::pieces(text), len, limit)
    }

    /// As [`new`](Self::new), for a text that comes in pieces. No more are taken than the chunks need.
    pub fn read(
        tokenizer: &Tokenizer,
        pieces: impl Iterator<Item = Result<String>>,
        len: usize,
        limit: Option<usize>,
    ) -> Result<Self> {
        if len < 3 || limit == Some(0) {
            return Err(Error::Argument("there must be at least one chunk of at least 3 tokens".into()));
        }
        let needed = limit.map_or(usize::MAX, |limit| limit.max(2).saturating_mul(len));
        let mut tokens = tokenizer.encode_start(without_final_newline(pieces), needed)?;
        let count = tokens.len() / len;
        if count < 2 {
            let short = format!("the text has {} tokens, but must fill two chunks of {len}", tokens.len());
            return Err(Error::Argument(short));
        }
        tokens.truncate(count.min(limit.unwrap_or(count)) * len);
        if let Some(bos) = tokenizer.bos() {
            tokens.chunks_mut(len).for_each(|chunk| chunk[0] = bos);
        }
        Ok(Self { tokens, len })
    }

    /// The tokens in each chunk.
    pub fn chunk_len(&self) -> usize {
        self.len
    }

    /// The chunks, each of which is run alone.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.tokens.chunks(self.len)
    }
}

/// Holds each piece's last newline back until more text follows it.
fn without_final_newline(pieces: impl Iterator<Item = Result<String>>) -> impl Iterator<Item = Result<String>> {
    let mut held = false;
    pieces.map(move |piece| {
        let mut piece = piece?;
        if !piece.is_empty() {
            if held {
                piece.insert(0, '\n');
            }
            held = piece.ends_with('\n');
            piece.truncate(piece.len() - usize::from(held));
        }
        Ok(piece)
    })
}

/// How surprised a model is by a text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean negative log-probability.
    pub value: f64,
    /// Its standard error.
    pub error: f64,
    /// The predictions that were scored.
    pub tokens: usize,
}

/// Scores the second half of each chunk, where every prediction has half a chunk of context or more.
pub fn perplexity(session: &mut Session, chunks: &Chunks, progress: &dyn Progress) -> Result<Perplexity> {
    let (first, mut surprises) = (chunks.len / 2, Vec::new());
    session.reserve(chunks.len)?;
    progress.begin("scoring", chunks.iter().len() as u64, Unit::Chunks);
    for chunk in chunks.iter() {
        session.clear();
        session.config().require_tokens(chunk)?;
        session.append(&chunk[..first])?;
        session.append_with(&chunk[first..chunk.len() - 1], |index, logits| {
            surprises.push(log_sum_exp(logits) - f64::from(logits[chunk[first + index + 1] as usize]));
        })?;
        progress.advance(1);
    }
    progress.end();

    let count = surprises.len() as f64;
    let mean = surprises.iter().sum::<f64>() / count;
    let variance = surprises.iter().map(|surprise| (surprise - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
    Ok(Perplexity { value: mean.exp(), error: mean.exp() * (variance / count).sqrt(), tokens: surprises.len() })
}

/// What a logit exceeds its token's log-probability by.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(peak) + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
}

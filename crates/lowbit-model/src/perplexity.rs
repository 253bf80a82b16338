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
        let mut tokens = tokenizer.encode_start(&mut without_final_newline(pieces), needed)?;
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

/// How far a model's predictions are from those of a base model, as in `llama-perplexity --kl-divergence`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The mean KL divergence from the base model's distribution, in nats.
    pub kl: f64,
    /// Its 99th percentile.
    pub kl_p99: f64,
    /// The share of the predictions in which both have the same likeliest token.
    pub same_top: f64,
}

/// The tokens whose logits are held at a time.
const STEP: usize = 256;

/// Scores the second half of each chunk, where every prediction has half a chunk of context or more.
pub fn perplexity(session: &mut Session, chunks: &Chunks, progress: &dyn Progress) -> Result<Perplexity> {
    score(session, None, chunks, progress, |_, _| {})
}

/// As [`perplexity`], and holds each prediction against that of `base`, which has the same vocabulary.
pub fn perplexity_against(
    session: &mut Session,
    base: &mut Session,
    chunks: &Chunks,
    progress: &dyn Progress,
) -> Result<(Perplexity, Divergence)> {
    let [vocab, base_vocab] = [session.config().vocab, base.config().vocab];
    if vocab != base_vocab {
        return Err(Error::Argument(format!("the model has {vocab} tokens, but the base model {base_vocab}")));
    }
    let mut divergences = Vec::new();
    let mut agreements = 0;
    let perplexity = score(session, Some(base), chunks, progress, |logits, base_logits| {
        divergences.push(kl_divergence(base_logits, logits));
        agreements += usize::from(likeliest(logits) == likeliest(base_logits));
    })?;

    divergences.sort_unstable_by(f64::total_cmp);
    let count = divergences.len() as f64;
    let place = 0.99 * (count - 1.0);
    let [below, above] = [place.floor(), place.ceil()].map(|index| divergences[index as usize]);
    let kl = divergences.iter().sum::<f64>() / count;
    Ok((
        perplexity,
        Divergence { kl, kl_p99: below + place.fract() * (above - below), same_top: agreements as f64 / count },
    ))
}

/// With a `base`, `compare` gets the model's logits and the base's for each prediction that is scored.
fn score(
    session: &mut Session,
    mut base: Option<&mut Session>,
    chunks: &Chunks,
    progress: &dyn Progress,
    mut compare: impl FnMut(&[f32], &[f32]),
) -> Result<Perplexity> {
    let first = chunks.len / 2;
    let begin = |session: &mut Session, chunk: &[u32]| {
        session.clear();
        session.reserve(chunk.len())?;
        session.config().require_tokens(chunk)?;
        session.append(&chunk[..first])
    };
    let mut surprises = Vec::new();
    progress.begin("scoring", chunks.iter().len() as u64, Unit::Chunks);
    for chunk in chunks.iter() {
        begin(session, chunk)?;
        if let Some(base) = &mut base {
            begin(base, chunk)?;
        }
        let inputs = chunk[first..chunk.len() - 1].chunks(STEP);
        for (tokens, targets) in inputs.zip(chunk[first + 1..].chunks(STEP)) {
            let mut base_logits = Vec::new();
            if let Some(base) = &mut base {
                base.append_with(tokens, |_, logits| base_logits.push(logits.to_vec()))?;
            }
            session.append_with(tokens, |index, logits| {
                surprises.push(log_sum_exp(logits) - f64::from(logits[targets[index] as usize]));
                if let Some(base_logits) = base_logits.get(index) {
                    compare(logits, base_logits);
                }
            })?;
        }
        progress.advance(1);
    }
    progress.end();

    let count = surprises.len() as f64;
    let mean = surprises.iter().sum::<f64>() / count;
    let variance = surprises.iter().map(|surprise| (surprise - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
    Ok(Perplexity { value: mean.exp(), error: mean.exp() * (variance / count).sqrt(), tokens: surprises.len() })
}

/// Σ p ln(p / q), where p and q are the softmaxes of these logits.
pub fn kl_divergence(p: &[f32], q: &[f32]) -> f64 {
    let [p_total, q_total] = [p, q].map(log_sum_exp);
    let logs = p.iter().zip(q).map(|(&p, &q)| (f64::from(p) - p_total, f64::from(q) - q_total));
    logs.map(|(p, q)| p.exp() * (p - q)).sum()
}

/// The first of the largest.
fn likeliest(logits: &[f32]) -> Option<usize> {
    (0..logits.len()).reduce(|best, token| if logits[token] > logits[best] { token } else { best })
}

/// What a logit exceeds its token's log-probability by.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(peak) + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln()
}

use std::f32::consts::LN_2;
use std::sync::{Mutex, PoisonError};

use super::settings::{MASKED, PENALIZED, RowSettings};
use super::{Sample, SampleSettings};
use crate::cpu::Cpu;
use crate::cpu::math::exp;
use crate::cpu::rows::{Rows, RowsMut, peak, sum_row};
use crate::cpu::simd::with_simd;
use crate::{Result, View, ViewMut};

/// A matrix of u32 with contiguous rows.
struct Words<T> {
    words: T,
    rows: usize,
    stride: usize,
}

impl<'a> Words<&'a [u32]> {
    fn new(view: View<'a>) -> Self {
        Self { rows: view.shape()[0], stride: view.strides()[0], words: view.host() }
    }

    /// From the start of a row to the end of the matrix.
    fn row(&self, row: usize) -> Option<&'a [u32]> {
        (row < self.rows).then(|| &self.words[row * self.stride..])
    }
}

impl<'a> Words<&'a mut [u32]> {
    fn new_mut(view: &'a mut ViewMut) -> Self {
        Self { rows: view.shape()[0], stride: view.strides()[0], words: view.host() }
    }

    fn row_mut(&mut self, row: usize) -> Option<&mut [u32]> {
        (row < self.rows).then(|| &mut self.words[row * self.stride..])
    }
}

pub(super) fn run(cpu: &Cpu, op: Sample, logits: View, mut tokens: ViewMut, mut log_probs: ViewMut) -> Result<()> {
    let Sample { settings, masks, mut counts } = op;
    let (rows, vocab, columns) = (logits.shape()[0], logits.shape()[1], tokens.shape()[1]);
    let settings = Words::new(settings);
    let masks = masks.map(Words::new);
    let counts = Mutex::new(counts.as_mut().map(Words::new_mut));
    let tokens = Mutex::new(Words::new_mut(&mut tokens));
    let (logits, log_probs, isa) = (Rows::new(logits), RowsMut::new(&mut log_probs), cpu.isa);

    cpu.run_ranges(rows, 1, 3 * vocab, |rows, room| {
        let (given, room) = room.split_at_mut(vocab);
        let (adjusted, weights) = room.split_at_mut(vocab);
        for row in rows {
            let words = &settings.row(row).expect("there are settings for each row")[..SampleSettings::WORDS];
            let settings: &RowSettings = &bytemuck::cast_slice(words)[0];
            let slot = settings.slot as usize;
            let raw = logits.get([row, 0], given);
            let log_total = with_simd!(isa, _ => {
                let top = peak(raw, f32::MIN);
                top + sum_row(raw, |logit| exp(logit - top)).ln()
            });
            let report = |column: usize, token: usize, log_prob: f32| {
                let mut tokens = tokens.lock().unwrap_or_else(PoisonError::into_inner);
                tokens.row_mut(row).expect("there are tokens for each row")[column] = token as u32;
                // SAFETY: the row belongs to this task alone.
                unsafe { log_probs.store([row, column], &[log_prob]) };
            };
            let with_counts = |work: &mut dyn FnMut(&mut [u32])| {
                if settings.flags & PENALIZED != 0 {
                    work(counts.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.row_mut(slot)?);
                }
                Some(())
            };

            let mut choose = || {
                log_total.is_finite().then_some(())?;
                if settings.flags == 0 {
                    return with_simd!(isa, _ => draw(settings, raw, weights));
                }
                adjusted.copy_from_slice(raw);
                with_counts(&mut |counts| penalize(settings, counts, adjusted))?;
                if settings.flags & MASKED != 0 {
                    hide(masks.as_ref()?.row(slot)?, adjusted);
                }
                let token = with_simd!(isa, _ => draw(settings, adjusted, weights))?;
                with_counts(&mut |counts| counts[token] = counts[token].wrapping_add(1))?;
                Some(token)
            };
            let Some(token) = choose() else {
                report(0, 0, f32::NAN);
                continue;
            };
            report(0, token, raw[token] - log_total);

            let alternatives = (settings.alternatives as usize).min(columns - 1).min(vocab);
            if alternatives > 0 {
                // A NaN is no one's maximum, so it marks those that have been reported.
                adjusted.copy_from_slice(raw);
            }
            for column in 1..=alternatives {
                let top = adjusted.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let token = adjusted.iter().position(|&logit| logit == top).expect("a token is left");
                report(column, token, top - log_total);
                adjusted[token] = f32::NAN;
            }
        }
    })
}

fn penalize(settings: &RowSettings, counts: &[u32], logits: &mut [f32]) {
    for (logit, &count) in logits.iter_mut().zip(counts).filter(|(_, count)| **count != 0) {
        *logit = if *logit > 0.0 { *logit / settings.repetition } else { *logit * settings.repetition };
        let drawn = count & !Sample::IN_PROMPT;
        if drawn != 0 {
            *logit -= settings.presence + settings.frequency * drawn as f32;
        }
    }
}

fn hide(mask: &[u32], logits: &mut [f32]) {
    for (logits, word) in logits.chunks_mut(32).zip(mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// `weights` is scratch of the logits' length.
#[inline(always)]
fn draw(settings: &RowSettings, logits: &[f32], weights: &mut [f32]) -> Option<usize> {
    let top = Some(peak(logits, f32::NEG_INFINITY)).filter(|top| top.is_finite())?;
    if settings.scale == 0.0 {
        return logits.iter().position(|&logit| logit == top);
    }
    let mut floor = f32::MIN;
    let top_k = settings.top_k as usize;
    if (1..logits.len()).contains(&top_k) {
        weights.copy_from_slice(logits);
        floor = weights.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1.max(floor);
    }
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = exp((logit - top) * settings.scale * LN_2);
    }

    let (total, mut winner) = race(settings, logits, weights, floor);
    if settings.top_p >= 1.0 {
        return winner;
    }
    loop {
        let floor = logits[winner?].next_up();
        let above = logits.iter().zip(&*weights).map(|(&logit, &weight)| if logit >= floor { weight } else { 0.0 });
        if above.map(f64::from).sum::<f64>() < f64::from(settings.top_p) * total {
            return winner;
        }
        winner = race(settings, logits, weights, floor).1;
    }
}

/// The mass of the tokens whose logits are at least `floor`, and the winner among those of them that min-p keeps.
#[inline(always)]
fn race(settings: &RowSettings, logits: &[f32], weights: &[f32], floor: f32) -> (f64, Option<usize>) {
    let (mut mass, mut best, mut winner) = (0.0, 0.0, None);
    for (token, (&logit, &weight)) in logits.iter().zip(weights).enumerate() {
        if logit < floor {
            continue;
        }
        mass += f64::from(weight);
        // A waiting time is longer than its uniform number, so few tokens need theirs.
        let uniform = settings.uniform(token as u32);
        if weight > best * uniform && weight >= settings.min_p {
            let speed = weight / -(-uniform).ln_1p();
            if speed > best {
                (best, winner) = (speed, Some(token));
            }
        }
    }
    (mass, winner)
}

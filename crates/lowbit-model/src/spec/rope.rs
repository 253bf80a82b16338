//! RoPE, and the ways in which models stretch it over a longer context.

use std::f64::consts::TAU;

use lowbit::Pairing;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    pub base: f32,
    /// In a GGUF file. A folder always pairs channels that are half a head apart.
    pub pairing: Pairing,
    /// The first channels of a head, which are the ones that it rotates.
    pub channels: usize,
    /// Divides every position, or with `yarn` those of the slow pairs.
    pub factor: f32,
    pub yarn: Option<Yarn>,
    /// Multiplies the cosines and sines.
    pub magnitude: f32,
    /// The tensors that divide each pair's frequency besides.
    pub pair_factors: Option<PairFactors>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PairFactors {
    Fixed,
    /// LongRoPE has one tensor for a context of up to this many tokens, and another for a longer one.
    ByContext {
        original_context: usize,
    },
}

/// YaRN spares the pairs that turn more than `fast` times in the original context, slows those that turn fewer than
/// `slow` times by the whole factor, and blends the frequencies of those between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub original_context: usize,
    pub fast: f32,
    pub slow: f32,
    /// Whether the blend begins and ends at whole pairs.
    pub truncate: bool,
}

impl RopeSpec {
    pub fn plain(base: f32, pairing: Pairing, channels: usize) -> Self {
        Self { base, pairing, channels, factor: 1.0, yarn: None, magnitude: 1.0, pair_factors: None }
    }

    /// What `factor` and `yarn` divide the frequency of a pair by.
    pub fn scaling(&self, pair: usize) -> f32 {
        let Some(Yarn { original_context, fast, slow, truncate }) = self.yarn else { return self.factor };
        let pair_that_turns = |times: f32| {
            let period = original_context as f64 / f64::from(times);
            (self.channels / 2) as f64 * (period / TAU).log(self.base.into())
        };
        let (mut first, mut last) = (pair_that_turns(fast), pair_that_turns(slow));
        if truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(self.channels as f64 - 1.0));
        let slowed = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
        blend(self.factor.into(), slowed)
    }

    /// How often a pair turns in so many tokens, before any scaling.
    pub fn turns(&self, pair: usize, tokens: f64) -> f64 {
        tokens * f64::from(self.base).powf(-2.0 * pair as f64 / self.channels as f64) / TAU
    }
}

/// What divides a frequency of which the share `slowed` is divided by `factor`.
pub(crate) fn blend(factor: f64, slowed: f64) -> f32 {
    (1.0 / (slowed / factor + 1.0 - slowed)) as f32
}

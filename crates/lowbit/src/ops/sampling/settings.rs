//! How one row is sampled, and the words in which a device reads that.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::OP;
use crate::Result;
use crate::error::require;

/// How [`Sample`](super::Sample) treats one row. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SampleSettings {
    /// Divides the logits. Zero takes the likeliest token, and of equals the first.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this. One keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this many times as likely as the likeliest. Zero keeps all.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens that are in the prompt or have been
    /// drawn. One changes nothing.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token that has been drawn.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that it has been drawn.
    pub frequency_penalty: f32,
    /// With `draw`, decides the random numbers.
    pub seed: u64,
    /// How many tokens have been drawn with this seed.
    pub draw: u64,
    /// Its row of the [masks](super::Sample::masks) and of the [counts](super::Sample::counts).
    pub slot: u32,
    /// Whether only the tokens that its mask allows can be drawn.
    pub masked: bool,
    /// How many of the likeliest tokens to report, best first, whatever the other settings are.
    pub alternatives: u32,
}

impl Default for SampleSettings {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
            draw: 0,
            slot: 0,
            masked: false,
            alternatives: 0,
        }
    }
}

/// `RowSettings` in sample.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowSettings {
    /// Makes a logit an exponent in base 2. Zero is greedy.
    pub scale: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
    pub keys: [u32; 2],
    pub slot: u32,
    pub flags: u32,
    pub alternatives: u32,
}

pub(super) const MASKED: u32 = 1;
pub(super) const PENALIZED: u32 = 2;

impl SampleSettings {
    /// The length of a row of the op's settings.
    pub const WORDS: usize = size_of::<RowSettings>() / size_of::<u32>();

    /// Whether it needs the op's [counts](super::Sample::counts).
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// A row of the op's settings. A value that is out of range is refused by name.
    pub fn to_words(&self) -> Result<[u32; Self::WORDS]> {
        let Self { temperature, top_p, min_p, repetition_penalty: repetition, .. } = *self;
        let (presence, frequency) = (self.presence_penalty, self.frequency_penalty);
        let fits = (0.0..f32::INFINITY).contains(&temperature);
        require!(fits, Argument, OP, "the temperature must be finite and 0 or more, not {temperature}");
        require!(top_p > 0.0 && top_p <= 1.0, Argument, OP, "top-p must be above 0 and at most 1, not {top_p}");
        require!((0.0..=1.0).contains(&min_p), Argument, OP, "min-p must be from 0 to 1, not {min_p}");
        let fits = repetition > 0.0 && repetition.is_finite();
        require!(fits, Argument, OP, "the repetition penalty must be finite and above 0, not {repetition}");
        require!(presence.is_finite(), Argument, OP, "the presence penalty must be finite, not {presence}");
        require!(frequency.is_finite(), Argument, OP, "the frequency penalty must be finite, not {frequency}");

        let key = split_mix(split_mix(self.seed).wrapping_add(self.draw));
        Ok(bytemuck::cast(RowSettings {
            scale: if temperature == 0.0 { 0.0 } else { (LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX) },
            top_k: self.top_k,
            top_p,
            min_p,
            repetition,
            presence,
            frequency,
            keys: [key as u32, (key >> 32) as u32],
            slot: self.slot,
            flags: u32::from(self.masked) * MASKED + u32::from(self.has_penalties()) * PENALIZED,
            alternatives: self.alternatives,
        }))
    }
}

impl RowSettings {
    /// A token's number in (0, 1), of which its waiting time is `−ln(1 − number)`. sample.cu has the same.
    #[inline(always)]
    pub fn uniform(&self, token: u32) -> f32 {
        let bits = mix(mix(token ^ self.keys[0]).wrapping_add(self.keys[1]));
        ((bits as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down())
    }
}

/// SplitMix64's output function, so that neighbouring seeds give unrelated keys.
fn split_mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

/// MurmurHash3's finalizer.
#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85EB_CA6B);
    let x = (x ^ x >> 13).wrapping_mul(0xC2B2_AE35);
    x ^ x >> 16
}

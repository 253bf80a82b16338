//! The fields that the two kinds of completion share.

use axum::http::StatusCode;
use lowbit_model::{Request, Sampler};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

use crate::Shared;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, OneOrMany};

/// The most choices of one request, over all its prompts.
pub const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;

pub struct Settings {
    sampler: Sampler,
    seed: u64,
    pub max_tokens: Option<usize>,
    /// The choices of each prompt.
    pub n: usize,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    pub stream: bool,
    pub include_usage: bool,
    /// How many alternatives each token comes with, if it comes with log-probabilities.
    pub log_probs: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    /// Padding in a chunk, which changes no reply.
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: Option<bool>,
}

impl Settings {
    pub fn take(fields: &mut Fields, shared: &Shared) -> Result<Self> {
        let recommended = shared.server.recommended;
        let temperature = fields.within("temperature", 0.0..=2.0)?.or(recommended.temperature).unwrap_or(1.0);
        // Zero leaves the likeliest token.
        let top_p = fields.within("top_p", 0.0..=1_f32)?.or(recommended.top_p).unwrap_or(1.0).max(f32::MIN_POSITIVE);
        let top_k = fields.within("top_k", -1..=i32::MAX)?.or(recommended.top_k).unwrap_or(0).max(0) as u32;
        let min_p = fields.within("min_p", 0.0..=1.0)?.or(recommended.min_p).unwrap_or(0.0);
        let repetition = fields.within("repetition_penalty", 0.01..=100.0)?.or(recommended.repetition_penalty);
        let presence = fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let frequency = fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let sampler = || {
            let sampler = Sampler::new(temperature, top_p, Some(0))?.top_k(top_k).min_p(min_p)?;
            sampler
                .repetition_penalty(repetition.unwrap_or(1.0))?
                .presence_penalty(presence)?
                .frequency_penalty(frequency)
        };

        let stops: Vec<String> = fields.optional::<OneOrMany<_>>("stop")?.map(Vec::from).unwrap_or_default();
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("the limit is {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"),
            ));
        }
        let seed = fields.within::<i128>("seed", i64::MIN.into()..=u64::MAX.into())?;
        let stream_options: StreamOptions = fields.optional("stream_options")?.unwrap_or_default();
        Ok(Self {
            sampler: sampler().map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause))?,
            seed: seed.map_or_else(|| SmallRng::from_os_rng().random(), |seed| seed as u64),
            max_tokens: fields.within("max_tokens", 1..=usize::MAX)?,
            n: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            stops,
            ignore_eos: fields.optional("ignore_eos")?.unwrap_or(false),
            stream: fields.optional("stream")?.unwrap_or(false),
            include_usage: stream_options.include_usage.unwrap_or(false),
            log_probs: None,
        })
    }

    /// What the engine is asked for the choice of this number among a prompt's.
    pub fn request(&self, shared: &Shared, prompt: Vec<u32>, choice: usize) -> Request {
        let mut request = Request::new(prompt, self.max_tokens.unwrap_or(usize::MAX));
        // Far apart, so that a choice is not the first choice of the next seed.
        request.sampler = self.sampler.clone().seed(self.seed ^ (choice as u64).reverse_bits());
        request.alternatives = self.log_probs.unwrap_or(0);
        if !self.ignore_eos {
            request.end_tokens = shared.server.tokenizer.end_tokens().collect();
        }
        request
    }
}

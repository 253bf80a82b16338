//! How a sequence's tokens are chosen.

use lowbit::{Device, SampleSettings, Stream, View};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::sampling::Sampling;
use crate::{Error, Result};

/// The settings of [`lowbit::Sample`] for one sequence, and how many tokens have been drawn with them.
///
/// The same seed and logits give the same tokens, whatever other sequences are sampled beside them.
#[derive(Clone, Debug)]
pub struct Sampler {
    pub(crate) settings: SampleSettings,
}

impl Sampler {
    /// Always takes the likeliest token, and of equals the first.
    pub fn greedy() -> Self {
        Self { settings: SampleSettings::default() }
    }

    /// Draws from the fewest likeliest tokens whose probabilities at `temperature` add up to `top_p`.
    ///
    /// A temperature of zero is greedy. Without a seed the system gives one.
    pub fn new(temperature: f32, top_p: f32, seed: Option<u64>) -> Result<Self> {
        Self::greedy().with(|settings| {
            settings.temperature = temperature;
            settings.top_p = top_p;
            settings.seed = seed.unwrap_or_else(|| SmallRng::from_os_rng().random());
        })
    }

    /// Starts again from another seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self.settings.draw = 0;
        self
    }

    /// Keeps only the `k` likeliest tokens, before top-p. Zero keeps all.
    pub fn top_k(mut self, k: u32) -> Self {
        self.settings.top_k = k;
        self
    }

    /// Keeps only the tokens that are at least `p` times as likely as the likeliest.
    pub fn min_p(self, p: f32) -> Result<Self> {
        self.with(|settings| settings.min_p = p)
    }

    /// Divides the positive logits of the tokens in the prompt and the reply so far, and multiplies the negative ones.
    pub fn repetition_penalty(self, penalty: f32) -> Result<Self> {
        self.with(|settings| settings.repetition_penalty = penalty)
    }

    /// Lowers the logit of each token that is in the reply so far.
    pub fn presence_penalty(self, penalty: f32) -> Result<Self> {
        self.with(|settings| settings.presence_penalty = penalty)
    }

    /// Lowers a token's logit for each time that it is in the reply so far.
    pub fn frequency_penalty(self, penalty: f32) -> Result<Self> {
        self.with(|settings| settings.frequency_penalty = penalty)
    }

    /// Chooses an index into `logits`, on the host. Penalties see no earlier tokens here.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        if logits.is_empty() {
            return Err(Error::Argument("there are no logits to sample from".into()));
        }
        let stream = Device::cpu().stream()?;
        let mut sampling = Sampling::new(&stream, logits.len(), 1, 0)?;
        sampling.set_history(&stream, 0, &[], &[])?;
        self.draw(&mut sampling, &stream, View::from_slice(logits, [1, logits.len()])?)?.ok_or(Error::NotFinite)
    }

    /// Draws from one row of logits and waits for the token. There is none if they are not numbers.
    pub(crate) fn draw(&mut self, sampling: &mut Sampling, stream: &Stream, logits: View) -> Result<Option<u32>> {
        sampling.run(stream, logits, &[self.settings])?;
        self.settings.draw += 1;
        sampling.fetch(stream)?;
        Ok(sampling.result(0, 0).map(|token| token.id))
    }

    fn with(mut self, change: impl FnOnce(&mut SampleSettings)) -> Result<Self> {
        change(&mut self.settings);
        match self.settings.to_words() {
            Ok(_) => Ok(self),
            Err(lowbit::Error::Argument { reason, .. }) => Err(Error::Argument(reason)),
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frequencies(temperature: f32, top_p: f32) -> [f64; 4] {
        let logits = [0.15f32, 0.5, 0.05, 0.3].map(f32::ln);
        let mut sampler = Sampler::new(temperature, top_p, Some(1)).unwrap();
        let mut shares = [0.0; 4];
        (0..20_000).for_each(|_| shares[sampler.sample(&logits).unwrap() as usize] += 1.0 / 20_000.0);
        shares
    }

    #[test]
    fn draws_follow_the_distribution() {
        for (temperature, top_p, weights) in [
            (1.0, 1.0, [0.15, 0.5, 0.05, 0.3]),
            (0.5, 1.0, [0.0225, 0.25, 0.0025, 0.09]),
            (1.0, 0.7, [0.0, 0.5, 0.0, 0.3]),
            (1.0, 1e-9, [0.0, 1.0, 0.0, 0.0]),
            (1e-40, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (0.0, 0.9, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let total: f64 = weights.iter().sum();
            for (got, weight) in frequencies(temperature, top_p).into_iter().zip(weights) {
                assert!(
                    (got - weight / total).abs() < 0.012 && (got == 0.0) == (weight == 0.0),
                    "{temperature} {top_p}"
                );
            }
        }
    }

    #[test]
    fn the_seed_decides_the_draws() {
        let draws = |seed| {
            let mut sampler = Sampler::new(1.0, 0.95, Some(seed)).unwrap();
            (0..32).map(|_| sampler.sample(&[0.0; 100]).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(draws(7), draws(7));
        assert_ne!(draws(7), draws(8));
    }

    #[test]
    fn bad_values_are_refused() {
        for (temperature, top_p) in
            [(-1.0, 1.0), (f32::NAN, 1.0), (f32::INFINITY, 1.0), (1.0, 0.0), (1.0, 1.5), (1.0, f32::NAN)]
        {
            assert!(matches!(Sampler::new(temperature, top_p, None), Err(Error::Argument(_))));
        }
        assert!(matches!(Sampler::greedy().sample(&[0.0, f32::NAN]), Err(Error::NotFinite)));
    }
}

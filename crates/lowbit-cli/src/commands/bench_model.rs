//! The suite `model` of `bench`: whole steps of the engine, sampling included.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use lowbit::bench::{Limits, Options};
use lowbit::{DeviceKind, Stream};
use lowbit_model::{Checkpoint, Engine, EngineOptions, Error, Finish, LoadOptions, Model, Request, RequestId, Sampler};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::args::open_model;
use crate::progress::{Bar, warn};

/// Each one's name, recipe and settings.
const MODELS: [(&str, &str, &str); 4] = [
    (
        "Llama-3-8B",
        "q4_k_m",
        r#"{ "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
             "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
             "max_position_embeddings": 8192, "rope_theta": 5e5 }"#,
    ),
    (
        "Qwen3-30B-A3B",
        "q4_k_m",
        r#"{ "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768,
             "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true,
             "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
             "max_position_embeddings": 40960, "rope_theta": 1e6 }"#,
    ),
    (
        "Qwen3.5-27B",
        "q4_k_m",
        r#"{ "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408,
             "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_key_heads": 16,
             "linear_num_value_heads": 48, "vocab_size": 248320, "max_position_embeddings": 262144,
             "rope_theta": 1e7 }"#,
    ),
    (
        "gpt-oss-20b",
        "mxfp4_moe",
        r#"{ "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880,
             "num_local_experts": 32, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 201088 }"#,
    ),
];

/// With a temperature, as a server's users mostly have it.
const TOP_P: f32 = 0.95;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// For the suite model: keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// For the suite model: the numbers of sequences that decode together [default: 1]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    sequences: Vec<u16>,
    /// For the suite model: the temperature, with a top-p of 0.95 [default: greedy]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
}

impl ModelArgs {
    pub fn is_used(&self) -> bool {
        self.layers.is_some() || !self.sequences.is_empty() || self.temp.is_some()
    }
}

/// One timed step, or the steps of one prompt.
struct Pass {
    op: &'static str,
    tokens: usize,
    /// The tokens that each sequence had in the cache before.
    cached: usize,
    seconds: f64,
}

pub struct Suite<'a> {
    pub stream: &'a Stream,
    pub limits: &'a Limits,
    pub options: &'a Options,
    pub args: &'a ModelArgs,
    pub as_json: bool,
}

impl Suite<'_> {
    /// Times `model`, which may be the name of one of the random ones, or else all of those.
    pub fn run(&self, model: Option<&str>) -> Result<()> {
        if !self.as_json {
            let titles = ["model", "layers", "op", "tokens", "cached", "ms", "tokens/s", "read, ms", "limit"];
            writeln!(io::stdout(), "{}", row(titles.map(String::from)))?;
        }
        let is_wanted = |(name, ..): &(&str, &str, &str)| model.is_none_or(|model| model.eq_ignore_ascii_case(name));
        if let Some(model) = model.filter(|_| !MODELS.iter().any(is_wanted)) {
            return self.time(model, None, open_model(Path::new(model))?);
        }
        let mut timed = 0;
        for (name, recipe, config) in MODELS.into_iter().filter(is_wanted) {
            match self.time(name, Some(recipe), Checkpoint::random(config, recipe.parse()?)?) {
                Ok(()) => timed += 1,
                Err(error) if matches!(error.downcast_ref(), Some(Error::OutOfMemory { .. })) => {
                    warn(format_args!("{name} is skipped: {error}"));
                }
                Err(error) => return Err(error),
            }
        }
        ensure!(timed > 0, "no model fits in the free memory; --layers makes them smaller");
        Ok(())
    }

    fn time(&self, name: &str, format: Option<&str>, mut checkpoint: Checkpoint) -> Result<()> {
        let on_cpu = self.stream.device().kind() == DeviceKind::Cpu;
        let (default_prompt, prefills, steps) = if on_cpu { (32, 1, 9) } else { (512, 7, 65) };
        let prompts = if self.options.tokens.is_empty() { &[default_prompt][..] } else { &self.options.tokens };
        let batches = if self.args.sequences.is_empty() { &[1][..] } else { &self.args.sequences };
        let sampler = Sampler::new(self.args.temp.unwrap_or(0.0), TOP_P, Some(0))?;
        if let Some(layers) = self.args.layers {
            checkpoint.keep_layers(layers)?;
        }
        let mut load = LoadOptions::default().activations(self.options.activations);
        if let Some(dtype) = self.options.dtype {
            load = load.dtype(dtype);
        }
        let model = Model::load(self.stream, &checkpoint, load, &Bar::default())?;

        let mut random = SmallRng::seed_from_u64(0);
        for &prompt in prompts {
            for (index, sequences) in batches.iter().copied().map(usize::from).enumerate() {
                // The first sequences decode while the prompts of the others run.
                let context = prompt + steps + 4 + sequences * prompt.div_ceil(256);
                let options = EngineOptions::default().context(context).parallel(sequences).cache_tokens(usize::MAX);
                let engine = Engine::new(&model, self.stream, options)?;
                ensure!(
                    engine.parallel() == sequences,
                    "the free memory holds {} sequences of {name}",
                    engine.parallel()
                );
                let (vocab, sampler) = (model.config().vocab as u32, sampler.clone());
                let mut timer = Timer { engine, sampler, random: &mut random, vocab, prompt };
                if index == 0 {
                    let seconds = median_seconds(prefills, || timer.prefill())?;
                    self.print(name, format, &checkpoint, Pass { op: "prefill", tokens: prompt, cached: 0, seconds })?;
                }
                let seconds = timer.decode(sequences, steps)?;
                self.print(
                    name,
                    format,
                    &checkpoint,
                    Pass { op: "decode", tokens: sequences, cached: prompt, seconds },
                )?;
            }
        }
        Ok(())
    }

    fn print(&self, name: &str, format: Option<&str>, checkpoint: &Checkpoint, pass: Pass) -> Result<()> {
        let Pass { op, tokens, cached, seconds } = pass;
        let layers = checkpoint.config().layers;
        let rate = tokens as f64 / seconds;
        let bytes = checkpoint.bytes_read(tokens);
        let read = bytes as f64 / self.limits.bandwidth;
        let line = if self.as_json {
            let line = json!({
                "op": op, "model": name, "format": format, "layers": layers, "m": tokens, "cached": cached,
                "us": seconds * 1e6, "tokens_per_s": rate, "bytes": bytes, "read_us": read * 1e6,
            });
            line.to_string()
        } else {
            let [layers, tokens, cached] = [layers, tokens, cached].map(|count| count.to_string());
            let share = format!("{:.0} %", 100.0 * read / seconds);
            let [time, rate, read] = [seconds * 1e3, rate, read * 1e3].map(|figure| format!("{figure:.2}"));
            row([name.into(), layers, op.into(), tokens, cached, time, rate, read, share])
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }
}

fn row([model, layers, op, tokens, cached, time, rate, read, share]: [String; 9]) -> String {
    format!("{model:<14} {layers:>6} {op:<8} {tokens:>6} {cached:>6} {time:>9} {rate:>9} {read:>9} {share:>6}")
}

/// Feeds an engine random prompts, so that sequences share no pages and meet different experts.
struct Timer<'a> {
    engine: Engine<'a>,
    sampler: Sampler,
    random: &'a mut SmallRng,
    vocab: u32,
    /// The tokens in each.
    prompt: usize,
}

impl Timer<'_> {
    /// From a prompt to its first token on the host.
    fn prefill(&mut self) -> Result<()> {
        self.add(1)?;
        while !self.engine.is_idle() {
            self.step()?;
        }
        Ok(())
    }

    /// The seconds of a step in which all sequences decode.
    fn decode(&mut self, sequences: usize, steps: usize) -> Result<f64> {
        let mut last = None;
        for _ in 0..sequences {
            last = Some(self.add(usize::MAX)?);
        }
        while self.step()?.into_iter().all(|request| Some(request) != last) {}
        median_seconds(steps, || {
            ensure!(self.step()?.len() == sequences, "a sequence did not decode in every step");
            Ok(())
        })
    }

    fn add(&mut self, max_tokens: usize) -> Result<RequestId> {
        let prompt = (0..self.prompt).map(|_| self.random.random_range(0..self.vocab)).collect();
        let mut request = Request::new(prompt, max_tokens);
        request.sampler = self.sampler.clone().seed(self.random.random());
        Ok(self.engine.add(request)?)
    }

    /// The requests that got a token.
    fn step(&mut self) -> Result<Vec<RequestId>> {
        let mut requests = Vec::new();
        for event in self.engine.step()? {
            if let Some(Finish::Failed(error)) = event.finish {
                bail!(error);
            }
            requests.push(event.request);
        }
        Ok(requests)
    }
}

/// A first round, which compiles and captures, is not counted.
fn median_seconds(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let times = (0..rounds).map(|_| {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    });
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[rounds / 2].as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_models_have_their_published_numbers_of_weights() {
        let published = [(8.03, 7.50), (30.53, 3.04), (26.90, 25.62), (20.91, 3.61)];
        for ((name, _, config), (all, active)) in MODELS.into_iter().zip(published) {
            let checkpoint = Checkpoint::random(config, "f32".parse().unwrap()).unwrap();
            // A step reads one row of the embedding, which the published 8.03 and 3.3 billion count whole.
            for (tokens, billions) in [(usize::MAX, all), (1, active)] {
                assert!((checkpoint.bytes_read(tokens) as f64 / 4e9 - billions).abs() < 0.01, "{name}");
            }
        }
    }
}

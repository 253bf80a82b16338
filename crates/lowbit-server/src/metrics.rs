//! What `/metrics` reports.

use axum::http::header;
use axum::response::IntoResponse;
use lowbit_model::EngineStats;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub struct Metrics {
    registry: Registry,
    pub sequences: Counter,
    pub cancelled: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub first_token_seconds: Histogram,
    preemptions: Counter,
    running: Gauge,
    waiting: Gauge,
    cache_used: Gauge,
    cache_capacity: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }

        let mut registry = Registry::with_prefix("lowbit");
        let first_token_seconds = Histogram::new(exponential_buckets(0.005, 2.0, 16));
        registry.register("time_to_first_token_seconds", "From joining the queue", first_token_seconds.clone());
        Self {
            sequences: add(&mut registry, "requests", "Sequences that were asked for, one for each choice"),
            cancelled: add(&mut registry, "requests_cancelled", "Sequences that a stop string or their client ended"),
            prompt_tokens: add(&mut registry, "prompt_tokens", "Tokens in the prompts that have run"),
            cached_tokens: add(&mut registry, "prompt_tokens_cached", "Those of them that were in the KV cache"),
            generated_tokens: add(&mut registry, "generation_tokens", "Tokens that were drawn"),
            preemptions: add(&mut registry, "preemptions", "Times that a sequence gave up its pages"),
            running: add(&mut registry, "requests_running", "Sequences that have pages"),
            waiting: add(&mut registry, "requests_waiting", "Sequences in the queue"),
            cache_used: add(&mut registry, "kv_cache_used_tokens", "Room in the pages of running sequences"),
            cache_capacity: add(&mut registry, "kv_cache_capacity_tokens", "Room in the KV cache"),
            first_token_seconds,
            registry,
        }
    }

    pub fn update(&self, stats: EngineStats) {
        self.preemptions.inc_by(stats.preemptions - self.preemptions.get());
        self.running.set(stats.running as i64);
        self.waiting.set(stats.waiting as i64);
        self.cache_used.set(stats.cache_used as i64);
        self.cache_capacity.set(stats.cache_capacity as i64);
    }

    pub fn report(&self) -> impl IntoResponse + use<> {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    }
}

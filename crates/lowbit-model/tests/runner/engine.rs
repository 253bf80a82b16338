//! Many sequences at once, against each of them alone.

use std::collections::BTreeMap;

use lowbit::{DType, Device, Stream};
use lowbit_model::{
    Checkpoint, Constraint, Engine, EngineOptions, Error, Finish, LoadOptions, Model, Request, RequestId, Result,
    Sampler, Token,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::assert_refused;
use crate::forward::{assert_close, tokens};
use crate::reference;
use crate::tiny::{Tiny, VOCAB};

fn load(tiny: &Tiny, device: &str, options: LoadOptions) -> (Model, Stream) {
    let stream = device.parse::<Device>().unwrap().stream().unwrap();
    (Model::load(&stream, &Checkpoint::open(tiny.save(1).path()).unwrap(), options, &()).unwrap(), stream)
}

#[derive(Default)]
pub struct Reply {
    pub tokens: Vec<Token>,
    finish: Option<Finish>,
    pub cached_tokens: usize,
}

impl Reply {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

type Replies = BTreeMap<RequestId, Reply>;

fn step(engine: &mut Engine, replies: &mut Replies) {
    for event in engine.step().unwrap() {
        let reply = replies.entry(event.request).or_default();
        assert!(reply.finish.is_none(), "an event came after the last");
        reply.tokens.extend(event.token);
        (reply.finish, reply.cached_tokens) = (event.finish, event.cached_tokens);
    }
}

pub fn finish(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
    let mut replies = Replies::new();
    for request in requests {
        engine.add(request).unwrap();
    }
    while !engine.is_idle() {
        step(engine, &mut replies);
    }
    replies.into_values().collect()
}

fn alone(model: &Model, stream: &Stream, prompt: &[u32], len: usize, mut sampler: Sampler) -> Vec<u32> {
    let mut session = model.session(stream).unwrap();
    session.prompt(prompt).unwrap();
    session.generate(&mut sampler).take(len).map(Result::unwrap).collect()
}

/// Requests come, go and share the starts of their prompts, in a cache that holds few of them.
fn churn(model: &Model, stream: &Stream, requests: usize, longest_prompt: usize, longest_reply: usize) {
    let options = EngineOptions::default().context(256).parallel(6).cache_tokens(384).step_tokens(50);
    let mut engine = Engine::new(model, stream, options).unwrap();
    let (mut random, common) = (SmallRng::seed_from_u64(7), tokens(longest_prompt));
    let (mut asked, mut replies, mut cancelled) = (BTreeMap::new(), Replies::new(), Vec::new());
    while asked.len() < requests || !engine.is_idle() {
        if asked.len() < requests && random.random_bool(0.4) {
            let mut prompt = common[..random.random_range(longest_prompt / 4..longest_prompt)].to_vec();
            prompt.push(random.random_range(0..VOCAB as u32));
            let warm = Sampler::new(0.9, 0.9, Some(random.random())).unwrap().top_k(50);
            let penalized = warm.clone().repetition_penalty(1.3).unwrap().frequency_penalty(0.5).unwrap();
            let mut request = Request::new(prompt, random.random_range(1..=longest_reply));
            request.sampler = [Sampler::greedy(), warm, penalized][asked.len() % 3].clone();
            let expected = alone(model, stream, &request.prompt, request.max_tokens, request.sampler.clone());
            asked.insert(engine.add(request).unwrap(), expected);
        }
        if random.random_bool(0.03) {
            let victim = asked.keys().nth(random.random_range(0..requests)).copied();
            cancelled.extend(victim.filter(|&id| engine.cancel(id)));
        }
        step(&mut engine, &mut replies);
    }
    for (id, expected) in asked {
        let reply = replies.entry(id).or_default();
        if cancelled.contains(&id) {
            assert!(reply.finish.is_none() && expected.starts_with(&reply.ids()));
        } else {
            assert!(matches!(reply.finish, Some(Finish::Length)), "{:?}", reply.finish);
            assert_eq!(reply.ids(), expected, "{id:?}");
        }
    }
    let stats = engine.stats();
    assert!(stats.cache_used == 0 && stats.preemptions > 0, "{stats:?}");
    assert!(replies.values().any(|reply| reply.cached_tokens > 0));
}

#[test]
fn a_reply_does_not_depend_on_what_runs_beside_it() {
    for (architecture, recipe) in [("llama", "q4_k_m"), ("gpt2", "f32"), ("granitemoe", "q8_0")] {
        let options = LoadOptions::default().recipe(recipe.parse().unwrap());
        let (model, stream) = load(&Tiny::new(architecture, 256), "cpu", options);
        churn(&model, &stream, 40, 160, 90);
    }
}

#[test]
fn on_the_cpu_a_batch_changes_no_bit() {
    for (architecture, recipe) in [("llama", "q4_k_m"), ("qwen3", "bf16"), ("granitemoe", "q4_k_m")] {
        let options = LoadOptions::default().recipe(recipe.parse().unwrap());
        let (model, stream) = load(&Tiny::new(architecture, 256), "cpu", options);
        let requests = || (1..8).map(|n| Request::new(tokens(150)[n..20 * n].to_vec(), 5));
        let [together, in_turn] = [(7, 100), (1, 512)].map(|(parallel, step_tokens)| {
            let options = EngineOptions::default().parallel(parallel).step_tokens(step_tokens);
            let replies = finish(&mut Engine::new(&model, &stream, options).unwrap(), requests());
            Vec::from_iter(replies.into_iter().map(|reply| reply.tokens))
        });
        assert_eq!(together, in_turn, "{architecture}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_replies_do_not_depend_on_what_runs_beside_them() {
    let (model, stream) = load(&Tiny::new("granitemoe", 256), "cuda:0", LoadOptions::default().dtype(DType::F32));
    churn(&model, &stream, 60, 160, 90);
}

/// Three sequences make a padded graph, and the longest prompt fills a page.
fn matches_the_reference(device: &str, dtype: DType, lens: [usize; 3], bound: f64) {
    let tiny = Tiny::new("llama", 128);
    let (model, stream) = load(&tiny, device, LoadOptions::default().dtype(dtype));
    let mut engine = Engine::new(&model, &stream, EngineOptions::default().parallel(3)).unwrap();
    let prompts = lens.map(|len| tokens(len + 5)[len % 5..][..len].to_vec());
    let requests = prompts.iter().zip(3..).map(|(prompt, len)| {
        let mut request = Request::new(prompt.clone(), len);
        request.alternatives = 2;
        request
    });
    for (reply, (prompt, len)) in finish(&mut engine, requests).iter().zip(prompts.iter().zip(3..)) {
        assert_eq!(reply.tokens.len(), len);
        let logits = reference::logits(&tiny, &[&prompt[..], &reply.ids()].concat());
        let (mut got, mut expected) = (Vec::new(), Vec::new());
        for (token, logits) in reply.tokens.iter().zip(&logits[prompt.len() - 1..]) {
            assert_eq!(token.alternatives[0], (token.id, token.log_prob));
            let log_total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            got.extend(token.alternatives.iter().map(|&(_, log_prob)| f64::from(log_prob)));
            expected.extend(token.alternatives.iter().map(|&(id, _)| logits[id as usize] - log_total));
        }
        assert_close(&got, &expected, bound, device);
    }
}

#[test]
fn log_probabilities_match_the_reference() {
    matches_the_reference("cpu", DType::F32, [1, 70, 130], 1e-5);
    matches_the_reference("sim:sm_80", DType::F16, [1, 5, 127], 1e-2);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_log_probabilities_match_the_reference() {
    for lens in [[1, 5, 127], [300, 129, 511], [1, 1, 640]] {
        matches_the_reference("cuda:0", DType::F16, lens, 1e-2);
    }
}

#[test]
fn a_short_prompt_passes_long_ones() {
    let (model, stream) = load(&Tiny::new("llama", 128), "cpu", LoadOptions::default());
    let mut engine = Engine::new(&model, &stream, EngineOptions::default().step_tokens(32)).unwrap();
    let [_, twin, short] = [300, 300, 10].map(|len| engine.add(Request::new(tokens(len), 1)).unwrap());
    let mut replies = Replies::new();
    step(&mut engine, &mut replies);
    assert_eq!(Vec::from_iter(replies.keys()), [&short]);
    while !engine.is_idle() {
        step(&mut engine, &mut replies);
    }
    assert_eq!(replies[&twin].cached_tokens, 256);
}

#[test]
fn a_long_prompt_does_not_stall_a_reply_and_is_shared_by_its_twin() {
    let (model, stream) = load(&Tiny::new("llama", 128), "cpu", LoadOptions::default());
    let mut engine = Engine::new(&model, &stream, EngineOptions::default().step_tokens(32)).unwrap();
    let mut replies = Replies::new();
    let [short, long, twin] =
        [vec![1], tokens(300), tokens(300)].map(|prompt| engine.add(Request::new(prompt, 20)).unwrap());
    for steps in 1..=20 {
        step(&mut engine, &mut replies);
        assert_eq!(replies[&short].tokens.len(), steps);
    }
    assert_eq!([long, twin].map(|id| replies[&id].cached_tokens), [0, 256]);
    assert!(replies[&long].tokens.starts_with(&replies[&twin].tokens));
}

/// Allows the token after the one before, up to some number, and then fails or allows nothing.
struct CountUp {
    next: u32,
    last: u32,
    fails: bool,
}

impl Constraint for CountUp {
    fn allow(&mut self, mask: &mut [u32]) -> Result<()> {
        if self.next <= self.last {
            mask[self.next as usize / 32] |= 1 << (self.next % 32);
        } else if self.fails {
            return Err(Error::Argument("past the last".into()));
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.next = token + 1;
        Ok(())
    }
}

#[test]
fn a_request_ends_or_fails_alone() {
    for device in ["cpu", "sim:sm_80"] {
        let (model, stream) = load(&Tiny::new("llama", 128), device, LoadOptions::default());
        let mut engine = Engine::new(&model, &stream, EngineOptions::default().context(6).parallel(4)).unwrap();
        let counting = |last, fails, end_token| {
            let mut request = Request::new(vec![1, 2], 100);
            request.constraint = Some(Box::new(CountUp { next: 31, last, fails }));
            request.end_tokens = vec![end_token];
            request
        };
        let requests = [counting(32, true, 0), counting(31, false, 0), counting(99, true, 33), counting(99, true, 0)];
        let replies = finish(&mut engine, requests);
        let outcomes = Vec::from_iter(replies.iter().map(|reply| format!("{:?} {:?}", reply.ids(), reply.finish)));
        let expected = [
            "[31, 32] Some(Failed(Argument(\"past the last\")))",
            "[31] Some(Failed(NoToken))",
            "[31, 32, 33] Some(End)",
            "[31, 32, 33, 34] Some(Length)",
        ];
        assert_eq!(outcomes, expected, "{device}");
    }
}

#[test]
fn what_cannot_be_served_is_refused_with_its_sizes() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.config["max_position_embeddings"] = (1 << 30).into();
    let (model, stream) = load(&tiny, "sim:sm_80", LoadOptions::default());
    let (new, options) = (|options| Engine::new(&model, &stream, options), EngineOptions::default().parallel(1));
    assert_refused(new(options.context(1 << 28)), "131072 MiB are needed for a KV cache of 268435456 tokens");
    assert_refused(new(options.context(300).cache_tokens(256)), "256 tokens cannot hold a context of 300");
    assert_refused(new(options.parallel(0)), "not 0");

    let mut engine = new(options.cache_tokens(256)).unwrap();
    assert_eq!(engine.context(), 256);
    assert_refused(engine.add(Request::new(tokens(256), 1)), "context of 256");
    assert_refused(engine.add(Request::new(Vec::new(), 1)), "empty");
    assert_refused(engine.add(Request::new(vec![VOCAB as u32], 1)), "outside the vocabulary");
    assert_refused(engine.add(Request::new(vec![1], 0)), "at least one token");

    let huge = r#"{ "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672,
        "num_attention_heads": 64, "vocab_size": 128256 }"#;
    let huge = Checkpoint::random(huge, "q4_k_m".parse().unwrap()).unwrap();
    assert_refused(Model::load(&stream, &huge, LoadOptions::default(), &()), "MiB are needed for the model's weights");
}

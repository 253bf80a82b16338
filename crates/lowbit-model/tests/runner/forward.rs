//! The runner's logits against the reference, on every device that needs no hardware.

use std::path::Path;

use lowbit::{Activations, DType, Device};
use lowbit_formats::Format;
use lowbit_model::{Checkpoint, Chunks, Hub, LoadOptions, Model, Sampler, Session, perplexity};

use crate::checkpoint::{convert, with_one_format_changed};
use crate::reference::Route;
use crate::tiny::{ARCHITECTURES, CONTEXT, EXPERTS, Tiny, VOCAB};
use crate::{assert_refused, reference};

pub fn tokens(count: usize) -> Vec<u32> {
    (0..count).map(|i| ((i * i * 31 + i * 7 + 3) % VOCAB) as u32).collect()
}

pub fn with_session<T>(path: &Path, device: &str, options: LoadOptions, work: impl FnOnce(&mut Session) -> T) -> T {
    let stream = device.parse::<Device>().unwrap().stream().unwrap();
    let model = Model::load(&stream, &Checkpoint::open(path).unwrap(), options, &()).unwrap();
    work(&mut model.session(&stream).unwrap())
}

/// The logits after each token: the first `at_once` as a prompt, and the rest one by one.
pub fn logits(session: &mut Session, tokens: &[u32], at_once: usize) -> Vec<f64> {
    let mut all = Vec::new();
    session.append_with(&tokens[..at_once], |_, logits| all.extend(logits)).unwrap();
    for &token in &tokens[at_once..] {
        session.append(&[token]).unwrap();
        let logits = session.logits().unwrap();
        assert_eq!(session.sample(&mut Sampler::greedy()).unwrap(), Sampler::greedy().sample(&logits).unwrap());
        all.extend(logits);
    }
    all.into_iter().map(f32::into).collect()
}

/// Relative, in the Euclidean norm.
pub fn error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let squares: f64 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

#[track_caller]
pub fn assert_close(got: &[f64], expected: &[f64], bound: f64, what: &str) {
    let error = error(got, expected);
    assert!(error <= bound, "{what}: the error is {error:e}");
}

#[test]
fn every_architecture_matches_the_reference_from_a_folder_and_from_gguf() {
    let tokens = tokens(40);
    for architecture in ARCHITECTURES {
        let tiny = Tiny::new(architecture, 256);
        let (dir, expected) = (tiny.save(2), reference::logits(&tiny, &tokens).concat());
        for path in [dir.path(), &convert(dir.path(), "f32").0] {
            let got = with_session(path, "cpu", LoadOptions::default(), |session| logits(session, &tokens, 33));
            assert_close(&got, &expected, 1e-5, architecture);
        }
    }
}

#[test]
fn a_long_prompt_is_chunked_and_the_cache_grows_to_the_context() {
    let (tiny, tokens) = (Tiny::new("llama", 128), tokens(CONTEXT));
    let expected = reference::logits(&tiny, &tokens).concat();
    for at_once in [3, CONTEXT - 3] {
        with_session(tiny.save(1).path(), "cpu", LoadOptions::default(), |session| {
            assert_close(&logits(session, &tokens, at_once), &expected, 1e-4, "the whole context");
            assert_refused(session.append(&[0]), "701 tokens do not fit the model's context of 700");
        });
    }
}

#[test]
fn a_new_prompt_reuses_what_it_shares_with_the_old() {
    let (tiny, old) = (Tiny::new("gpt2", 128), tokens(20));
    with_session(tiny.save(1).path(), "cpu", LoadOptions::default(), |session| {
        assert_refused(session.logits(), "no token");
        let forked = [&old[..12], &[1, 2, 3]].concat();
        for (prompt, evaluated) in [(&old[..], 20), (&forked, 3), (&forked, 1), (&old[..5], 1)] {
            assert_eq!(session.prompt(prompt).unwrap(), evaluated);
            let got = Vec::from_iter(session.logits().unwrap().into_iter().map(f64::from));
            assert_close(&got, reference::logits(&tiny, prompt).last().unwrap(), 1e-5, "after a new prompt");
        }
        assert_refused(session.append(&[VOCAB as u32]), "token 275");
        assert_refused(session.prompt(&[]), "empty");
    });
}

#[test]
fn encoding_at_load_is_the_same_as_loading_the_encoded_file() {
    let tokens = tokens(12);
    for architecture in ARCHITECTURES {
        let tiny = Tiny::new(architecture, 256);
        let dir = tiny.save(1);
        let run = |path: &Path, options| with_session(path, "cpu", options, |session| logits(session, &tokens, 9));
        let at_load = run(dir.path(), LoadOptions::default().recipe("q4_k_m".parse().unwrap()));
        assert_eq!(at_load, run(&convert(dir.path(), "q4_k_m").0, LoadOptions::default()), "{architecture}");
        assert_close(&at_load, &reference::logits(&tiny, &tokens).concat(), 0.25, architecture);
    }
}

/// The prompt ends short of the cache's first size, so the steps after it make the cache grow.
#[test]
fn a_cache_costs_what_its_type_rounds_off_and_survives_growing() {
    let (tiny, tokens) = (Tiny::new("llama", 128), tokens(260));
    let (dir, expected) = (tiny.save(1), reference::logits(&tiny, &tokens).concat());
    let run = |options| with_session(dir.path(), "cpu", options, |session| logits(session, &tokens, 250));
    let (unrounded, last) = (run(LoadOptions::default()), 256 * VOCAB..);
    // The bounds are twice the relative step of each type's rounding.
    for (kv_type, bits) in [(DType::F16, 10), (DType::Bf16, 7), (DType::Q8_0, 7), (DType::Fp8, 4), (DType::Q4_0, 3)] {
        let (got, bound) = (run(LoadOptions::default().kv_type(kv_type)), 2.0 * 0.5f64.powi(bits));
        assert_close(&got, &expected, bound, kv_type.name());
        assert_close(&got[last.clone()], &expected[last.clone()], bound, kv_type.name());
        assert!(got != unrounded, "{kv_type} was not used");
    }
}

#[test]
fn a_cache_of_blocks_works_in_a_graph_on_a_simulated_gpu() {
    let (tiny, tokens) = (Tiny::new("llama", 128), tokens(12));
    let options = LoadOptions::default().kv_type(DType::Q8_0);
    let got = with_session(tiny.save(1).path(), "sim:sm_80", options, |session| {
        let first = logits(session, &tokens[..10], 8);
        session.reserve(300).unwrap();
        [first, logits(session, &tokens[10..], 0)].concat()
    });
    assert_close(&got, &reference::logits(&tiny, &tokens).concat(), 1.0 / 64.0, "q8_0");
}

#[test]
fn a_random_model_runs_and_knows_what_a_pass_reads() {
    let config = r#"{ "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 256, "head_dim": 16,
        "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 2,
        "vocab_size": 300, "max_position_embeddings": 64 }"#;
    let checkpoint = Checkpoint::random(config, "q8_0".parse().unwrap()).unwrap();
    let (row, norms_and_router) = (256 / 32 * 34, 4 * (2 * 256 + 2 * 16 + 8 * 256));
    for (tokens, rows, experts) in [(1, 1, 2), (3, 3, 6), (usize::MAX, 300, 8)] {
        let layer = norms_and_router + (4 + 3 * experts) * 32 * row;
        assert_eq!(checkpoint.bytes_read(tokens), 2 * layer + (rows + 300) * row + 4 * 256);
    }

    let stream = Device::cpu().stream().unwrap();
    let load = |options| Model::load(&stream, &checkpoint, options, &());
    let logits = logits(&mut load(LoadOptions::default()).unwrap().session(&stream).unwrap(), &tokens(3), 2);
    assert_ne!(logits[..300], logits[300..600]);
    assert_refused(load(LoadOptions::default().kv_type(DType::Q4_0)), "heads of 16");
    assert_refused(checkpoint.tokenizer(), "no tokenizer");
    assert_refused(Checkpoint::random("{", "q8_0".parse().unwrap()), "config.json");
}

/// In f32, as coarser rounding would send a token with a near tie to another expert.
#[test]
fn experts_match_the_reference_in_a_graph_on_a_simulated_gpu() {
    let (tiny, tokens) = (Tiny::new("granitemoe", 128), tokens(12));
    let options = LoadOptions::default().dtype(DType::F32);
    let got = with_session(tiny.save(1).path(), "sim:sm_80", options, |session| logits(session, &tokens, 9));
    assert_close(&got, &reference::logits(&tiny, &tokens).concat(), 1e-5, "granitemoe");
}

#[test]
fn a_gate_and_an_up_projection_may_differ_in_format() {
    for (architecture, up) in [("granitemoe", "blk.1.ffn_up_exps.weight"), ("llama", "blk.1.ffn_up.weight")] {
        let (mut tiny, tokens) = (Tiny::new(architecture, 128), tokens(12));
        // f16 holds these exactly, so the file has the reference's weights.
        tiny.tensors.values_mut().flat_map(|(_, values)| values).for_each(|x| *x = (*x * 1024.0).round() / 1024.0);
        let dir = tiny.save(1);
        let mixed = with_one_format_changed(&convert(dir.path(), "f32").0, up, Format::F16);
        let got = with_session(&mixed, "cpu", LoadOptions::default(), |session| logits(session, &tokens, 9));
        assert_close(&got, &reference::logits(&tiny, &tokens).concat(), 1e-5, architecture);
    }
}

#[test]
fn importance_is_the_mean_square_of_what_each_matrix_meets() {
    let (tiny, text) = (Tiny::new("granitemoe", 128), "A quick brown fox jumps");
    let (dir, stream) = (tiny.save(1), Device::cpu().stream().unwrap());
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    let chunks = Chunks::new(&checkpoint.tokenizer().unwrap(), text, 11, None).unwrap();
    let model = Model::load(&stream, &checkpoint, LoadOptions::default(), &()).unwrap();
    let measured = model.imatrix(&stream, &chunks, &()).unwrap();

    let routes = Vec::from_iter(chunks.iter().flat_map(|chunk| reference::last_routes(&tiny, chunk)));
    let mean_squares = |rows: Vec<&Vec<f64>>| {
        Vec::from_iter(
            (0..rows[0].len()).map(|i| rows.iter().map(|row| row[i] * row[i]).sum::<f64>() / rows.len() as f64),
        )
    };
    let routed = |expert, input: fn(&Route) -> &Vec<f64>| {
        mean_squares(routes.iter().filter(|route| route.expert == expert).map(input).collect())
    };
    for (name, expected) in [
        ("ffn_gate_inp", mean_squares(routes.iter().map(|route| &route.input).collect())),
        ("ffn_up_exps", (0..EXPERTS).flat_map(|expert| routed(expert, |route| &route.input)).collect()),
        ("ffn_down_exps", (0..EXPERTS).flat_map(|expert| routed(expert, |route| &route.activated)).collect()),
    ] {
        let got = measured.get(&format!("blk.1.{name}.weight")).unwrap();
        assert_close(&Vec::from_iter(got.iter().copied().map(f64::from)), &expected, 1e-5, name);
    }
}

#[test]
fn a_full_device_is_an_error_and_the_session_goes_on() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.config["max_position_embeddings"] = (1 << 30).into();
    with_session(tiny.save(1).path(), "sim:sm_80", LoadOptions::default(), |session| {
        assert_refused(session.reserve(1 << 30), "out of GPU memory");
        session.reserve(1).unwrap();
    });
}

#[test]
fn a_nan_is_an_error_and_not_a_token() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().1[0] = f32::NAN;
    with_session(tiny.save(1).path(), "cpu", LoadOptions::default(), |session| {
        session.append(&[1, 2]).unwrap();
        assert_refused(session.sample(&mut Sampler::greedy()), "NaN");
        assert_refused(session.append_with(&[3], |_, _| ()), "NaN");
    });
}

#[test]
fn the_default_type_suits_the_device() {
    let dir = Tiny::new("llama", 128).save(1);
    for (device, dtype) in [("cpu", DType::F32), ("sim:gfx942", DType::F16), ("sim:gfx90a", DType::Bf16)] {
        let stream = device.parse::<Device>().unwrap().stream().unwrap();
        let model = Model::load(&stream, &Checkpoint::open(dir.path()).unwrap(), LoadOptions::default(), &());
        assert_eq!(model.unwrap().dtype(), dtype, "{device}");
    }
}

#[test]
fn an_overflow_of_f16_names_the_way_out() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.random("model.layers.0.post_attention_layernorm.weight", &[128], 1e3, 0.0);
    let dir = tiny.save(1);
    for device in ["cpu", "sim:sm_80"] {
        let next = |dtype| {
            with_session(dir.path(), device, LoadOptions::default().dtype(dtype), |session| {
                session.append(&[1, 2]).and_then(|()| session.sample(&mut Sampler::greedy()))
            })
        };
        assert_refused(next(DType::F16), "--dtype bf16");
        next(DType::Bf16).unwrap();
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let (tiny, text) = (Tiny::new("llama", 128), "A quick brown fox jumps over a lazy dog.\n");
    let dir = tiny.save(1);
    let surprises = text.as_bytes().chunks_exact(12).flat_map(|chunk| {
        let logits = reference::logits(&tiny, &Vec::from_iter(chunk.iter().map(|&byte| u32::from(byte))));
        (6..11).map(move |at| logits[at].iter().map(|x| x.exp()).sum::<f64>().ln() - logits[at][chunk[at + 1] as usize])
    });
    let expected = (surprises.sum::<f64>() / 15.0).exp();

    let tokenizer = Checkpoint::open(dir.path()).unwrap().tokenizer().unwrap();
    let chunks = Chunks::new(&tokenizer, text, 12, None).unwrap();
    let got =
        with_session(dir.path(), "cpu", LoadOptions::default(), |session| perplexity(session, &chunks, &()).unwrap());
    assert_eq!(got.tokens, 15);
    assert_close(&[got.value], &[expected], 1e-4, "perplexity");
    assert_refused(Chunks::new(&tokenizer, text, 21, None), "has 40 tokens");
}

const DENSE: [(&str, &str); 2] = [("llama", "bf16"), ("gpt2", "bf16")];
const QUANTIZED: [(&str, &str); 2] = [("llama", "q4_k_m"), ("gpt2", "q8_0")];

/// How many times the CPU's own error in a type a device's may be. A GPU rounds the decoded weights to that type too,
/// which in bf16 costs about as much as rounding the activations.
fn allowance(dtype: DType) -> f64 {
    if dtype == DType::Bf16 { 3.0 } else { 2.0 }
}

fn agrees_with_the_cpu(device: &str, models: [(&str, &str); 2]) {
    let tokens = tokens(22);
    for (architecture, recipe) in models {
        let dir = Tiny::new(architecture, 256).save(1);
        let path = convert(dir.path(), recipe).0;
        let run = |device, dtype| {
            let options = LoadOptions::default().dtype(dtype).activations(Activations::Native);
            with_session(&path, device, options, |session| logits(session, &tokens, 19))
        };
        let exact = run("cpu", DType::F32);
        let distance = |got: Vec<f64>| got.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
        let (own, other) = (distance(run("cpu", DType::Bf16)), distance(run(device, DType::Bf16)));
        assert!(other <= allowance(DType::Bf16) * own, "{architecture}: {other:e} on {device}, {own:e} on the CPU");
    }
}

#[test]
fn a_simulated_nvidia_gpu_agrees_with_the_cpu() {
    agrees_with_the_cpu("sim:sm_80", DENSE);
}

#[test]
fn a_simulated_nvidia_gpu_agrees_with_the_cpu_on_quantized_models() {
    agrees_with_the_cpu("sim:sm_80", QUANTIZED);
}

#[test]
fn a_geforce_rounds_to_int8_as_the_cpu_does() {
    let dir = Tiny::new("llama", 256).save(1);
    let path = convert(dir.path(), "q4_k_m").0;
    let tokens = tokens(8);
    let run = |device, activations| {
        with_session(&path, device, LoadOptions::default().activations(activations), |session| {
            logits(session, &tokens, 6)
        })
    };
    let by_default = run("sim:sm_86", Activations::Auto);
    assert_eq!(by_default, run("sim:sm_86", Activations::Int8));
    assert_eq!(by_default, run("sim:sm_86", Activations::Int8Hadamard));
    let exact = run("cpu", Activations::Native);
    let distance = |got: Vec<f64>| got.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
    let (own, other) = (distance(run("cpu", Activations::Int8)), distance(by_default));
    assert!(other <= 2.0 * own, "{other:e} on the GPU, {own:e} on the CPU");
}

#[test]
fn a_simulated_amd_gpu_agrees_with_the_cpu() {
    agrees_with_the_cpu("sim:gfx942", QUANTIZED);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_agrees_with_the_cpu() {
    agrees_with_the_cpu("cuda:0", DENSE);
}

#[test]
fn smollm2_continues_as_in_transformers() {
    let path = Hub::from_env().resolve("HuggingFaceTB/SmolLM2-135M-Instruct", &()).unwrap();
    let tokenizer = Checkpoint::open(&path).unwrap().tokenizer().unwrap();
    let text = with_session(&path, "cpu", LoadOptions::default(), |session| {
        session.prompt(&tokenizer.encode("The capital of France is").unwrap()).unwrap();
        let (mut sampler, mut decoder) = (Sampler::greedy(), tokenizer.decoder());
        session.generate(&mut sampler).take(16).map(|token| decoder.push(token.unwrap())).collect::<String>()
    });
    assert_eq!(text, " Paris. Paris is the largest city in France and the capital of the French department");
}

/// The device generates a few tokens, and agrees with the CPU in its mean KL divergence from f32.
fn smollm2_agrees_with_the_cpu(device: &str, dtype: DType) {
    let original = Hub::from_env().resolve("HuggingFaceTB/SmolLM2-135M-Instruct", &()).unwrap();
    let tokenizer = Checkpoint::open(&original).unwrap().tokenizer().unwrap();
    let options =
        |dtype| LoadOptions::default().recipe("q4_k_m".parse().unwrap()).dtype(dtype).activations(Activations::Native);
    let mut tokens = tokenizer.encode("Rome is the capital of Italy, and the capital of France is the city").unwrap();
    let prompt_len = tokens.len();
    let got = with_session(&original, device, options(dtype), |session| {
        let mut all = logits(session, &tokens, prompt_len);
        for _ in 0..3 {
            tokens.push(session.sample(&mut Sampler::greedy()).unwrap());
            session.append(&tokens[tokens.len() - 1..]).unwrap();
            all.extend(session.logits().unwrap().into_iter().map(f64::from));
        }
        all
    });
    let mut decoder = tokenizer.decoder();
    let text: String = tokens[prompt_len..].iter().map(|&token| decoder.push(token)).collect();
    assert!(text.starts_with(" of Paris"), "{text:?}");

    let on_cpu = |dtype| with_session(&original, "cpu", options(dtype), |session| logits(session, &tokens, prompt_len));
    let logs = |logits: Vec<f64>| -> Vec<f64> {
        let normalized = |row: &[f64]| {
            let total = row.iter().map(|x| x.exp()).sum::<f64>().ln();
            Vec::from_iter(row.iter().map(|x| x - total))
        };
        logits.chunks(logits.len() / tokens.len()).flat_map(normalized).collect()
    };
    let exact = logs(on_cpu(DType::F32));
    let divergence =
        |other| exact.iter().zip(logs(other)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / tokens.len() as f64;
    let (own, other) = (divergence(on_cpu(dtype)), divergence(got));
    println!("{text:?}; mean KL in {dtype}: {other:.2e} on {device}, {own:.2e} on the CPU");
    assert!(other <= allowance(dtype) * own);
}

#[test]
#[ignore = "takes minutes: `cargo xtask test --all` runs it"]
fn simulated_smollm2_on_gfx942() {
    smollm2_agrees_with_the_cpu("sim:gfx942", DType::Bf16);
}

#[test]
#[ignore = "takes minutes: `cargo xtask test --all` runs it"]
fn simulated_smollm2_on_gfx1201() {
    smollm2_agrees_with_the_cpu("sim:gfx1201", DType::F16);
}

//! Once an engine or a prompt has been precompiled, nothing asks for another kernel.

use lowbit::rehearsal::Rehearsal;
use lowbit_model::{Checkpoint, Engine, EngineOptions, LoadOptions, Model, Request, Sampler};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const SIZES: &str = r#""num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 6000"#;
const MODELS: [&str; 3] = [
    r#""model_type": "llama""#,
    r#""model_type": "gemma3_text", "sliding_window": 300, "sliding_window_pattern": 2"#,
    r#""model_type": "qwen3_5_moe_text", "full_attention_interval": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "num_experts": 16, "moe_intermediate_size": 256"#,
];

/// A device keeps its kernels for as long as the process lasts, so each test has SMs of its own number.
fn for_each_model(first_sm_count: u32, check: impl Fn(&Model, &Rehearsal, &str)) {
    for (settings, sm_count) in MODELS.into_iter().zip(first_sm_count..) {
        for arch in ["sm_90", "gfx1201"] {
            let rehearsal = Rehearsal::new(arch, Some(sm_count)).unwrap();
            let checkpoint = Checkpoint::random(&format!("{{{settings}, {SIZES}}}"), "q4_k_m".parse().unwrap());
            let stream = rehearsal.device().stream().unwrap();
            let model = Model::load(&stream, &checkpoint.unwrap(), LoadOptions::default(), &()).unwrap();
            check(&model, &rehearsal, &format!("{arch}, {settings}"));
        }
    }
}

#[test]
fn no_step_of_an_engine_compiles() {
    for_each_model(130, |model, rehearsal, what| {
        let stream = rehearsal.device().stream().unwrap();
        let mut engine = Engine::new(model, &stream, EngineOptions::default().parallel(40)).unwrap();
        engine.precompile().unwrap();
        let (kernels, mut random) = (rehearsal.kernels(), SmallRng::seed_from_u64(1));
        for _ in 0..300 {
            for _ in 0..[0, 0, 1, 1, 2, 9][random.random_range(0..6)] {
                let len = 2_f64.powf(random.random_range(0.0..12.5)) as usize;
                let prompt = (0..len).map(|_| random.random_range(0..4096)).collect();
                let mut request = Request::new(prompt, random.random_range(1..12));
                request.alternatives = random.random_range(0..3);
                engine.add(request).unwrap();
            }
            engine.step().unwrap();
        }
        assert_eq!(rehearsal.kernels(), kernels, "{what}");
    });
}

#[test]
fn no_reply_of_a_session_compiles() {
    for_each_model(60, |model, rehearsal, what| {
        let stream = rehearsal.device().stream().unwrap();
        let mut session = model.session(&stream).unwrap();
        session.prompt(&[1; 40]).unwrap();
        let kernels = rehearsal.kernels();
        assert_eq!(session.generate(&mut Sampler::greedy()).map(Result::unwrap).count(), 6000 - 40 + 1);
        assert_eq!(rehearsal.kernels(), kernels, "{what}");
    });
}

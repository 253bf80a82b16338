//! Layers with a window or a recurrent state keep only part of the past. What they go on from must change no bit.

use lowbit::{Device, Stream};
use lowbit_model::{Checkpoint, Engine, EngineOptions, LoadOptions, Model, Request};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::finish;
use crate::forward::tokens;

const SIZES: &str = r#""hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": 32, "vocab_size": 275, "max_position_embeddings": 4096, "num_hidden_layers": 2"#;
const MODELS: [&str; 4] = [
    r#""model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16"#,
    r#""model_type": "lfm2", "full_attn_idxs": []"#,
    r#""model_type": "gemma3_text", "sliding_window": 70, "sliding_window_pattern": 2"#,
    r#""model_type": "mistral", "sliding_window": 129"#,
];

fn load(settings: &str, device: &str) -> (Model, Stream) {
    let stream = device.parse::<Device>().unwrap().stream().unwrap();
    let checkpoint = Checkpoint::random(&format!("{{{settings}, {SIZES}}}"), "f32".parse().unwrap()).unwrap();
    (Model::load(&stream, &checkpoint, LoadOptions::default(), &()).unwrap(), stream)
}

fn fresh_logits(model: &Model, stream: &Stream, tokens: &[u32]) -> Vec<f32> {
    let mut session = model.session(stream).unwrap();
    session.append(tokens).unwrap();
    session.logits().unwrap()
}

/// The prompts of a chat whose template drops each reply's reasoning, and the three tokens that opened it.
fn turns() -> impl Iterator<Item = Vec<u32>> {
    [300, 420, 515, 600].into_iter().map(|len| [&tokens(len)[..], &[1, 1, 1]].concat())
}

#[test]
fn a_session_does_not_evaluate_a_chat_again_at_each_turn() {
    for settings in MODELS {
        let (model, stream) = load(settings, "cpu");
        let (mut session, mut last_len) = (model.session(&stream).unwrap(), 0);
        for prompt in turns() {
            let evaluated = session.prompt(&prompt).unwrap();
            assert!(evaluated <= prompt.len() - last_len + 17, "{evaluated} of {}: {settings}", prompt.len());
            assert_eq!(session.logits().unwrap(), fresh_logits(&model, &stream, &prompt), "{settings}");
            (0..400).for_each(|token| session.append(&[token % 7]).unwrap());
            last_len = prompt.len();
        }
    }
}

#[test]
fn an_engine_does_not_either() {
    for settings in MODELS {
        let (model, stream) = load(settings, "cpu");
        let new = || Engine::new(&model, &stream, EngineOptions::default().parallel(4)).unwrap();
        let (mut engine, mut last_len) = (new(), 0_usize);
        for prompt in turns() {
            let [reply, alone] =
                [&mut engine, &mut new()].map(|engine| finish(engine, [Request::new(prompt.clone(), 200)]).remove(0));
            assert!(reply.cached_tokens >= last_len.saturating_sub(17 + 63), "{}: {settings}", reply.cached_tokens);
            assert_eq!(reply.tokens, alone.tokens, "{settings}");
            last_len = prompt.len();
        }
    }
}

/// Each prompt passes through more pages than there are for windows.
#[test]
fn chats_that_take_turns_all_keep_their_place() {
    for settings in MODELS {
        let (model, stream) = load(settings, "cpu");
        let mut engine = Engine::new(&model, &stream, EngineOptions::default().parallel(2).step_tokens(64)).unwrap();
        for (turn, len) in [(0, 1000), (1, 1100)] {
            for chat in 0..3 {
                let prompt = [&[chat][..], &tokens(len), &[1, 1, 1]].concat();
                let cached = finish(&mut engine, [Request::new(prompt, 20)])[0].cached_tokens;
                assert_eq!(cached, turn * 960, "chat {chat}: {settings}");
            }
        }
    }
}

#[test]
fn a_session_can_go_back_to_any_token() {
    for settings in MODELS {
        let (model, stream) = load(settings, "cpu");
        let (mut session, mut sequence) = (model.session(&stream).unwrap(), Vec::new());
        let mut random = SmallRng::seed_from_u64(3);
        for _ in 0..40 {
            let dropped = [0, 1, 20, 100, 1000][random.random_range(0..5)];
            sequence.truncate(sequence.len().saturating_sub(dropped));
            let kept = sequence.len();
            sequence.extend((0..[1, 10, 64, 600][random.random_range(0..4)]).map(|_| random.random_range(0..275)));
            if random.random() {
                session.prompt(&sequence).unwrap();
            } else {
                session.truncate(kept);
                session.append(&sequence[kept..]).unwrap();
            }
            assert_eq!(session.logits().unwrap(), fresh_logits(&model, &stream, &sequence), "{settings}");
        }
    }
}

/// Requests fork from each other's prompts and replies, in a cache that holds few of them.
#[test]
fn replies_do_not_depend_on_what_is_shared_or_preempted() {
    for settings in MODELS {
        let (model, stream) = load(settings, "cpu");
        let options = EngineOptions::default().context(512).step_tokens(100);
        let mut engine = Engine::new(&model, &stream, options.parallel(5).cache_tokens(768)).unwrap();
        let (mut random, mut texts, mut cached) = (SmallRng::seed_from_u64(5), vec![tokens(400)], 0);
        for _ in 0..4 {
            let mut fork = || {
                let text = &texts[random.random_range(0..texts.len())];
                let start = &text[..random.random_range(0..text.len().min(400))];
                ([start, &[random.random_range(0..275)]].concat(), random.random_range(1..110))
            };
            let asked = Vec::from_iter((0..8).map(|_| fork()));
            let replies = finish(&mut engine, asked.iter().map(|(prompt, len)| Request::new(prompt.clone(), *len)));
            for (reply, (prompt, len)) in replies.into_iter().zip(asked) {
                let mut own = Engine::new(&model, &stream, options.parallel(1)).unwrap();
                assert_eq!(reply.tokens, finish(&mut own, [Request::new(prompt.clone(), len)])[0].tokens, "{settings}");
                cached += reply.cached_tokens;
                texts.push([prompt, reply.ids()].concat());
            }
        }
        let stats = engine.stats();
        assert!(cached > 0 && stats.preemptions > 0 && stats.cache_used == 0, "{cached}, {stats:?}: {settings}");
    }
}

/// Without a window, the keys and values of this context would take 256 GiB.
#[test]
fn the_pages_behind_a_window_take_no_memory() {
    let stream = Device::simulator("sm_80").unwrap().stream().unwrap();
    let config = r#"{ "model_type": "mistral", "sliding_window": 200, "num_hidden_layers": 32, "hidden_size": 64,
        "intermediate_size": 64, "num_attention_heads": 8, "head_dim": 256, "vocab_size": 275,
        "max_position_embeddings": 1048576 }"#;
    let model =
        Model::load(&stream, &Checkpoint::random(config, "f16".parse().unwrap()).unwrap(), LoadOptions::default(), &());
    let model = model.unwrap();
    let options = EngineOptions::default().context(1 << 20).parallel(1).step_tokens(128);
    assert_eq!(Engine::new(&model, &stream, options).unwrap().context(), 1 << 20);
    model.session(&stream).unwrap().reserve(1 << 20).unwrap();
}

//! Opening models, refusing bad ones, and writing them as GGUF.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use lowbit::Device;
use lowbit_formats::{Format, TensorData, TensorInfo, gguf};
use lowbit_model::{
    Checkpoint, Engine, EngineOptions, LoadOptions, Model, QuantizeOptions, Quantized, Recipe, Request, Sampler,
    quantize,
};
use serde_json::json;

use crate::assert_refused;
use crate::engine::finish;
use crate::forward::{assert_close, logits, tokens, with_session};
use crate::tiny::{ARCHITECTURES, EXPERTS, Tiny, VOCAB};

/// Writes the folder's model into it as a GGUF file.
pub fn convert(dir: &Path, recipe: &str) -> (PathBuf, Quantized) {
    let out = dir.join(format!("{recipe}.gguf"));
    let report =
        quantize(&Checkpoint::open(dir).unwrap(), QuantizeOptions::new(recipe.parse().unwrap()), &out, &()).unwrap();
    (out, report)
}

/// Opens a copy of a GGUF file whose metadata has been changed.
pub fn edited(path: &Path, edit: impl FnOnce(&mut gguf::Metadata)) -> lowbit_model::Result<Checkpoint> {
    let (file, out) = (gguf::open(path)?, path.with_file_name("edited.gguf"));
    let mut metadata = file.metadata().clone();
    edit(&mut metadata);
    let mut writer = gguf::Writer::create(&out, &metadata, file.tensors().map(Into::into))?;
    file.tensors().try_for_each(|tensor| writer.write(tensor))?;
    writer.finish()?;
    Checkpoint::open(out)
}

#[test]
fn shards_and_a_second_conversion_change_nothing() {
    for architecture in ARCHITECTURES {
        let tiny = Tiny::new(architecture, 128);
        let (whole, sharded) = (tiny.save(1), tiny.save(3));
        let (first, again) = (convert(whole.path(), "q8_0").0, whole.path().join("again.gguf"));
        let reopened = Checkpoint::open(&first).unwrap();
        assert_eq!(reopened.config(), Checkpoint::open(whole.path().join("model.safetensors")).unwrap().config());
        quantize(&reopened, QuantizeOptions::new("Q8_0".parse().unwrap()), &again, &()).unwrap();
        for other in [again, convert(sharded.path(), "q8_0").0] {
            assert!(fs::read(&first).unwrap() == fs::read(other).unwrap(), "{architecture}");
        }
    }
}

#[test]
fn gguf_has_neighbouring_rope_pairs_and_untransposed_projections() {
    let stored = |architecture, folder_name: &str, name| {
        let mut tiny = Tiny::new(architecture, 128);
        let dir = tiny.save(1);
        let gguf = gguf::open(convert(dir.path(), "f32").0).unwrap().tensor(name).unwrap().to_f32();
        (tiny.tensors.remove(folder_name).unwrap().1, gguf)
    };
    let (folder, gguf) = stored("llama", "model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight");
    assert_eq!(gguf[(64 + 2 * 5 + 1) * 128..][..128], folder[(64 + 5 + 32) * 128..][..128]);
    let (folder, gguf) = stored("qwen2", "model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight");
    assert_eq!(gguf, folder);
    let (folder, gguf) = stored("gpt2", "transformer.h.0.mlp.c_fc.weight", "blk.0.ffn_up.weight");
    assert_eq!(gguf[300 * 128 + 7], folder[7 * 512 + 300]);
}

#[test]
fn recipes_choose_formats_as_llama_cpp_does() {
    use Format::*;
    let names = ["token_embd", "blk.0.attn_q", "blk.0.attn_v", "blk.1.attn_v", "blk.1.ffn_down", "blk.0.ffn_norm"];
    for (width, recipe, formats, fallbacks) in [
        (256, "q4_k_m", [Q6K, Q4K, Q4K, Q6K, Q6K, F32], 0),
        (128, "q4_k_m", [Q8_0, Q5_0, Q5_0, Q8_0, Q6K, F32], 13),
        (256, "q4_0", [Q6K, Q4_0, Q4_0, Q4_0, Q4_0, F32], 0),
        (256, "Q4_K", [Q6K, Q4K, Q4K, Q6K, Q6K, F32], 0),
        (256, "mxfp4", [Q6K, Mxfp4, Mxfp4, Mxfp4, Mxfp4, F32], 0),
        (128, "bf16", [Bf16, Bf16, Bf16, Bf16, Bf16, F32], 0),
    ] {
        let dir = Tiny::new("llama", width).save(1);
        let (path, report) = convert(dir.path(), recipe);
        let file = gguf::open(path).unwrap();
        assert_eq!(names.map(|name| file.tensor(&format!("{name}.weight")).unwrap().format()), formats, "{recipe}");
        assert_eq!(report.fallbacks.len(), fallbacks, "{recipe}");
        assert_eq!(report.bytes, file.tensors().map(|tensor| tensor.bytes().len() as u64).sum::<u64>());
    }
}

#[test]
fn a_mix_spares_the_output_column_that_the_last_norm_enlarges() {
    let mut tiny = Tiny::new("gpt2", 256);
    tiny.tensors.get_mut("transformer.ln_f.weight").unwrap().1[7] = 20.0;
    let (dir, exact) = (tiny.save(1), &tiny.tensors["transformer.wte.weight"].1);
    let error = |got: Vec<f32>| got.iter().zip(exact).skip(7).step_by(256).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    let [plain, mixed] = [Recipe::uniform(Format::Q6K), "q6_k".parse().unwrap()].map(|recipe| {
        let out = dir.path().join("out.gguf");
        quantize(&Checkpoint::open(dir.path()).unwrap(), QuantizeOptions::new(recipe), &out, &()).unwrap();
        error(gguf::open(out).unwrap().tensor("token_embd.weight").unwrap().to_f32())
    });
    assert!(mixed < plain / 4.0, "{mixed} against {plain}");
}

#[test]
fn experts_are_stacked_and_their_router_stays_f32() {
    for (architecture, inner) in [("qwen3_moe", 128), ("granitemoe", 64)] {
        let dir = Tiny::new(architecture, 128).save(1);
        let file = gguf::open(convert(dir.path(), "mxfp4_moe").0).unwrap();
        for (part, format, shape) in [
            ("ffn_gate_inp", Format::F32, &[EXPERTS, 128][..]),
            ("ffn_gate_exps", Format::Mxfp4, &[EXPERTS, inner, 128]),
            ("ffn_down_exps", Format::Mxfp4, &[EXPERTS, 128, inner]),
            ("attn_v", Format::Q8_0, &[inner, 128]),
        ] {
            let tensor = file.tensor(&format!("blk.1.{part}.weight")).unwrap();
            assert_eq!((tensor.format(), tensor.shape()), (format, shape), "{architecture}");
        }
    }
}

#[test]
fn a_missing_expert_or_too_few_of_them_is_refused() {
    let mut tiny = Tiny::new("qwen3_moe", 128);
    tiny.tensors.remove("model.layers.1.mlp.experts.3.up_proj.weight");
    assert_refused(Checkpoint::open(tiny.save(1).path()), "layers.1.mlp.experts.3.up_proj.weight is missing");
    tiny.config["num_experts_per_tok"] = 6.into();
    assert_refused(Checkpoint::open(tiny.save(1).path()), "6 of 5 experts");
}

#[test]
fn a_bad_config_is_refused_by_name() {
    let tiny = Tiny::new("llama", 128);
    let dir = tiny.save(1);
    for (key, value, cause) in [
        ("model_type", json!("mamba"), "architecture \"mamba\""),
        ("hidden_act", json!("relu"), "hidden_act"),
        ("sliding_window", json!(128), "sliding_window"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_scaling", json!({ "type": "axial", "factor": 4 }), "axial"),
        ("quantization_config", json!({ "quant_method": "hqq" }), "quantization_config"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_key_value_heads", json!(3), "3 key/value heads"),
        ("rms_norm_eps", json!(-1), "rms_norm_eps"),
        ("vocab_size", json!(1 << 29), "embed_tokens.weight has shape"),
        ("num_hidden_layers", json!(1 << 29), "the limit is 512"),
        ("num_hidden_layers", json!(3), "layers.2.input_layernorm.weight is missing"),
        ("rope_scaling", json!({ "full_attention": { "rope_theta": 50 } }), "full_attention"),
        ("layer_types", json!(["sliding_attention", "full_attention"]), "sliding_attention"),
        ("transformers_weights", json!("other.safetensors"), "transformers_weights"),
        ("attention_bias", json!(true), "q_proj.bias is missing"),
        ("tie_word_embeddings", json!("false"), "true or false"),
        ("num_hidden_layers", json!(1), "model.layers.1."),
        ("tie_word_embeddings", json!(false), "lm_head.weight is missing"),
    ] {
        let mut config = tiny.config.clone();
        config[key] = value;
        fs::write(dir.path().join("config.json"), format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
        assert_refused(Checkpoint::open(dir.path()), cause);
    }
}

#[test]
fn a_bad_setting_of_one_family_is_refused_by_the_name_that_the_file_has() {
    let sizes = json!({
        "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 2,
        "num_key_value_heads": 1, "vocab_size": 99, "num_hidden_layers": 2,
    });
    let proportional = json!({ "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 2 } });
    for (model_type, key, value, cause) in [
        ("gemma3_text", "rope_scaling", json!(8), "rope_scaling must be an object"),
        ("gemma3_text", "rope_parameters", json!("yarn"), "rope_parameters \"yarn\""),
        ("gemma3_text", "rope_parameters", json!({ "sliding_attention": { "rope_theta": 0 } }), "rope_theta of"),
        ("gemma3_text", "layer_types", json!([null, "full_attention"]), "not null"),
        ("gemma4_text", "rope_parameters", proportional, "at most 1"),
        ("gemma3", "text_config", json!({ "model_type": "gemma2" }), "text model \"gemma2\""),
        ("llama", "rope_scaling", json!({ "type": "yarn", "truncate": "no" }), "truncate must be true or false"),
        ("qwen3_moe", "num_experts", json!(-1), "num_experts must"),
    ] {
        let mut config = sizes.clone();
        config["model_type"] = model_type.into();
        config[key] = value;
        assert_refused(Checkpoint::random(&config.to_string(), "f32".parse().unwrap()), cause);
    }
}

#[test]
fn a_gguf_file_with_an_image_encoder_runs_as_its_text_model() {
    let dir = Tiny::new("llama", 128).save(1);
    let path = convert(dir.path(), "f32").0;
    let with_encoder =
        with_tensors(&path, |tensors| drop(tensors.insert("v.patch_embd.weight".into(), f32_tensor(&[1.0]))));
    let checkpoint = edited(&with_encoder, |metadata| metadata.insert("llama.vision.block_count", 1_u32));
    assert!(checkpoint.unwrap().is_multimodal());
    assert_eq!(logits_of(&path.with_file_name("edited.gguf")), logits_of(&path));
}

#[test]
fn suppressed_tokens_are_never_drawn() {
    let dir = Tiny::new("llama", 128).save(1);
    let suppressed = Vec::from_iter((-1..VOCAB as i32 + 2).filter(|token| ![7, 40].contains(token)));
    fs::write(dir.path().join("generation_config.json"), json!({ "suppress_tokens": suppressed }).to_string()).unwrap();
    let stream = Device::cpu().stream().unwrap();
    for path in [dir.path(), &convert(dir.path(), "f32").0] {
        let model = Model::load(&stream, &Checkpoint::open(path).unwrap(), LoadOptions::default(), &()).unwrap();
        let mut session = model.session(&stream).unwrap();
        session.prompt(&tokens(5)).unwrap();
        let drawn: Vec<_> = session.generate(&mut Sampler::greedy()).take(20).map(Result::unwrap).collect();
        assert!(drawn.iter().all(|token| [7, 40].contains(token)), "{drawn:?}");
        let mut engine = Engine::new(&model, &stream, EngineOptions::default().parallel(2)).unwrap();
        for reply in finish(&mut engine, (0..3).map(|_| Request::new(tokens(5), 20))) {
            assert_eq!(reply.ids(), drawn);
        }
    }
}

#[test]
fn letter_case_in_a_config_changes_nothing() {
    let mut tiny = Tiny::new("llama", 128);
    let converted = |tiny: &Tiny| fs::read(convert(tiny.save(1).path(), "f32").0).unwrap();
    let clean = converted(&tiny);
    tiny.set(json!({ "model_type": "LLaMA", "hidden_act": "SiLU" }));
    tiny.config["rope_scaling"]["rope_type"] = "Llama3".into();
    assert!(clean == converted(&tiny));
}

#[test]
fn bad_gguf_metadata_is_refused_by_name() {
    let dir = Tiny::new("llama", 128).save(1);
    let path = convert(dir.path(), "q8_0").0;
    for (key, value, cause) in [
        ("general.architecture", gguf::Value::from("mamba"), "architecture \"mamba\""),
        ("llama.expert_count", 8u32.into(), "llama.expert_used_count"),
        ("llama.attention.clamp_kqv", 8f32.into(), "llama.attention.clamp_kqv = 8"),
        ("prism.hadamard.version", 1u32.into(), "prism.hadamard.version"),
        ("llama.rope.dimension_count", 32u32.into(), "llama.rope.dimension_count"),
        ("llama.rope.scaling.type", "axial".into(), "axial"),
        ("llama.attention.head_count", 0u32.into(), "llama.attention.head_count"),
        ("llama.block_count", "two".into(), "llama.block_count"),
        ("tokenizer.ggml.model", "bert".into(), "tokenizer \"bert\""),
        ("tokenizer.ggml.pre", "kimi-k2".into(), "pre-tokenizer \"kimi-k2\""),
        ("tokenizer.ggml.eos_token_id", 9999u32.into(), "eos_token_id is 9999"),
        ("tokenizer.ggml.token_type", vec![1i32].into(), "token_type has 1 entries"),
    ] {
        assert_refused(edited(&path, |metadata| metadata.insert(key, value)).and_then(|c| c.tokenizer()), cause);
    }
}

#[test]
fn a_nan_weight_is_named_and_leaves_the_old_file() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1[9] = f32::NAN;
    let dir = tiny.save(1);
    let out = dir.path().join("out.gguf");
    fs::write(&out, "old").unwrap();
    let result =
        quantize(&Checkpoint::open(dir.path()).unwrap(), QuantizeOptions::new("q4_0".parse().unwrap()), &out, &());
    assert_refused(result, "blk.1.ffn_up.weight");
    assert_eq!(fs::read(out).unwrap(), b"old");
}

/// A copy of a GGUF file, beside it.
pub fn with_one_format_changed(path: &Path, name: &str, format: Format) -> PathBuf {
    let (file, copy) = (gguf::open(path).unwrap(), path.with_file_name("mixed.gguf"));
    let format_of = |tensor: &TensorData| if tensor.name() == name { format } else { tensor.format() };
    let plan = file.tensors().map(|tensor| TensorInfo::new(tensor.name(), format_of(&tensor), tensor.shape()));
    let mut writer = gguf::Writer::create(&copy, file.metadata(), plan).unwrap();
    for tensor in file.tensors() {
        let bytes = tensor.encode(format_of(&tensor)).unwrap();
        writer.write(TensorData::new(tensor.name(), format_of(&tensor), tensor.shape(), &bytes).unwrap()).unwrap();
    }
    writer.finish().unwrap();
    copy
}

/// A copy of an f32 GGUF file, beside it, with other tensors. Each is a shape and bytes.
fn with_tensors(path: &Path, edit: impl FnOnce(&mut BTreeMap<String, (Vec<usize>, Vec<u8>)>)) -> PathBuf {
    let (file, copy) = (gguf::open(path).unwrap(), path.with_file_name("tensors.gguf"));
    let mut tensors = file.tensors().map(|it| (it.name().into(), (it.shape().into(), it.bytes().into()))).collect();
    edit(&mut tensors);
    let plan = tensors.iter().map(|(name, (shape, _))| TensorInfo::new(name, Format::F32, shape));
    let mut writer = gguf::Writer::create(&copy, file.metadata(), plan).unwrap();
    for (name, (shape, bytes)) in &tensors {
        writer.write(TensorData::new(name, Format::F32, shape, bytes).unwrap()).unwrap();
    }
    writer.finish().unwrap();
    copy
}

fn f32_tensor(values: &[f32]) -> (Vec<usize>, Vec<u8>) {
    (vec![values.len()], values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn logits_of(path: &Path) -> Vec<f64> {
    with_session(path, "cpu", LoadOptions::default(), |session| logits(session, &tokens(12), 9))
}

#[test]
fn queries_keys_and_values_may_be_one_tensor() {
    for architecture in ["llama", "qwen2", "qwen3"] {
        let dir = Tiny::new(architecture, 128).save(1);
        let path = convert(dir.path(), "f32").0;
        let fused = with_tensors(&path, |tensors| {
            for suffix in ["weight", "bias"] {
                let parts = ["q", "k", "v"].map(|part| tensors.remove(&format!("blk.1.attn_{part}.{suffix}")));
                let [Some(mut all), Some(k), Some(v)] = parts else { continue };
                all.0[0] += k.0[0] + v.0[0];
                all.1.extend([k.1, v.1].concat());
                tensors.insert(format!("blk.1.attn_qkv.{suffix}"), all);
            }
        });
        assert_eq!(logits_of(&fused), logits_of(&path), "{architecture}");
    }
}

/// Release 0.1.0 wrote linear scaling as the tensor.
#[test]
fn linear_rope_scaling_is_a_key_or_a_tensor_and_they_multiply() {
    let mut tiny = Tiny::new("qwen2", 128);
    let plain = tiny.save(1);
    tiny.config["rope_scaling"] = json!({ "type": "linear", "factor": 4 });
    let (unscaled, expected) = (convert(plain.path(), "f32").0, logits_of(tiny.save(1).path()));
    assert_ne!(logits_of(&unscaled), expected);
    let with_keys = |path: &Path, keys: &[(&str, gguf::Value)]| {
        edited(path, |all| keys.iter().for_each(|(key, value)| all.insert(format!("qwen2.rope.{key}"), value.clone())))
            .unwrap();
        logits_of(&path.with_file_name("edited.gguf"))
    };
    let with_factors =
        |factor| with_tensors(&unscaled, |all| drop(all.insert("rope_freqs.weight".into(), f32_tensor(&[factor; 32]))));

    assert_eq!(with_keys(&unscaled, &[("scaling.factor", 4f32.into())]), expected);
    assert_eq!(with_keys(&unscaled, &[("scale_linear", 4f32.into())]), expected);
    assert_eq!(with_keys(&unscaled, &[("scale_linear", 8f32.into()), ("scaling.factor", 4f32.into())]), expected);
    assert_eq!(logits_of(&with_factors(4.0)), expected);
    assert_eq!(with_keys(&with_factors(2.0), &[("scaling.factor", 2f32.into())]), expected);
    let switched_off = [("scaling.factor", 4f32.into()), ("scaling.type", "none".into())];
    assert_eq!(with_keys(&unscaled, &switched_off), logits_of(&unscaled));
}

#[test]
fn an_output_bias_is_added_to_the_logits() {
    let dir = Tiny::new("gpt2", 128).save(1);
    let (path, bias) = (convert(dir.path(), "f32").0, Vec::from_iter((0..VOCAB).map(|token| token as f32 / 64.0)));
    let biased = with_tensors(&path, |all| drop(all.insert("output.bias".into(), f32_tensor(&bias))));
    let expected = logits_of(&path).into_iter().zip(bias.iter().cycle()).map(|(logit, &bias)| logit + f64::from(bias));
    assert_close(&logits_of(&biased), &Vec::from_iter(expected), 1e-6, "the logits");
}

#[test]
fn what_transformers_would_use_or_ignore_is_not_passed_over() {
    let mut tiny = Tiny::new("llama", 128);
    let dir = tiny.save(1);
    fs::write(dir.path().join("adapter_config.json"), "{}").unwrap();
    assert_refused(Checkpoint::open(dir.path()), "PEFT adapter");
    tiny.random("model.layers.0.self_attn.q_proj.bias", &[128], 0.0, 1.0);
    assert_refused(Checkpoint::open(tiny.save(1).path()), "q_proj.bias, which this configuration has no use for");
    tiny.random("norm.weight", &[128], 0.0, 1.0);
    assert_refused(Checkpoint::open(tiny.save(1).path()), "two tensors for one weight");

    let mut tiny = Tiny::new("gpt2", 128);
    tiny.config["num_attention_heads"] = 4.into();
    assert_refused(Checkpoint::open(tiny.save(1).path()), "n_head = 2 name one setting");

    let mut tiny = Tiny::new("qwen2", 128);
    tiny.set(json!({ "use_sliding_window": true, "max_position_embeddings": 4096 }));
    Checkpoint::open(tiny.save(1).path()).unwrap();
    tiny.config["max_position_embeddings"] = 4097.into();
    assert_refused(Checkpoint::open(tiny.save(1).path()), "sliding_window = 4096");
}

#[test]
fn weights_that_are_named_are_the_ones_that_run() {
    let mut tiny = Tiny::new("llama", 128);
    let sharded = tiny.save(2);
    tiny.random("model.norm.weight", &[128], 2.0, 1.0);
    let (tuned, copy) = (tiny.save(1), sharded.path().join("tuned.safetensors"));
    fs::copy(tuned.path().join("model.safetensors"), &copy).unwrap();
    assert_eq!(logits_of(&copy), logits_of(tuned.path()));
    assert_eq!(logits_of(&sharded.path().join("model-1.safetensors")), logits_of(sharded.path()));
}

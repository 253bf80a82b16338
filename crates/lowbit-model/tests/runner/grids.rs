//! GPTQ and compressed-tensors folders that the tests pack themselves, and the schemes that are refused.

use std::collections::BTreeMap;
use std::fs;

use lowbit::{Activations, Device, Format, TensorData};
use lowbit_formats::safetensors::{RawInfo, Writer};
use lowbit_model::{Checkpoint, LoadOptions, Model, QuantizeOptions, QuantizedFolder, quantize};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::forward::{assert_close, error, logits, tokens, with_session};
use crate::tiny::{LAYERS, Tiny};
use crate::{assert_refused, reference};

pub type Tensors = BTreeMap<String, (RawInfo, Vec<u8>)>;

const QUERIES: &str = "model.layers.0.self_attn.q_proj";

pub fn add(tensors: &mut Tensors, name: String, dtype: &str, shape: &[usize], words: impl Iterator<Item = u32>) {
    tensors.insert(name.clone(), (RawInfo::new(name, dtype, shape), words.flat_map(u32::to_le_bytes).collect()));
}

/// Puts the model's projections on a grid of four bits, and saves them as GPTQ's second format has them.
fn save_as_gptq(tiny: &mut Tiny, group: usize, edit: impl FnOnce(&mut Tensors)) -> TempDir {
    save_reordered(tiny, group, |_| 1, edit)
}

/// The same with act-order. A module's columns fill its groups in steps of its odd `stride`.
fn save_reordered(
    tiny: &mut Tiny,
    group: usize,
    stride: fn(&str) -> usize,
    edit: impl FnOnce(&mut Tensors),
) -> TempDir {
    let word = |field: &dyn Fn(usize) -> usize| (0..8).map(|at| (field(at) as u32) << (4 * at)).sum();
    let mut tensors = Tensors::new();
    for (name, (shape, values)) in &mut tiny.tensors {
        let Some(module) = name.strip_suffix(".weight").filter(|module| module.ends_with("_proj")) else {
            add(&mut tensors, name.clone(), "f32", shape, values.iter().map(|value| value.to_bits()));
            continue;
        };
        let [n, k] = [shape[0], shape[1]];
        let code = |row: usize, column: usize| (values[row * k + column].to_bits() % 16) as usize;
        let zero = |row: usize, group: usize| (row * 7 + group * 3) % 16;
        let scale = |row: usize, group: usize| (20 + (row + 5 * group) % 23) as f32 / 4096.0;
        let group_of = |column: usize| column * stride(module) % k / group;
        let codes = (0..k / 8 * n).map(|at| word(&|i| code(at % n, at / n * 8 + i)));
        add(&mut tensors, format!("{module}.qweight"), "i32", &[k / 8, n], codes);
        let zeros = (0..k / group * n).step_by(8).map(|at| word(&|i| zero(at % n + i, at / n)));
        add(&mut tensors, format!("{module}.qzeros"), "i32", &[k / group, n / 8], zeros);
        let scales = (0..k / group * n).map(|at| scale(at % n, at / n).to_bits());
        add(&mut tensors, format!("{module}.scales"), "f32", &[k / group, n], scales);
        add(&mut tensors, format!("{module}.g_idx"), "i32", &[k], (0..k).map(|column| group_of(column) as u32));
        add(&mut tensors, format!("{module}.bias"), "f32", &[n], (0..n).map(|_| 0));
        let value = |row, column| {
            scale(row, group_of(column)) * (code(row, column) as f32 - zero(row, group_of(column)) as f32)
        };
        *values = (0..n * k).map(|at| value(at / k, at % k)).collect();
    }
    edit(&mut tensors);
    tiny.config["quantization_config"] = json!({
        "quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": group, "sym": false,
        "desc_act": true, "static_groups": true,
    });
    save_with(tiny, &tensors)
}

/// A folder of the model that has these tensors instead.
pub fn save_with(tiny: &Tiny, tensors: &Tensors) -> TempDir {
    let dir = tiny.save(1);
    let infos = tensors.values().map(|(info, _)| info.clone());
    let mut writer = Writer::create_raw(dir.path().join("model.safetensors"), infos).unwrap();
    tensors.values().for_each(|(info, bytes)| writer.write_raw(info, bytes).unwrap());
    writer.finish().unwrap();
    dir
}

#[test]
fn a_gptq_folder_computes_what_its_tensors_say() {
    for (architecture, group) in [("llama", 128), ("qwen3", 32), ("qwen3_moe", 64), ("qwen3_moe", 128)] {
        let mut tiny = Tiny::new(architecture, 128);
        let dir = save_as_gptq(&mut tiny, group, |_| {});
        let options = LoadOptions::default().activations(Activations::Native);
        let got = with_session(dir.path(), "cpu", options, |session| logits(session, &tokens(8), 6));
        assert_close(&got, &reference::logits(&tiny, &tokens(8)).concat(), 1e-4, architecture);
    }
}

#[test]
fn act_order_moves_the_inputs() {
    let by_input = |module: &str| if module.contains("mlp") { 37 } else { 11 };
    let by_module = |module: &str| {
        if module.contains("k_proj") { 1 } else { 2 * usize::from(module.as_bytes()[module.len() - 7]) + 1 }
    };
    let run =
        |dir: &TempDir, options| with_session(dir.path(), "cpu", options, |session| logits(session, &tokens(8), 6));
    let rounded = LoadOptions::default().activations(Activations::Int8Group);
    for (stride, weights) in [(by_input as fn(&str) -> usize, 4), (by_module, 7)] {
        let mut tiny = Tiny::new("qwen3", 128);
        let dir = save_reordered(&mut tiny, 32, stride, |_| {});
        let expected = reference::logits(&tiny, &tokens(8)).concat();
        let native = LoadOptions::default().activations(Activations::Native);
        for options in [native, native.recipe("f32".parse().unwrap())] {
            assert_close(&run(&dir, options), &expected, 1e-4, "act-order");
        }
        let cost_of_rounding = error(&run(&dir, rounded.recipe("q8_0".parse().unwrap())), &expected);
        assert_close(&run(&dir, rounded), &expected, (2.0 * cost_of_rounding).min(0.1), "act-order after a fused norm");
        let stream = Device::cpu().stream().unwrap();
        let model = Model::load(&stream, &Checkpoint::open(dir.path()).unwrap(), native, &()).unwrap();
        let in_q5_0 = model.layer_weights().filter(|(weight, _)| weight.format() == Format::Q5_0);
        assert_eq!(in_q5_0.count(), LAYERS * weights);

        let module = QuantizedFolder::open(dir.path()).unwrap().read(QUERIES).unwrap();
        let sorted = TensorData::new(QUERIES, module.format, &module.shape, &module.blocks).unwrap().to_f32();
        let first_row = &tiny.tensors[&format!("{QUERIES}.weight")].1;
        assert!(
            module.column_order.unwrap().iter().zip(sorted).all(|(&input, value)| first_row[input as usize] == value)
        );
    }
    let mut tiny = Tiny::new("llama", 128);
    let dir = save_reordered(&mut tiny, 32, by_input, |tensors| drop(tensors.remove(&format!("{QUERIES}.g_idx"))));
    tiny.config["quantization_config"]["static_groups"] = false.into();
    fs::write(dir.path().join("config.json"), tiny.config.to_string()).unwrap();
    assert_refused(Checkpoint::open(dir.path()), "act-order, but no tensor");
}

fn each_expert_has_its_own_inputs(device: &str, options: LoadOptions, bound: f64) {
    // The first expert's columns stay in order.
    fn by_expert(module: &str) -> usize {
        let expert = module.split('.').nth(5).and_then(|number| number.parse().ok());
        6 * expert.unwrap_or(0) + 1
    }
    let by_projection = |module: &str| by_expert(module) + if module.ends_with("up_proj") { 4 } else { 0 };
    let native = options.activations(Activations::Native);
    for stride in [by_expert as fn(&str) -> usize, by_projection] {
        let mut tiny = Tiny::new("qwen3_moe", 128);
        let dir = save_reordered(&mut tiny, 32, stride, |_| {});
        let got = with_session(dir.path(), device, native, |session| logits(session, &tokens(8), 6));
        assert_close(&got, &reference::logits(&tiny, &tokens(8)).concat(), bound, device);
    }
}

#[test]
fn act_order_gives_each_expert_its_own_inputs() {
    let stored = LoadOptions::default();
    each_expert_has_its_own_inputs("cpu", stored, 1e-4);
    each_expert_has_its_own_inputs("cpu", stored.recipe("f32".parse().unwrap()), 1e-4);
    each_expert_has_its_own_inputs("sim:sm_80", stored, 1e-2);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_act_order_gives_each_expert_its_own_inputs() {
    each_expert_has_its_own_inputs("cuda:0", LoadOptions::default(), 1e-2);
}

#[test]
fn a_scale_that_is_no_f16_makes_its_tensor_int8() {
    let name = "model.layers.0.mlp.experts.2.down_proj";
    let mut tiny = Tiny::new("qwen3_moe", 128);
    let dir = save_as_gptq(&mut tiny, 64, |tensors| tensors.get_mut(&format!("{name}.scales")).unwrap().1[0] = 1);
    assert_eq!(QuantizedFolder::open(dir.path()).unwrap().read(name).unwrap().format, Format::Int8);
    let options = LoadOptions::default().activations(Activations::Native);
    let got = with_session(dir.path(), "cpu", options, |session| logits(session, &tokens(8), 6));
    assert_close(&got, &reference::logits(&tiny, &tokens(8)).concat(), 1e-4, name);
}

#[test]
fn a_module_that_would_lose_anything_is_refused_by_name() {
    let with_first_word = |suffix: &str, word: u32| {
        let dir = save_as_gptq(&mut Tiny::new("llama", 128), 64, |tensors| {
            tensors.get_mut(&format!("{QUERIES}.{suffix}")).unwrap().1[..4].copy_from_slice(&word.to_le_bytes());
        });
        let options = QuantizeOptions::new("f32".parse().unwrap());
        quantize(&Checkpoint::open(dir.path())?, options, dir.path().join("out.gguf"), &())
    };
    assert_refused(with_first_word("g_idx", 1), "g_idx does not give each group 64 columns");
    assert_refused(with_first_word("scales", f32::NAN.to_bits()), "the scale NaN");
    assert_refused(with_first_word("bias", 1_f32.to_bits()), "q_proj.bias, which this configuration has no use for");
}

#[test]
fn settings_that_change_nothing_are_accepted_wherever_they_stand() {
    let mut tiny = Tiny::new("llama", 128);
    let dir = save_as_gptq(&mut tiny, 64, |_| {});
    let run = || with_session(dir.path(), "cpu", LoadOptions::default(), |session| logits(session, &tokens(8), 6));
    let expected = run();
    let mut scheme = tiny.config["quantization_config"].take();
    scheme["dynamic"] = json!({ "lm_head": {}, "-:.*visual.*": {} });
    for key in ["quantization_config", "compression_config"] {
        let mut config = tiny.config.clone();
        config[key] = scheme.clone();
        fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        assert_eq!(run(), expected, "{key}");
    }
}

#[test]
fn a_folder_that_does_not_state_its_scheme_is_refused() {
    let mut tiny = Tiny::new("llama", 128);
    let dir = save_as_gptq(&mut tiny, 64, |_| {});
    tiny.config.as_object_mut().unwrap().remove("quantization_config");
    fs::write(dir.path().join("config.json"), tiny.config.to_string()).unwrap();
    assert_refused(Checkpoint::open(dir.path()), "config.json has no quantization_config");
    assert_refused(QuantizedFolder::open(dir.path()), "config.json has no quantization_config");
}

#[test]
fn any_other_scheme_is_refused_by_name() {
    let mut tiny = Tiny::new("llama", 128);
    let dir = save_as_gptq(&mut tiny, 64, |_| {});
    let gptq = tiny.config["quantization_config"].clone();
    let awq = json!({ "quant_method": "awq" });
    let compressed = json!({
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": { "a": { "weights": { "num_bits": 4, "strategy": "group", "group_size": 128 } } },
    });
    let other_group = json!({ "weights": { "num_bits": 8, "strategy": "channel" } });
    for (good, path, value, cause) in [
        (&gptq, "bits", json!(3), "bits = 3"),
        (&gptq, "group_size", json!(16), "group_size = 16"),
        (&gptq, "group_size", json!(0), "group_size = 0"),
        (&gptq, "group_size", json!(32), "q_proj.scales"),
        (&gptq, "checkpoint_format", json!("marlin"), "marlin"),
        (&gptq, "checkpoint_format", json!("gptq"), "sym = false"),
        (&gptq, "dynamic", json!({ "+:.*mlp.*": { "bits": 8 } }), "dynamic"),
        (&gptq, "quant_method", json!("bitsandbytes"), "bitsandbytes"),
        (&awq, "version", json!("gemv"), "gemv"),
        (&compressed, "quantization_status", json!("calibration"), "calibration"),
        (&compressed, "quantization_status", json!("frozen"), "q_proj.weight"),
        (&compressed, "format", json!("marlin-24"), "marlin-24"),
        (&compressed, "transform_config", json!({ "config_groups": {} }), "transform_config"),
        (&compressed, "config_groups/b", other_group, "one scheme for all"),
        (&compressed, "config_groups/a/weights/strategy", json!("tensor"), "strategy"),
    ] {
        let config = &mut tiny.config["quantization_config"];
        *config = good.clone();
        *path.split('/').fold(config, |json: &mut Value, key| &mut json[key]) = value;
        fs::write(dir.path().join("config.json"), tiny.config.to_string()).unwrap();
        assert_refused(Checkpoint::open(dir.path()), cause);
    }
}

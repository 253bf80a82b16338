//! FP8 and NVFP4: folders that the tests pack themselves, and GGUF files with tensors of scales.

use std::fs;
use std::path::Path;

use lowbit::Activations;
use lowbit_formats::safetensors::RawInfo;
use lowbit_formats::{Format, fp8, gguf, nvfp4};
use lowbit_model::{Checkpoint, LoadOptions, QuantizeOptions, QuantizedFolder, quantize};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::forward::{assert_close, logits, tokens, with_session};
use crate::grids::{Tensors, add, save_with};
use crate::tiny::{EXPERTS, LAYERS, Tiny};
use crate::{assert_refused, reference};

const KEYS: &str = "model.layers.0.self_attn.k_proj";
const BLOCK: [usize; 2] = [48, 64];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Fp8ByTensor,
    Fp8ByRow,
    Fp8ByBlock,
    ModeloptNvfp4,
    CompressedNvfp4,
}

/// Replaces the model's projections by random ones of this kind, each with other scales.
fn save_as(tiny: &mut Tiny, kind: Kind, config: Value, edit: impl FnOnce(&mut Tensors)) -> TempDir {
    let mut tensors = Tensors::new();
    for (index, (name, (shape, values))) in tiny.tensors.iter_mut().enumerate() {
        let Some(module) = name.strip_suffix(".weight").filter(|module| module.ends_with("_proj")) else {
            add(&mut tensors, name.clone(), "f32", shape, values.iter().map(|value| value.to_bits()));
            continue;
        };
        let shape @ [n, k] = [shape[0], shape[1]];
        let noise = |len: usize| values[..len].iter().map(|value| (value.to_bits() >> 5) as u8);
        let scale = |at: usize| (3 + (index + at) % 7) as f32 * 1e-4;
        let mut put = |suffix: &str, dtype, shape: &[usize], bytes: &[u8]| {
            let name = format!("{module}.{suffix}");
            tensors.insert(name.clone(), (RawInfo::new(name, dtype, shape), bytes.into()));
        };
        put("input_scale", "f32", &[], &[0; 4]);
        let weight = if let Kind::ModeloptNvfp4 | Kind::CompressedNvfp4 = kind {
            let codes = Vec::from_iter(noise(n * k / 2));
            let scales = Vec::from_iter(noise(n * k / 16).map(|byte| 0x50 + byte % 24));
            let (codes_name, scale_name, stored) = match kind {
                Kind::ModeloptNvfp4 => ("weight", "weight_scale_2", scale(0)),
                _ => ("weight_packed", "weight_global_scale", scale(0).recip()),
            };
            put(codes_name, "u8", &[n, k / 2], &codes);
            put("weight_scale", "f8_e4m3", &[n, k / 16], &scales);
            put(scale_name, "f32", &[1], &stored.to_le_bytes());
            nvfp4::import(module, shape, &codes, &scales, scale(0))
        } else {
            let (suffix, covered, stored) = match kind {
                Kind::Fp8ByTensor => ("weight_scale", shape, vec![]),
                Kind::Fp8ByRow => ("weight_scale", [1, k], vec![n, 1]),
                _ => ("weight_scale_inv", BLOCK, vec![n.div_ceil(BLOCK[0]), k / BLOCK[1]]),
            };
            let codes = Vec::from_iter(noise(n * k).map(|byte| byte & !1));
            let scales = Vec::from_iter((0..stored.iter().product()).map(scale));
            put("weight", "f8_e4m3", &shape, &codes);
            put(suffix, "f32", &stored, &Vec::from_iter(scales.iter().flat_map(|scale| scale.to_le_bytes())));
            fp8::import(module, shape, &codes, &scales, covered)
        };
        *values = weight.unwrap().data().to_f32();
    }
    edit(&mut tensors);
    tiny.config["quantization_config"] = config;
    save_with(tiny, &tensors)
}

fn compressed(format: &str, weights: Value) -> Value {
    let scheme = json!({ "weights": weights, "input_activations": { "num_bits": 8, "dynamic": true } });
    json!({ "quant_method": "compressed-tensors", "format": format, "config_groups": { "a": scheme } })
}

fn compressed_nvfp4() -> Value {
    compressed("nvfp4-pack-quantized", json!({ "type": "float", "num_bits": 4, "strategy": "tensor_group" }))
}

fn run(path: &Path, options: LoadOptions) -> Vec<f64> {
    with_session(path, "cpu", options.activations(Activations::Native), |session| logits(session, &tokens(8), 6))
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn write(from: &Path, recipe: &str, out: &Path) -> lowbit_model::Result<()> {
    quantize(&Checkpoint::open(from)?, QuantizeOptions::new(recipe.parse()?), out, &()).map(drop)
}

#[test]
fn a_folder_computes_what_its_tensors_say() {
    let mut by_row = compressed("float-quantized", json!({ "type": "float", "num_bits": 8, "strategy": "channel" }));
    by_row["quantization_status"] = "frozen".into();
    for (architecture, kind, config) in [
        ("llama", Kind::Fp8ByTensor, json!({ "quant_method": "fp8", "activation_scheme": "static" })),
        ("qwen2", Kind::Fp8ByRow, by_row),
        ("qwen3_moe", Kind::Fp8ByBlock, json!({ "quant_method": "fp8", "weight_block_size": BLOCK })),
        ("llama", Kind::ModeloptNvfp4, Value::Null),
        ("qwen3_moe", Kind::CompressedNvfp4, compressed_nvfp4()),
    ] {
        let mut tiny = Tiny::new(architecture, 128);
        let dir = save_as(&mut tiny, kind, config, |_| {});
        let expected = reference::logits(&tiny, &tokens(8)).concat();
        assert_close(&run(dir.path(), LoadOptions::default()), &expected, 1e-4, &format!("{kind:?}"));
        let with_int8 = LoadOptions::default().activations(Activations::Int8);
        let got = with_session(dir.path(), "cpu", with_int8, |session| logits(session, &tokens(8), 6));
        assert_close(&got, &expected, 5e-2, &format!("{kind:?} with int8"));
    }
}

/// Puts the FP8 experts of each layer in one tensor, with their gate and up projections as one matrix.
fn stack_experts(tensors: &mut Tensors) {
    let stacks = [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])];
    for (layer, (stack, parts)) in (0..LAYERS).flat_map(|layer| stacks.map(|stack| (layer, stack))) {
        let experts = format!("model.layers.{layer}.mlp.experts");
        for (from, to, dtype) in [("weight", "", "f8_e4m3"), ("weight_scale", "_scale_inv", "f32")] {
            let (mut shape, mut bytes) = ([1, 1], Vec::new());
            for (expert, part) in (0..EXPERTS).flat_map(|expert| parts.iter().map(move |part| (expert, part))) {
                let (info, own) = tensors.remove(&format!("{experts}.{expert}.{part}.{from}")).unwrap();
                shape = info.shape.try_into().unwrap_or(shape);
                bytes.extend(own);
            }
            let name = format!("{experts}.{stack}{to}");
            tensors
                .insert(name.clone(), (RawInfo::new(name, dtype, &[EXPERTS, parts.len() * shape[0], shape[1]]), bytes));
        }
    }
}

#[test]
fn stacked_experts_are_the_same_as_separate_ones() {
    let save = |kind, edit: &dyn Fn(&mut Tensors)| {
        save_as(&mut Tiny::new("qwen3_moe", 128), kind, json!({ "quant_method": "fp8" }), edit)
    };
    for kind in [Kind::Fp8ByTensor, Kind::Fp8ByRow] {
        let [separate, stacked] = [save(kind, &|_| {}), save(kind, &stack_experts)];
        assert_eq!(run(stacked.path(), LoadOptions::default()), run(separate.path(), LoadOptions::default()));
    }
    let name = "model.layers.1.mlp.experts.down_proj_scale_inv";
    for (shape, cause) in [([1, 1], "but there are 5 experts"), ([EXPERTS, 3], "of shape [3]")] {
        let dir = save(Kind::Fp8ByTensor, &|tensors| {
            stack_experts(tensors);
            add(tensors, name.into(), "f32", &shape, vec![0; shape[0] * shape[1]].into_iter());
        });
        assert_refused(Checkpoint::open(dir.path()), cause);
    }
}

#[test]
fn nvfp4_goes_from_a_folder_to_gguf_with_no_value_changed() {
    let mut tiny = Tiny::new("qwen3_moe", 128);
    let config = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" });
    let dir = save_as(&mut tiny, Kind::ModeloptNvfp4, config, |_| {});
    let [first, second] = ["a.gguf", "b.gguf"].map(|name| dir.path().join(name));
    write(dir.path(), "nvfp4", &first).and_then(|()| write(&first, "nvfp4", &second)).unwrap();
    assert!(fs::read(&first).unwrap() == fs::read(second).unwrap());

    let file = gguf::open(&first).unwrap();
    let experts = file.tensor("blk.1.ffn_up_exps.weight").unwrap();
    let of_expert = |expert| &tiny.tensors[&format!("model.layers.1.mlp.experts.{expert}.up_proj.weight")].1;
    assert!(experts.format() == Format::Nvfp4 && experts.has_scales());
    assert!(experts.to_f32().iter().eq((0..experts.shape()[0]).flat_map(of_expert)));
    let encoded_while_loading = run(dir.path(), LoadOptions::default().recipe("nvfp4".parse().unwrap()));
    assert_eq!(run(&first, LoadOptions::default()), encoded_while_loading);
}

#[test]
fn small_weights_survive_nvfp4() {
    let mut tiny = Tiny::new("qwen2", 128);
    let name = format!("{KEYS}.weight");
    tiny.random(&name, &[64, 128], 0.0, 1e-4);
    let dir = tiny.save(1);
    let out = dir.path().join("out.gguf");
    write(dir.path(), "nvfp4", &out).unwrap();
    let got = gguf::open(&out).unwrap().tensor("blk.0.attn_k.weight").unwrap().to_f32();
    assert_close(&widen(&got), &widen(&tiny.tensors[&name].1), 0.1, &name);
    assert_eq!(
        run(&out, LoadOptions::default()),
        run(dir.path(), LoadOptions::default().recipe("nvfp4".parse().unwrap()))
    );
}

#[test]
fn a_file_that_cannot_have_a_scale_takes_another_format() {
    let dense = Tiny::new("granitemoe", 128);
    let mut quantized = Tiny::new("llama", 128);
    quantized.set(json!({ "model_type": "granite" }));
    let quantized_dir = save_as(&mut quantized, Kind::ModeloptNvfp4, Value::Null, |_| {});
    for (dir, tiny, format, bound) in
        [(dense.save(1), &dense, Format::Iq4Nl, 0.1), (quantized_dir, &quantized, Format::Q8_0, 0.01)]
    {
        let out = dir.path().join("out.gguf");
        let options = QuantizeOptions::new("nvfp4".parse().unwrap());
        let report = quantize(&Checkpoint::open(dir.path()).unwrap(), options, &out, &()).unwrap();
        assert!(report.tensors.iter().all(|tensor| tensor.format != Format::Nvfp4));
        assert!(report.fallbacks.iter().any(|it| it.tensor == "blk.0.attn_v.weight" && it.used == format));
        let got = gguf::open(&out).unwrap().tensor("blk.0.attn_v.weight").unwrap().to_f32();
        assert_close(&widen(&got), &widen(&tiny.tensors["model.layers.0.self_attn.v_proj.weight"].1), bound, "values");
    }
}

#[test]
fn what_is_not_read_is_refused_by_name() {
    let open = |kind, config| Checkpoint::open(save_as(&mut Tiny::new("llama", 128), kind, config, |_| {}).path());
    let float = |bits, strategy| {
        compressed("float-quantized", json!({ "type": "float", "num_bits": bits, "strategy": strategy }))
    };
    for (config, cause) in [
        (json!({ "quant_method": "fp8", "fmt": "e5m2" }), "e5m2"),
        (json!({ "quant_method": "fp8", "weight_block_size": [1, 32] }), "weight_block_size = [1,32]"),
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), "weight_scale_inv of shape [3, 2]"),
        (json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }), "W4A8_AWQ"),
        (json!({ "quant_method": "modelopt", "quantized_layers": { "a": { "quant_algo": "MXFP8" } } }), "MXFP8"),
        (compressed("mxfp4-pack-quantized", json!({})), "mxfp4-pack-quantized"),
        (float(4, "group"), "only as NVFP4"),
        (float(8, "group"), "FP8 by tensor, channel or block"),
    ] {
        assert_refused(open(Kind::Fp8ByBlock, config), cause);
    }

    let smoothing = format!("{KEYS}.pre_quant_scale");
    let add_smoothing = |tensors: &mut Tensors| add(tensors, smoothing.clone(), "f32", &[1], [0].into_iter());
    let dir = save_as(&mut Tiny::new("llama", 128), Kind::ModeloptNvfp4, Value::Null, add_smoothing);
    assert_refused(Checkpoint::open(dir.path()), &smoothing);
    assert_refused(QuantizedFolder::open(dir.path()).unwrap().read(KEYS), &smoothing);
    fs::write(dir.path().join("hf_quant_config.json"), r#"{ "quantization": { "quant_algo": "NVFP4_AWQ" } }"#).unwrap();
    assert_refused(Checkpoint::open(dir.path()), "NVFP4_AWQ");

    let spoil = |tensors: &mut Tensors| tensors.get_mut(&format!("{KEYS}.weight")).unwrap().1[200] = 0x7F;
    let dir = save_as(&mut Tiny::new("llama", 128), Kind::Fp8ByRow, Value::Null, spoil);
    assert_refused(write(dir.path(), "f32", &dir.path().join("out.gguf")), "row 1 has a NaN");
}

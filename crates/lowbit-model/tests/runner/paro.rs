//! AWQ and ParoQuant folders: writing them, running them, and refusing bad ones.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit::Activations;
use lowbit_formats::paro::{RotationData, read_weight};
use lowbit_formats::{Format, safetensors};
use lowbit_model::{Checkpoint, LoadOptions, QuantizeOptions, quantize};
use serde_json::{Value, json};

use crate::checkpoint::convert;
use crate::forward::{assert_close, logits, tokens, with_session};
use crate::tiny::{EXPERTS, Tiny};
use crate::{assert_refused, reference};

fn write(dir: &Path, name: &str) -> PathBuf {
    let out = dir.join(name);
    quantize(&Checkpoint::open(dir).unwrap(), QuantizeOptions::new(name.parse().unwrap()), &out, &()).unwrap();
    out
}

fn run(path: &Path, device: &str, options: LoadOptions) -> Vec<f64> {
    with_session(path, device, options, |session| logits(session, &tokens(8), 6))
}

fn native() -> LoadOptions {
    LoadOptions::default().activations(Activations::Native)
}

/// Gives the model the dense weights that a folder stands for, which it finds under their published names.
fn restore(tiny: &mut Tiny, folder: &Path, format: Format) {
    let file = safetensors::open(folder).unwrap();
    let dense = |module: &str, prefix: &str, shape: [usize; 2]| {
        let stored = read_weight(&file, module, format, shape).unwrap();
        let rotation =
            file.contains(&format!("{prefix}pairs")).then(|| RotationData::read(&file, prefix, 8, shape[1]).unwrap());
        rotation.map_or(stored.clone(), |rotation| rotation.restore(stored.data()).unwrap()).data().to_f32()
    };
    let expert = |layer: &str, index: &str, part: &str, shape| {
        let shared = if part == "down_proj" { "down" } else { "gate_up" };
        dense(&format!("{layer}experts.{index}.{part}"), &format!("{layer}experts.{shared}_weight_"), shape)
    };
    for (name, (shape, values)) in tiny.tensors.iter_mut().filter(|(name, _)| !name.ends_with(".attn.bias")) {
        let module = name.trim_end_matches(".weight");
        let stacked = |layer: &str, parts: &[&str]| {
            let each = (0..EXPERTS).flat_map(|index| parts.iter().map(move |part| (index.to_string(), part)));
            each.flat_map(|(index, part)| expert(layer, &index, part, [shape[1] / parts.len(), shape[2]])).collect()
        };
        *values = if let Ok(tensor) = file.tensor(name) {
            assert!(!name.ends_with("proj.weight"), "{name} was left as it was");
            tensor.to_f32()
        } else if let Some(layer) = module.strip_suffix("input_linear") {
            stacked(layer, &["gate_proj", "up_proj"])
        } else if let Some(layer) = module.strip_suffix("output_linear") {
            stacked(layer, &["down_proj"])
        } else if let Some((layer, (index, part))) =
            module.split_once("experts.").and_then(|(a, b)| Some((a, b.split_once('.')?)))
        {
            expert(layer, index, part, [shape[0], shape[1]])
        } else if name.starts_with("transformer") {
            let rows = dense(module, &format!("{module}."), [shape[1], shape[0]]);
            (0..rows.len()).map(|at| rows[at % shape[1] * shape[0] + at / shape[1]]).collect()
        } else {
            dense(module, &format!("{module}."), [shape[0], shape[1]])
        };
    }
}

#[test]
fn a_folder_computes_what_its_tensors_say_and_what_encoding_at_load_does() {
    for (architecture, width, name, format) in [
        ("llama", 128, "paro4", Format::Int4),
        ("gpt2", 128, "paro5", Format::Int5),
        ("qwen2", 128, "int4", Format::Int4),
        ("qwen3_moe", 128, "paro_mxfp4", Format::Mxfp4),
        ("granitemoe", 256, "paro4", Format::Int4),
    ] {
        let mut tiny = Tiny::new(architecture, width);
        let (dir, unquantized) = (tiny.save(2), reference::logits(&tiny, &tokens(8)).concat());
        let folder = write(dir.path(), name);
        let got = run(&folder, "cpu", native());
        restore(&mut tiny, &folder, format);
        let expected = reference::logits(&tiny, &tokens(8)).concat();
        assert_close(&got, &expected, 1e-4, architecture);
        assert_close(&got, &unquantized, 0.3, architecture);
        assert_eq!(got, run(dir.path(), "cpu", native().recipe(name.parse().unwrap())), "{architecture}");
        assert_close(&run(&convert(&folder, "f32").0, "cpu", native()), &expected, 1e-4, "its rotations undone");
        assert!(Checkpoint::open(&folder).unwrap().tokenizer().is_ok());
    }
}

#[test]
fn rotated_and_merged_gemms_run_in_a_graph_on_a_simulated_gpu() {
    let dir = Tiny::new("llama", 128).save(1);
    let folder = write(dir.path(), "paro4");
    assert_close(&run(&folder, "sim:sm_80", native()), &run(&folder, "cpu", native()), 5e-3, "paro4");
}

#[test]
fn rows_that_are_no_whole_groups_stay_in_f16() {
    let dir = Tiny::new("llama", 192).save(1);
    let mut checkpoint = Checkpoint::open(dir.path()).unwrap();
    checkpoint.keep_layers(1).unwrap();
    let out = dir.path().join("out");
    let report = quantize(&checkpoint, QuantizeOptions::new("PARO4".parse().unwrap()), &out, &()).unwrap();
    let config: Value = serde_json::from_slice(&fs::read(out.join("config.json")).unwrap()).unwrap();
    let left = config["quantization_config"]["modules_to_not_convert"].as_array().unwrap();
    assert_eq!((report.fallbacks.len(), left.len(), &left[0]), (6, 6, &json!("model.layers.0.self_attn.q_proj")));
    assert_eq!(Checkpoint::open(&out).unwrap().config(), checkpoint.config());
}

#[test]
fn what_is_not_a_good_folder_is_refused_by_name() {
    let dir = Tiny::new("llama", 128).save(1);
    let folder = write(dir.path(), "paro4");
    let again = |from: &Path, to: &Path| {
        quantize(&Checkpoint::open(from).unwrap(), QuantizeOptions::new("int4".parse().unwrap()), to, &())
    };
    assert_refused(again(dir.path(), &folder), "this name is taken");
    assert_refused(again(&folder, &dir.path().join("new")), "unquantized Hugging Face folder");
    assert_refused(again(&convert(dir.path(), "f16").0, &dir.path().join("new")), "unquantized Hugging Face folder");

    let (path, weights) = (folder.join("config.json"), folder.join("model.safetensors"));
    let good: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let with = |key: &str, value: Value| {
        let mut config = good.clone();
        config["quantization_config"][key] = value;
        fs::write(&path, config.to_string()).unwrap();
        Checkpoint::open(&folder)
    };
    assert_refused(with("krot", json!(9)), "krot = 9");
    assert_refused(with("krot", json!(4)), "q_proj.pairs");
    assert_refused(with("group_size", json!(64)), "group_size = 64");
    assert_refused(with("bits", json!(3)), "bits = 3");
    assert_refused(with("bits", json!(5)), "qweight_hi");
    assert_refused(with("quant_method", json!("hqq")), "hqq");
    assert_refused(with("quant_method", json!("awq")), "no use for");
    assert!(with("quant_method", json!("ParoQuant")).is_ok());

    let mut bytes = fs::read(&weights).unwrap();
    let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    let pairs = start + header["model.layers.1.mlp.up_proj.pairs"]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[pairs] = bytes[pairs + 2];
    fs::write(&weights, bytes).unwrap();
    assert_refused(Checkpoint::open(&folder), "layers.1.mlp.up_proj.*\": the pairs of round 0, group 0");
}

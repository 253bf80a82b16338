//! Adapters that the tests make themselves, and those that are refused.

use std::fs;

use lowbit::{Activations, Device};
use lowbit_model::{Checkpoint, LoadOptions, Model, QuantizeOptions, quantize};
use serde_json::json;
use tempfile::TempDir;

use crate::checkpoint::convert;
use crate::forward::{assert_close, logits, tokens};
use crate::tiny::{Tiny, VOCAB};
use crate::{assert_refused, reference};

const WIDTH: usize = 128;
const QUERIES: &str = "model.layers.1.self_attn.q_proj";

fn factor(module: &str, which: &str) -> String {
    format!("base_model.model.{module}.lora_{which}.weight")
}

/// One of rank 2, in the shape of a [`Tiny`] so that it can be edited and saved as one.
fn adapter(module: &str, rows: usize) -> Tiny {
    let mut adapter = Tiny::new("llama", WIDTH);
    adapter.config = json!({ "peft_type": "LORA", "r": 2, "lora_alpha": 6, "bias": "none", "modules_to_save": null });
    adapter.tensors.clear();
    adapter.random(&factor(module, "A"), &[2, WIDTH], 0.0, 0.3);
    adapter.random(&factor(module, "B"), &[rows, 2], 0.0, 0.3);
    adapter
}

fn save(adapter: &Tiny) -> TempDir {
    let dir = adapter.save(1);
    for name in ["config.json", "model.safetensors"] {
        fs::rename(dir.path().join(name), dir.path().join(format!("adapter_{name}"))).unwrap();
    }
    dir
}

#[test]
fn an_adapter_adds_its_product_to_a_folder_and_to_a_quantized_file() {
    let (mut tiny, adapter) = (Tiny::new("llama", WIDTH), adapter(QUERIES, WIDTH));
    let (dir, adapter_dir) = (tiny.save(1), save(&adapter));
    let [a, b] = ["A", "B"].map(|which| &adapter.tensors[&factor(QUERIES, which)].1);
    for (at, value) in tiny.tensors.get_mut(&format!("{QUERIES}.weight")).unwrap().1.iter_mut().enumerate() {
        *value += 3.0 * (0..2).map(|rank| b[at / WIDTH * 2 + rank] * a[rank * WIDTH + at % WIDTH]).sum::<f32>();
    }
    let expected = reference::logits(&tiny, &tokens(8)).concat();

    let stream = "cpu".parse::<Device>().unwrap().stream().unwrap();
    for (base, bound) in [(dir.path(), 1e-5), (&convert(dir.path(), "q8_0").0, 0.05)] {
        let mut checkpoint = Checkpoint::open(base).unwrap();
        checkpoint.merge_lora(&adapter_dir).unwrap();
        let options = LoadOptions::default().activations(Activations::Native);
        let model = Model::load(&stream, &checkpoint, options, &()).unwrap();
        assert_close(&logits(&mut model.session(&stream).unwrap(), &tokens(8), 6), &expected, bound, "merged");
        let as_folder = QuantizeOptions::new("int4".parse().unwrap());
        assert_refused(quantize(&checkpoint, as_folder, dir.path().join("out"), &()), "with no adapter");
    }
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    let dir = Tiny::new("llama", WIDTH).save(1);
    let merge = |adapter: &Tiny| Checkpoint::open(dir.path()).unwrap().merge_lora(save(adapter));
    for (key, value) in [
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("target_parameters", json!(["experts.down_proj"])),
        ("a_future_variant", json!(true)),
        ("lora_alpha", json!(null)),
        ("alpha_pattern", json!({ "(": 1 })),
    ] {
        let mut adapter = adapter(QUERIES, WIDTH);
        adapter.config[key] = value;
        assert_refused(merge(&adapter), &format!("adapter with {key} = "));
    }
    assert_refused(merge(&adapter(QUERIES, 64)), "another model's");
    assert_refused(merge(&adapter("lm_head", VOCAB)), "lm_head.lora_");
    assert_refused(merge(&adapter("model.layers.2.self_attn.q_proj", WIDTH)), "layers.2.self_attn.q_proj.lora_");
    assert_refused(merge(&adapter("model.visual.qkv", WIDTH)), "nothing for the text model");

    let mut damaged = adapter(QUERIES, WIDTH);
    damaged.set(json!({ "use_dora": true }));
    assert_refused(merge(&damaged), "lora_magnitude_vector");
}

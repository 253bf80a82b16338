//! What `quantize` offers those who publish files: formats by name or for a size, parts, and a model's card.

use std::fs;
use std::path::Path;

use lowbit::Device;
use lowbit_formats::imatrix::{self, Imatrix, Sample};
use lowbit_formats::{Format, gguf};
use lowbit_model::{
    Checkpoint, Chunks, LoadOptions, Model, QuantizeOptions, QuantizePlan, Quantized, Result, TensorType, quantize,
};
use serde_json::json;

use crate::assert_refused;
use crate::checkpoint::convert;
use crate::tiny::{START, Tiny};

fn plan(checkpoint: &Checkpoint, options: QuantizeOptions) -> Result<Quantized> {
    Ok(QuantizePlan::new(checkpoint, options, "out.gguf", &())?.report().clone())
}

fn format_of(report: &Quantized, name: &str) -> Format {
    report.tensors.iter().find(|tensor| tensor.name == format!("{name}.weight")).unwrap().format
}

fn types(texts: &[&str]) -> Result<Vec<TensorType>> {
    texts.iter().map(|text| text.parse()).collect()
}

/// Through a file, which gives it an origin.
fn measure(checkpoint: &Checkpoint, dir: &Path) -> Imatrix {
    let stream = "cpu".parse::<Device>().unwrap().stream().unwrap();
    let text = "The quick brown fox jumps over 13 lazy dogs, and then sleeps.";
    let chunks = Chunks::new(&checkpoint.tokenizer().unwrap(), text, 16, Some(3)).unwrap();
    let model = Model::load(&stream, checkpoint, LoadOptions::default(), &()).unwrap();
    let path = dir.join("fox.gguf");
    model.imatrix(&stream, &chunks, &()).unwrap().save(&path, &Sample::new("/home/me/fox.txt", 3, 16)).unwrap();
    imatrix::open(path).unwrap()
}

#[test]
fn the_first_glob_that_matches_a_matrix_gives_its_format() {
    let dir = Tiny::new("qwen3_moe", 128).save(1);
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    let with = |recipe: &str, texts: &[&str]| {
        plan(&checkpoint, QuantizeOptions::new(recipe.parse()?).tensor_types(&types(texts)?))
    };
    let report = with("q4_0", &["blk.?.attn_v.weight=F16", "blk.[1-9].*=q5_1", "output=q4_k"]).unwrap();
    for (name, format) in [
        ("blk.1.attn_v", Format::F16),
        ("blk.1.ffn_up_exps", Format::Q5_1),
        ("blk.1.ffn_gate_inp", Format::F32),
        ("blk.1.attn_norm", Format::F32),
        ("blk.0.attn_output", Format::Q4_0),
        ("output", Format::Q5_0),
    ] {
        assert_eq!(format_of(&report, name), format, "{name}");
    }
    assert_eq!(report.fallbacks[0].wanted, Format::Q4K);

    assert_refused(with("q4_0", &["attn_v=q8_0"]), "matches no matrix");
    assert_refused(with("q4_0", &["*=q8_0", "output=f16"]), "an earlier one");
    assert_refused(with("q4_0", &["output"]), "no GLOB=TYPE");
    assert_refused(with("q4_0", &["[=q8_0"]), "no GLOB=TYPE");
    assert_refused(with("q4_0", &["*=int4"]), "GGUF has no type");
    assert_refused(with("int4", &["*=q8_0"]), "makes a folder");
}

#[test]
fn a_file_for_a_size_fills_it_and_spares_what_matters() {
    for architecture in ["llama", "qwen3_moe"] {
        let dir = Tiny::new(architecture, 256).save(1);
        let mut checkpoint = Checkpoint::open(dir.path()).unwrap();
        let imatrix = measure(&checkpoint, dir.path());
        checkpoint.keep_layers(1).unwrap();
        let size = plan(&checkpoint, QuantizeOptions::new("q5_0".parse().unwrap())).unwrap().files[0].1;
        let pinned = types(&["*.attn_q=q4_0"]).unwrap();
        let out = dir.path().join("out.gguf");
        let options = QuantizeOptions::for_size(size, &imatrix).tensor_types(&pinned);
        let report = quantize(&checkpoint, options, &out, &()).unwrap();
        assert!((size * 97 / 100..=size).contains(&fs::metadata(&out).unwrap().len()), "{report:?}");
        let bits = |name| format_of(&report, name).bits_per_value();
        assert!(bits("blk.0.attn_v") > bits("blk.0.attn_output"), "{report:?}");
        assert_eq!(format_of(&report, "blk.0.attn_q"), Format::Q4_0);
        assert!(Checkpoint::open(&out).is_ok());

        let roomy = plan(&checkpoint, QuantizeOptions::for_size(u64::MAX, &imatrix)).unwrap();
        assert_eq!(roomy.tensors, plan(&checkpoint, QuantizeOptions::new("q8_0".parse().unwrap())).unwrap().tensors);
        assert_refused(plan(&checkpoint, QuantizeOptions::for_size(size / 8, &imatrix)), "takes at least");
    }
}

#[test]
fn a_divisor_of_the_logits_counts_once() {
    let output_format = |divisor: f32| {
        let mut tiny = Tiny::new("granitemoe", 256);
        tiny.config["logits_scaling"] = json!(divisor);
        tiny.tensors.get_mut("model.norm.weight").unwrap().1.iter_mut().for_each(|weight| *weight *= divisor);
        let dir = tiny.save(1);
        let checkpoint = Checkpoint::open(dir.path()).unwrap();
        let size = plan(&checkpoint, QuantizeOptions::new("q5_0".parse().unwrap())).unwrap().files[0].1;
        let imatrix = measure(&checkpoint, dir.path());
        format_of(&plan(&checkpoint, QuantizeOptions::for_size(size, &imatrix)).unwrap(), "token_embd")
    };
    assert_eq!(output_format(16.0), output_format(1.0));
}

#[test]
fn a_file_says_whose_model_it_is() {
    let mut tiny = Tiny::new("llama", 128);
    tiny.tokenizer_config["sep_token"] = json!("<|im_start|>");
    let (saved, parent) = (tiny.save(1), tempfile::tempdir().unwrap());
    let dir = parent.path().join("models--me--Tiny-1M/snapshots/0123");
    fs::create_dir_all(dir.parent().unwrap()).unwrap();
    fs::rename(saved.keep(), &dir).unwrap();
    let card = "\n---\r\nmodel-index:\n- name: not this\n  license: nor this\nlicense: [mit, other]\nlicense_name: 'mine: v2'\n\
                license_link: ~\nlanguage: &both [en, no]\nnested: [*both, *both]\nbase_model:\n- you/Base-1M\n- /home/me/old\n\
                ---\nlicense: text\n";
    fs::write(dir.join("README.md"), card).unwrap();

    let checkpoint = Checkpoint::open(&dir).unwrap();
    let imatrix = measure(&checkpoint, &dir);
    let out = dir.join("out.gguf");
    quantize(&checkpoint, QuantizeOptions::new("q8_0".parse().unwrap()).imatrix(&imatrix), &out, &()).unwrap();
    let file = gguf::open(out).unwrap();
    for (key, value) in [
        ("general.name", "Tiny-1M"),
        ("general.license", "mit,other"),
        ("general.license.name", "mine: v2"),
        ("general.base_model.0.organization", "you"),
        ("general.base_model.0.name", "Base-1M"),
        ("general.base_model.1.name", "old"),
        ("quantize.imatrix.file", "fox.gguf"),
        ("quantize.imatrix.dataset", "fox.txt"),
    ] {
        assert_eq!(file.metadata().get::<&str>(key).unwrap(), value);
    }
    for (key, value) in [
        ("general.base_model.count", 2),
        ("quantize.imatrix.chunks_count", 3),
        ("quantize.imatrix.entries_count", 15),
        ("tokenizer.ggml.seperator_token_id", START),
    ] {
        assert_eq!(file.metadata().get::<u32>(key).unwrap(), value);
    }
    assert!(file.metadata().get::<&gguf::Strings>("general.languages").unwrap().iter().eq(["en", "no"]));
    assert!(file.metadata().value("general.license.link").is_none());

    for (card, caveat) in [("---\nlicense: [\n---", "README.md"), ("---\nname: Dolphi3\n---", "Phi-3's tokens")] {
        fs::write(dir.join("README.md"), card).unwrap();
        assert!(convert(&dir, "q8_0").1.caveats.iter().any(|it| it.contains(caveat)), "{card}");
    }
}

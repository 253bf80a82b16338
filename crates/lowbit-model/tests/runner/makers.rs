//! Adapters and quantized folders, against the code that makes them. `makers.py` runs that.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lowbit::Activations;
use lowbit_formats::{Format, gguf};
use lowbit_model::{Checkpoint, LoadOptions, Model, QuantizeOptions, quantize};

use crate::assert_refused;
use crate::forward::{assert_close, logits};

fn cases(what: &str) -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(what);
    let mut python = Command::new(env::var_os("LOWBIT_TEST_PYTHON").expect("LOWBIT_TEST_PYTHON names no interpreter"));
    assert!(python.args(["-c", include_str!("makers.py"), what]).arg(&root).status().unwrap().success());
    let cases = Vec::from_iter(fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!cases.is_empty());
    cases
}

/// All the values of a model, through a GGUF file that is left at `out`.
fn values(checkpoint: &Checkpoint, out: &Path) -> Vec<f64> {
    quantize(checkpoint, QuantizeOptions::new("f32".parse().unwrap()), out, &()).unwrap();
    gguf::open(out).unwrap().tensors().flat_map(|tensor| tensor.to_f32()).map(f64::from).collect()
}

/// The logits on the CPU, and the format of the first layer's first matrix.
fn run(checkpoint: &Checkpoint) -> (Vec<f64>, Format) {
    let stream = "cpu".parse::<lowbit::Device>().unwrap().stream().unwrap();
    let model = Model::load(&stream, checkpoint, LoadOptions::default().activations(Activations::Native), &()).unwrap();
    let logits = logits(&mut model.session(&stream).unwrap(), &[3, 200, 17, 99, 5], 3);
    (logits, model.layer_weights().next().unwrap().0.format())
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with peft and without gptqmodel, which peft would import"]
fn an_adapter_is_merged_as_peft_merges_it() {
    for case in cases("adapters") {
        let name = &case.display().to_string();
        let open = |path: &str| Checkpoint::open(case.join(path)).unwrap();
        let expected = values(&open("expected"), &case.join("expected.gguf"));
        assert_ne!(values(&open("model"), &case.join("base.gguf")), expected);
        for base in ["model", "base.gguf"] {
            let mut checkpoint = open(base);
            let merged = checkpoint.merge_lora(case.join("adapter"));
            if base == "base.gguf" && name.ends_with("qwen3_5") {
                assert_refused(merged, "linear_attn");
                continue;
            }
            merged.unwrap();
            assert_close(&values(&checkpoint, &case.join("merged.gguf")), &expected, 2e-7, name);
            assert_close(&run(&checkpoint).0, &run(&open("expected")).0, 1e-5, name);
        }
    }
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with compressed-tensors and gptqmodel"]
fn a_quantized_folder_has_just_the_values_that_its_makers_decode() {
    for case in cases("grids") {
        let name = case.file_name().unwrap().to_str().unwrap();
        let [model, expected] = ["model", "expected"].map(|part| Checkpoint::open(case.join(part)).expect(name));
        assert!(values(&model, &case.join("a.gguf")) == values(&expected, &case.join("b.gguf")), "{name}");
        let (logits, format) = run(&model);
        assert!(name.starts_with(format.name()), "{name} is {format}");
        assert_close(&logits, &run(&expected).0, 1e-4, name);
    }
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with compressed-tensors and nvidia-modelopt"]
fn fp8_and_nvfp4_have_the_values_that_their_makers_decode() {
    for case in cases("floats") {
        let name = case.file_name().unwrap().to_str().unwrap();
        let [model, expected] = ["model", "expected"].map(|part| Checkpoint::open(case.join(part)).expect(name));
        let [got, want] = [&model, &expected].map(|checkpoint| values(checkpoint, &case.join("values.gguf")));
        // It divides by its scale, and lowbit multiplies by the inverse, as llama.cpp and vLLM do.
        let roundings = if name == "nvfp4_scaled-compressed" { 2.0 * f64::from(f32::EPSILON) } else { 0.0 };
        let is_same = |(got, want): (&f64, &f64)| (got - want).abs() <= roundings * want.abs();
        assert!(got.len() == want.len() && got.iter().zip(&want).all(is_same), "{name}");
        let (logits, format) = run(&model);
        assert!(name.starts_with(format.name()), "{name} is {format}");
        assert_close(&logits, &run(&expected).0, 1e-4, name);
    }
}

//! Tokenizers, chat templates and the hub.
//!
//! The ignored tests compare with `transformers` and `huggingface_hub`, in the interpreter that `LOWBIT_TEST_PYTHON`
//! names. `cargo xtask test` runs them.

mod cases;
mod conversion;
mod hub;
mod mock_hub;
mod reference;
mod templates;
#[allow(dead_code, reason = "the runner's tests use the rest")]
#[path = "../runner/tiny.rs"]
mod tiny;
mod tokenizer;

use std::path::{Path, PathBuf};

use lowbit_formats::gguf;
use lowbit_model::{Checkpoint, QuantizeOptions, Result, Tokenizer, quantize};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("this should have been refused").to_string();
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}

fn open(model: impl AsRef<Path>) -> Result<Tokenizer> {
    // A temporary folder lives as long as `model` does.
    Checkpoint::open(model.as_ref())?.tokenizer()
}

/// The GGUF file of a folder, and what `quantize` says about llama.cpp.
fn convert(dir: &Path) -> (PathBuf, Vec<String>) {
    convert_to(dir, dir.join("model.gguf"))
}

fn convert_to(model: &Path, out: PathBuf) -> (PathBuf, Vec<String>) {
    let options = QuantizeOptions::new("q8_0".parse().unwrap());
    let report = quantize(&Checkpoint::open(model).unwrap(), options, &out, &()).unwrap();
    (out, report.caveats)
}

/// The tokenizer of a GGUF file as another program would have written it: without our own keys, and after `edit`.
fn open_as_foreign(path: &Path, edit: impl FnOnce(&mut gguf::Metadata)) -> Result<Tokenizer> {
    let (file, out) = (gguf::open(path)?, path.with_file_name("foreign.gguf"));
    let mut metadata = file.metadata().clone();
    for (key, _) in file.metadata().iter().filter(|(key, _)| key.starts_with("tokenizer.lowbit.")) {
        metadata.remove(key);
    }
    edit(&mut metadata);
    let mut writer = gguf::Writer::create(&out, &metadata, file.tensors().map(Into::into))?;
    file.tensors().try_for_each(|tensor| writer.write(tensor))?;
    writer.finish()?;
    open(out)
}

fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let mut decoder = tokenizer.decoder();
    tokens.iter().map(|&token| decoder.push(token)).collect::<String>() + &decoder.finish()
}

/// The same `count` texts in every run, drawn from a regular expression.
fn samples(pattern: &str, count: usize) -> Vec<String> {
    let (mut runner, texts) = (TestRunner::deterministic(), proptest::string::string_regex(pattern).unwrap());
    (0..count).map(|_| texts.new_tree(&mut runner).unwrap().current()).collect()
}

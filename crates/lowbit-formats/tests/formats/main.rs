//! The crate through its public interface.

mod decode;
mod encode;
mod gguf_files;
mod other_files;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use lowbit_formats::{Format, Result, TensorData};
use proptest::test_runner::{Config, RngSeed};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

fn block_formats() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| !format.is_dense())
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn bytes_of(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn dense<'a>(name: &'a str, shape: &[usize], bytes: &'a [u8]) -> TensorData<'a> {
    TensorData::new(name, Format::F32, shape, bytes).unwrap()
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

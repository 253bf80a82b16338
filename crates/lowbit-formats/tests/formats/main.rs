//! The crate through its public interface.

mod decode;
mod encode;
mod fp8;
mod gguf_files;
mod grid;
mod mxfp4;
mod nvfp4;
mod other_files;
mod paro;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use lowbit_formats::safetensors::{self, RawInfo};
use lowbit_formats::{Format, Result, TensorData};
use proptest::test_runner::{Config, RngSeed};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

fn block_formats() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| !format.is_dense())
}

fn ggml_formats() -> impl Iterator<Item = Format> {
    block_formats().filter(|format| format.ggml_id().is_some())
}

/// Bytes that look random, and are the same in every run.
fn noise(len: usize) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(len as u64), next).skip(2).map(|state| (state >> 56) as u8).take(len).collect()
}

/// A safetensors file of these tensors.
fn raw_file(tensors: &[(RawInfo, Vec<u8>)]) -> safetensors::File {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let mut writer = safetensors::Writer::create_raw(&path, tensors.iter().map(|(info, _)| info.clone())).unwrap();
    tensors.iter().for_each(|(info, bytes)| writer.write_raw(info, bytes).unwrap());
    writer.finish().unwrap();
    safetensors::open(path).unwrap()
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

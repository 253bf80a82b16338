//! lowbit beside the libraries that it is measured against.

mod cpu;
mod gpu;

use std::process::Command;

pub use self::cpu::compare_models;
pub use self::gpu::{compare_kernels, compare_models_on_gpu};
use crate::shell::{Result, cargo, root, target};

pub const LLAMA_MANIFEST: &str = "xtask/peers/llama-cpp/Cargo.toml";

/// Builds a package of lowbit's as its users do, for any processor of the architecture.
fn build_ours(package: &str) -> Result<Command> {
    let mut command = cargo(&["build", "--release", "--package", package, "--target-dir"]);
    command.arg(target()?).current_dir(root());
    Ok(command)
}

/// Builds a program that links llama.cpp, for this processor.
fn build_theirs(program: &str) -> Result<Command> {
    let mut command = cargo(&["build", "--release", "--locked", "--manifest-path", LLAMA_MANIFEST, "--bin", program]);
    command.arg("--target-dir").arg(target()?.join("llama-cpp"));
    command.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=native").current_dir(root());
    Ok(command)
}

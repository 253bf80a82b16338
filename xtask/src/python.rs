//! The tests of the Python package, which run with PyTorch and `transformers`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{Result, answer, run};
use crate::tools::{Venv, conda};

const SOURCES: &str = "crates/lowbit-py/python";
const BESIDES_TORCH: [&str; 6] = ["transformers>=5.17", "peft>=0.18.1", "accelerate", "numpy>=2.1", "openai", "pytest"];

/// An interpreter that has what the tests need. conda-forge's PyTorch is a tenth the size of PyPI's, which brings CUDA.
pub fn interpreter(venv: &Venv, target: &Path) -> Result<PathBuf> {
    if let Some(chosen) = std::env::var_os("LOWBIT_TEST_PYTHON") {
        return Ok(chosen.into());
    }
    let Some(mut conda) = conda() else {
        run(venv.pip("install")?.arg("torch>=2.10").args(BESIDES_TORCH))?;
        return Ok(venv.program("python").get_program().into());
    };
    let (prefix, python) = (target.join("torch"), target.join("torch/bin/python"));
    if !has_packages(&python) {
        // Another checkout may have made it with fewer. What was downloaded for it stays in conda's cache.
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        run(conda.args(["python=3.11", "pytorch-cpu>=2.10"]).args(BESIDES_TORCH).arg("-p").arg(prefix))?;
    }
    Ok(python)
}

/// Whether an interpreter has everything in [`BESIDES_TORCH`], in a version that will do.
fn has_packages(python: &Path) -> bool {
    const CHECK: &str =
        "import sys; from importlib.metadata import version; from packaging.requirements import Requirement
sys.exit(not all(version(wanted.name) in wanted.specifier for wanted in map(Requirement, sys.argv[1:])))";
    answer(Command::new(python).args(["-c", CHECK]).args(BESIDES_TORCH)).is_some()
}

/// The makers of quantized checkpoints, with just those of their dependencies that packing and unpacking import.
const MAKERS: [&str; 11] = [
    "compressed-tensors==0.21.0",
    "gptqmodel==7.7.0",
    "nvidia-modelopt==0.49.0",
    "antlr4-python3-runtime==4.9.3",
    "omegaconf",
    "pulp<4",
    "device-smi",
    "logbar",
    "loguru",
    "pypcre",
    "threadpoolctl",
];

/// A folder for `PYTHONPATH` that has [`MAKERS`]. In the interpreter's own they would change how `transformers` acts.
pub fn makers(python: &Path, target: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(target.join("makers"))?;
    if !folder.exists() {
        run(Command::new(python)
            .args(["-m", "pip", "install", "--quiet", "--no-deps", "--target"])
            .arg(&folder)
            .args(MAKERS))?;
    }
    Ok(folder)
}

/// The command that runs the tests, on the module of the last build. It goes where `maturin develop` would put it.
pub fn pytest(python: &Path, target: &Path) -> Result<Command> {
    fs::copy(target.join("debug/lib_native.so"), Path::new(SOURCES).join("lowbit/_native.abi3.so"))?;
    let mut command = Command::new(python);
    command.args(["-m", "pytest", "-q", "-rs"]).env("PYTHONPATH", std::path::absolute(SOURCES)?);
    Ok(command)
}

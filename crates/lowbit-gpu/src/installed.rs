//! Where people install the vendors' libraries: with a toolkit, in a conda environment, or as Python wheels.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use glob::{Pattern, glob};
use libloading::Library;

/// Where a toolkit or a conda environment keeps its libraries.
const IN_CUDA_PREFIX: &[&str] = &["lib64", "lib", "targets/*/lib", "bin", "bin/x64", "Library/bin"];
/// Where NVIDIA's wheels for CUDA 13 and for CUDA 12 put them.
const IN_CUDA_WHEELS: &[&str] = &[
    "nvidia/cu[0-9]*/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cuda_nvrtc/bin",
    "nvidia/cublas/lib",
    "nvidia/cublas/bin",
    "nvidia/nccl/lib",
];
const IN_ROCM_WHEELS: &[&str] = &["_rocm_sdk_core/lib"];

/// The folders that may hold CUDA's libraries, the likeliest first.
pub(crate) fn cuda_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let prefixes = named.chain(below(Path::new("/"), &["usr/local/cuda", "usr/local/cuda-*", "opt/cuda"]));
    prefixes.flat_map(|prefix| below(&prefix, IN_CUDA_PREFIX)).chain(in_wheels(IN_CUDA_WHEELS, true))
}

/// The folders that may hold ROCm's libraries, the likeliest first.
pub(crate) fn rocm_folders() -> impl Iterator<Item = PathBuf> {
    let prefixes = ["ROCM_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable).chain(["/opt/rocm".into()]);
    // Every machine without an NVIDIA GPU comes here, and only one with AMD's driver should pay for asking Python.
    let has_driver = ["/dev/kfd", "/dev/dxg"].iter().any(|device| Path::new(device).exists());
    prefixes.map(|prefix| prefix.join("lib")).chain(in_wheels(IN_ROCM_WHEELS, has_driver))
}

/// Loads one of the vendors' libraries. A failure is the loader's reason.
pub(crate) fn open_library(path: &Path) -> Result<Library, String> {
    // SAFETY: the initialisers of the vendors' libraries have no preconditions.
    unsafe { Library::new(path) }.map_err(|error| {
        let why = loader_message(&error);
        tracing::trace!("cannot load {}: {why}", path.display());
        why
    })
}

/// The system loader's own words, which libloading keeps as the error's source.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// An environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

/// Asking Python takes a while, so it comes last, and happens only if the other folders do not serve.
fn in_wheels(patterns: &'static [&'static str], ask_python: bool) -> impl Iterator<Item = PathBuf> {
    static PYTHON_PATH: LazyLock<Vec<PathBuf>> = LazyLock::new(python_path);
    let from_python = ask_python.then_some(&PYTHON_PATH).into_iter().flat_map(|path| path.iter().cloned());
    environments().into_iter().chain(from_python).flat_map(|packages| below(&packages, patterns))
}

/// The `site-packages` of the environment that holds this program, and of those that are activated.
fn environments() -> Vec<PathBuf> {
    // An environment that is not activated shows only in the path of its program, `ROOT/bin/python`.
    let own = env::args_os().next().and_then(|program| Some(Path::new(&program).parent()?.parent()?.to_owned()));
    let own = own.and_then(|root| std::path::absolute(root).ok());
    let roots = own.into_iter().chain(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable));
    roots.flat_map(|root| below(&root, &["lib/python*/site-packages", "Lib/site-packages"])).collect()
}

fn python_path() -> Vec<PathBuf> {
    let answer = Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let answer = answer.map(|answer| answer.stdout).unwrap_or_default();
    // The list starts with the working directory, which is no place to take a library from.
    String::from_utf8_lossy(&answer).lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}

/// The paths under `root` that match each pattern, later releases first.
fn below(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let root = Pattern::escape(root.to_string_lossy().trim_end_matches('/'));
    let matches = |pattern| glob(&format!("{root}/{pattern}")).into_iter().flatten().flatten().collect::<Vec<_>>();
    patterns.iter().flat_map(|pattern| matches(pattern).into_iter().rev()).collect()
}

//! Finds NVRTC, and CUDA's other libraries, wherever people install them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use glob::{Pattern, glob};

use super::nvrtc::Nvrtc;
use super::variable;
use crate::driver::cuda;
use crate::{Error, Result};

const OLDEST_MAJOR: i32 = 12;
/// The release to look for first when there is no driver to suit.
const DEFAULT_MAJOR: i32 = 13;

/// Where a toolkit or a conda environment keeps its libraries.
const IN_PREFIX: &[&str] = &["lib64", "lib", "targets/*/lib", "bin", "bin/x64", "Library/bin"];
/// Where NVIDIA's wheels for CUDA 13 and for CUDA 12 put them.
const IN_PACKAGES: &[&str] = &[
    "nvidia/cu[0-9]*/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cuda_nvrtc/bin",
    "nvidia/cublas/lib",
    "nvidia/cublas/bin",
    "nvidia/nccl/lib",
];

/// The newest usable release whose major number is at most `limit`.
pub(super) fn find(limit: i32) -> Result<Nvrtc> {
    // A driver runs what its own major release and earlier ones compile.
    let driver = cuda::version().ok().map(|version| version / 1000).filter(|&major| major >= OLDEST_MAJOR);
    let newest = driver.unwrap_or(DEFAULT_MAJOR).min(limit);
    let mut majors = (OLDEST_MAJOR..=newest).rev();
    let wheel = if newest == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("'nvidia-cuda-nvrtc=={newest}.*'") };
    let missing = |problem: String| {
        Error::NoCompiler(format!(
            "{problem}. Get it with `pip install {wheel}`, with `conda install -c conda-forge cuda-nvrtc={newest}` \
             or from the CUDA toolkit; if it is in an unusual place, set LOWBIT_NVRTC to the library or its folder"
        ))
    };
    let usable = |path: PathBuf| match Nvrtc::load(&path) {
        Ok(nvrtc) if (OLDEST_MAJOR..=driver.unwrap_or(limit).min(limit)).contains(&nvrtc.release.0) => {
            tracing::debug!("using {}", path.display());
            Some(nvrtc)
        }
        Ok(_) => None,
        Err(error) => {
            tracing::trace!(%error, "cannot load {}", path.display());
            None
        }
    };

    let wanted = format!("NVIDIA's compiler NVRTC, for CUDA {newest} or earlier,");
    if let Some(chosen) = variable("LOWBIT_NVRTC") {
        let file = |place: PathBuf, major| if place.is_dir() { place.join(file_name(major)) } else { place };
        let found = majors.find_map(|major| env::split_paths(&chosen).find_map(|place| usable(file(place, major))));
        return found.ok_or_else(|| missing(format!("{wanted} is not at {} (LOWBIT_NVRTC)", chosen.display())));
    }
    let found = majors.find_map(|major| {
        usable(file_name(major).into())
            .or_else(|| cuda_folders().map(|dir| dir.join(file_name(major))).find_map(usable))
    });
    found.ok_or_else(|| missing(format!("{wanted} was not found")))
}

/// Asking Python takes a while, so it comes last, and only if the others do not serve.
pub(crate) fn cuda_folders() -> impl Iterator<Item = PathBuf> {
    static PLACES: [LazyLock<Vec<PathBuf>>; 2] = [LazyLock::new(installations), LazyLock::new(python_packages)];
    PLACES.iter().flat_map(|place| place.iter().cloned())
}

fn file_name(major: i32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn installations() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let prefixes = named.chain(below(Path::new("/"), &["usr/local/cuda", "usr/local/cuda-*", "opt/cuda"]));
    // An environment that is not activated shows only in the path of its program, `ROOT/bin/python`.
    let own = env::args_os().next().and_then(|program| Some(Path::new(&program).parent()?.parent()?.to_owned()));
    let own = own.and_then(|root| std::path::absolute(root).ok());
    let environments = own.into_iter().chain(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable));
    let packages = environments.flat_map(|root| below(&root, &["lib/python*/site-packages", "Lib/site-packages"]));
    let wheels = packages.flat_map(|packages| below(&packages, IN_PACKAGES));
    prefixes.flat_map(|prefix| below(&prefix, IN_PREFIX)).chain(wheels).collect()
}

fn python_packages() -> Vec<PathBuf> {
    let answer = Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let answer = answer.map(|answer| answer.stdout).unwrap_or_default();
    let paths = String::from_utf8_lossy(&answer);
    // The list starts with the working directory, which is no place to take a library from.
    paths.lines().map(Path::new).filter(|path| path.is_absolute()).flat_map(|path| below(path, IN_PACKAGES)).collect()
}

/// The paths under `root` that match each pattern, later releases first.
fn below(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let root = Pattern::escape(root.to_string_lossy().trim_end_matches('/'));
    let matches = |pattern| glob(&format!("{root}/{pattern}")).into_iter().flatten().flatten().collect::<Vec<_>>();
    patterns.iter().flat_map(|pattern| matches(pattern).into_iter().rev()).collect()
}

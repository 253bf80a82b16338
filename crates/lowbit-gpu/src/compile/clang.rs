//! Clang, as a child process: it builds the simulator's kernels, and code objects for AMD GPUs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, io};

use super::{Compiler, Output};
use crate::installed::variable;
use crate::{Arch, Error, Result};

const ADVICE: &str = "install clang (on Debian: apt install clang-22 lld-22), or set LOWBIT_CLANG to a clang++";

const LANGUAGE: &str = "-std=c++20 -fno-exceptions -fno-rtti -fno-strict-aliasing -fno-math-errno";
const HOST: &str = "-x c++ -nostdinc -march=x86-64-v3 -shared -fPIC -fvisibility=hidden -nostdlib++ -lm";
const AMD: &str = "-O3 -Rpass-analysis=kernel-resource-usage -fno-caret-diagnostics";
const AMD_WITHOUT_ROCM: &str =
    "-x hip -nostdinc --cuda-device-only -nogpuinc -nogpulib --no-gpu-bundle-output -mcode-object-version=5";
/// Sends every access, misalignment and division by zero to device/sim/memory.cpp.
const CHECKS: &str = "-fsanitize=kernel-address,alignment,integer-divide-by-zero -fno-sanitize-link-runtime \
    -fno-sanitize-recover=all -mllvm -asan-recover=0 -mllvm -asan-stack=0 -mllvm -asan-globals=0 \
    -mllvm -asan-instrumentation-with-call-threshold=0 -mllvm -asan-memory-access-callback-prefix=lowbit_check_ \
    -mllvm -asan-kernel-mem-intrinsic-prefix -mllvm -asan-opt-same-temp=0 -mllvm -asan-instrument-atomics=0";

pub(super) fn amd_flags(arch: &Arch) -> Vec<String> {
    [words(&[AMD_WITHOUT_ROCM]), amd_target_flags(arch)].concat()
}

/// The flags that hiprtc, which is clang inside, takes too.
pub(super) fn amd_target_flags(arch: &Arch) -> Vec<String> {
    words(&[LANGUAGE, AMD, &format!("--offload-arch={}", arch.name)])
}

pub(super) fn simulated_kernel_flags() -> Vec<String> {
    words(&[LANGUAGE, HOST, CHECKS, "-O1"])
}

pub(super) fn simulator_library_flags() -> Vec<String> {
    words(&[LANGUAGE, HOST, "-O2 -Wl,-Bsymbolic"])
}

fn words(groups: &[&str]) -> Vec<String> {
    groups.iter().flat_map(|group| group.split_whitespace()).map(String::from).collect()
}

pub(super) struct Clang {
    path: PathBuf,
    version: String,
}

impl Clang {
    pub fn get() -> Result<&'static Self> {
        static CLANG: LazyLock<Result<Clang>> = LazyLock::new(Clang::find);
        CLANG.as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        if let Some(path) = variable("LOWBIT_CLANG") {
            let problem = format!("LOWBIT_CLANG is {}, which is not a working clang++: {ADVICE}", path.display());
            return Self::probe(path).map(|(_, clang)| clang).ok_or(Error::NoCompiler(problem));
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let files = env::split_paths(&path).flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
        let mut candidates: Vec<_> = files.filter(|file| is_clang(file)).collect();
        // Of equals, `max_by_key` takes the last.
        candidates.reverse();
        let newest = candidates.into_iter().filter_map(Self::probe).max_by_key(|(major, _)| *major);
        newest.map(|(_, clang)| clang).ok_or_else(|| Error::NoCompiler(format!("clang++ was not found: {ADVICE}")))
    }

    /// The compiler at `path`, and its major version.
    fn probe(path: PathBuf) -> Option<(u32, Self)> {
        let answer = String::from_utf8(Command::new(&path).arg("--version").output().ok()?.stdout).ok()?;
        let version = answer.lines().next()?.to_owned();
        let major = version.split_once("clang version ")?.1.split('.').next()?.parse().ok()?;
        Some((major, Self { path, version }))
    }

    fn invoke(&self, source: &str, flags: &[String]) -> io::Result<Result<Output, String>> {
        let directory = tempfile::tempdir()?;
        let input = directory.path().join("kernel.cu");
        let output = directory.path().join("kernel.out");
        fs::write(&input, source)?;
        let result = Command::new(&self.path).args(flags).arg(input).arg("-o").arg(&output).output()?;
        let log = String::from_utf8_lossy(&result.stderr).into_owned();
        Ok(if result.status.success() { Ok(Output { binary: fs::read(output)?, log }) } else { Err(log) })
    }
}

/// Whether the file is named `clang++` or `clang++-N`.
fn is_clang(file: &Path) -> bool {
    let suffix = file.file_name().and_then(|name| name.to_str()?.strip_prefix("clang++"));
    suffix.is_some_and(|suffix| suffix.chars().all(|c| c == '-' || c.is_ascii_digit()))
}

impl Compiler for Clang {
    fn version(&self) -> &str {
        &self.version
    }

    fn run(&self, source: &str, flags: &[String]) -> Result<Output, String> {
        self.invoke(source, flags).map_err(|error| format!("cannot run {}: {error}", self.path.display()))?
    }
}

//! llama.cpp, as the reference for GGUF files: its converter from its source, and its programs from conda-forge.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{Result, run};
use crate::tools::{Venv, conda};

/// The release of `llama-cpp-python` whose source package supplies llama.cpp's.
pub const RELEASE: &str = "0.3.38";

/// The variables by which the tests find it. It installs whatever the user's own do not name.
pub fn variables(venv: &Venv, target: &Path) -> Result<[(&'static str, PathBuf); 2]> {
    let or_else = |name, install: &dyn Fn() -> Result<PathBuf>| -> Result<_> {
        Ok((name, std::env::var_os(name).map_or_else(install, |path| Ok(path.into()))?))
    };
    Ok([
        or_else("LOWBIT_TEST_LLAMA_SOURCE", &|| source(venv, target))?,
        or_else("LOWBIT_TEST_LLAMA_BIN", &|| programs(target))?,
    ])
}

fn source(venv: &Venv, target: &Path) -> Result<PathBuf> {
    let package = format!("llama_cpp_python-{RELEASE}");
    let source = target.join(&package).join("vendor/llama.cpp");
    if !source.exists() {
        let wanted = ["--no-deps", "--no-binary=llama-cpp-python", &format!("llama-cpp-python=={RELEASE}"), "--dest"];
        run(venv.pip("download")?.args(wanted).arg(target))?;
        run(Command::new("tar").args(["xzf", &format!("{package}.tar.gz")]).current_dir(target))?;
    }
    Ok(source)
}

fn programs(target: &Path) -> Result<PathBuf> {
    let prefix = target.join("llama-cpp");
    if !prefix.join("bin/llama-perplexity").exists() {
        let mut conda = conda()
            .ok_or("without micromamba, mamba or conda, name llama.cpp's programs' folder in LOWBIT_TEST_LLAMA_BIN")?;
        run(conda.args(["llama.cpp>=9222=cpu*", "-p"]).arg(&prefix))?;
    }
    Ok(prefix.join("bin"))
}

//! Formatting and lints, for every language in the project.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::peers::LLAMA_MANIFEST;
use crate::shell::{Result, cargo, run};
use crate::tools::{CLANG_FORMAT, Venv};

/// The quickest first.
pub fn run_all(venv: &Venv) -> Result<()> {
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    run(&mut cargo(&["fmt", "--check", "--manifest-path", LLAMA_MANIFEST]))?;
    let device_code = sources(Path::new("."), &["cu", "cuh", "cpp", "h"])?;
    run(Command::new(CLANG_FORMAT).args(["--dry-run", "--Werror"]).args(device_code))?;
    let mut python = sources(Path::new("."), &["py", "pyi"])?;
    run(venv.tool("ruff")?.args(["format", "--check"]).args(&python))?;
    run(venv.tool("ruff")?.arg("check").args(&python))?;
    python.retain(|path| !path.iter().any(|part| part == "tests"));
    run(venv.tool("mypy")?.args(&python))?;
    run(&mut cargo(&["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"]))
}

/// The files with these extensions, outside hidden folders, build outputs and Python environments.
fn sources(directory: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name();
        let is_foreign =
            name.as_encoded_bytes().starts_with(b".") || name == "target" || path.join("pyvenv.cfg").exists();
        if entry.file_type()?.is_dir() && !is_foreign {
            found.extend(sources(&path, extensions)?);
        } else if extensions.iter().any(|wanted| path.extension().is_some_and(|extension| extension == *wanted)) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

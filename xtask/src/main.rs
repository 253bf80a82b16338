//! `cargo xtask test` installs what the tests need, then runs every lint and every test.

mod shell;
mod tools;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use self::shell::{Result, run};
use self::tools::Venv;

const USAGE: &str = "usage: cargo xtask test [ARGUMENTS FOR CARGO TEST]";

fn main() -> ExitCode {
    let args: Vec<_> = env::args().skip(1).collect();
    let result = match args.split_first() {
        Some((command, rest)) if command == "test" => test(rest),
        _ => Err(USAGE.into()),
    };
    if let Err(error) = &result {
        eprintln!("error: {error}");
    }
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn test(args: &[String]) -> Result<()> {
    env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    let target = std::path::absolute(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))?;
    let venv = Venv::at(target.join("venv"));

    // Naming the compilers makes their tests fail, rather than be skipped, if one does not work.
    let mut tests = cargo(&["test", "--workspace", "--no-fail-fast"]);
    tools::install_llvm()?;
    if env::var_os("LOWBIT_CLANG").is_none() {
        tests.env("LOWBIT_CLANG", tools::CLANG);
    }
    if env::var_os("LOWBIT_NVRTC").is_none() {
        tests.env("LOWBIT_NVRTC", venv.nvrtc()?);
    }
    if env::var_os("LOWBIT_CACHE").is_none() {
        tests.env("LOWBIT_CACHE", target.join("kernels"));
    }

    lint(&venv)?;
    run(tests.args(args))
}

/// The quickest first.
fn lint(venv: &Venv) -> Result<()> {
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    let device_code = sources(Path::new("."), &["cu", "cuh", "cpp", "h"])?;
    run(Command::new(tools::CLANG_FORMAT).args(["--dry-run", "--Werror"]).args(device_code))?;
    let python = sources(Path::new("."), &["py"])?;
    if !python.is_empty() {
        run(venv.tool("ruff")?.arg("check").args(&python))?;
        run(venv.tool("mypy")?.arg("--ignore-missing-imports").args(&python))?;
    }
    run(&mut cargo(&["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"]))
}

fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(args);
    command
}

/// The files with these extensions, outside hidden folders, build outputs and Python environments.
fn sources(directory: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name());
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

//! `lowbit bench`, and then each peer on the cases that it printed.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use super::{build_ours, build_theirs, root, target};
use crate::llama_cpp::RELEASE;
use crate::shell::{Result, run};
use crate::tools::Venv;

const PACKAGES: [&str; 4] = ["torch>=2.10", "humming-kernels", "fla-core>=0.6", "matplotlib"];

/// `args` are those of `lowbit bench`.
pub fn compare_kernels(args: &[&str]) -> Result<()> {
    let target = target()?;
    let scripts = root().join("xtask/peers/gpu");
    let folder = target.join("peers");
    let results = ["lowbit", "ggml", "pytorch", "fla"].map(|name| folder.join(name).with_extension("jsonl"));
    let [ours, ggml, pytorch, fla] = &results;
    let lowbit = || Command::new(target.join("release/lowbit"));
    fs::create_dir_all(&folder)?;

    // This fails at once without a GPU, before the peers take minutes to build.
    run(&mut build_ours("lowbit-cli")?)?;
    save(lowbit().args(["bench", "--json", "--device", "cuda:0"]).args(args), ours)?;

    let venv = Venv::at(folder.join("venv"));
    run(venv.pip("install")?.args(PACKAGES))?;
    run(build_theirs("peer-ggml")?.args(["--features", "cuda"]))?;
    save(Command::new(target.join("llama-cpp/release/peer-ggml")).stdin(File::open(ours)?), ggml)?;
    for (script, lines) in [("torch_peers.py", pytorch), ("fla_peers.py", fla)] {
        save(venv.program("python").arg(scripts.join(script)).stdin(File::open(ours)?), lines)?;
    }
    let mut report = venv.program("python");
    run(report.arg(scripts.join("report.py")).args(&results).arg("--plot").arg(folder.join("time.svg")))
}

/// `models` are names that `peers/gpu/models.py` knows, or none for all.
pub fn compare_models_on_gpu(models: &[&str]) -> Result<()> {
    let target = target()?;
    let (lowbit, folder) = (target.join("release/lowbit"), target.join("peers"));
    run(&mut build_ours("lowbit-cli")?)?;
    // This fails at once without a GPU, before llama.cpp takes minutes to build.
    run(Command::new(&lowbit).args(["check", "softmax/", "--device", "cuda:0"]))?;

    let venv = Venv::at(folder.join("venv"));
    let packages = ["--no-cache-dir", "gguf", "matplotlib", &format!("llama-cpp-python=={RELEASE}")];
    run(venv.pip("install")?.args(packages).env("CMAKE_ARGS", "-DGGML_CUDA=ON"))?;
    run(venv.program("python").arg(root().join("xtask/peers/gpu/models.py")).args([lowbit, folder]).args(models))
}

/// What the command prints replaces the file only if it succeeds.
fn save(command: &mut Command, path: &Path) -> Result<()> {
    let partial = path.with_extension("partial");
    run(command.stdout(File::create(&partial)?))?;
    Ok(fs::rename(partial, path)?)
}

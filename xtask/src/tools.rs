//! Installs the tools that are missing: LLVM from Debian, and the rest from PyPI into a private environment.

use std::path::PathBuf;
use std::process::Command;

use crate::shell::{Result, answer, run};

pub const CLANG: &str = "clang++-22";
pub const CLANG_FORMAT: &str = "clang-format-22";
const NVRTC_WHEEL: &str = "nvidia-cuda-nvrtc==13.0.88";

pub fn install_llvm() -> Result<()> {
    let programs = [(CLANG, "clang-22"), ("ld.lld-22", "lld-22"), (CLANG_FORMAT, "clang-format-22")];
    let missing = programs.iter().filter(|(program, _)| answer(Command::new(program).arg("--version")).is_none());
    apt_install(&missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

fn apt_install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let is_root = answer(Command::new("id").arg("-u")).is_some_and(|user| user == "0");
    let apt = |args: &[&str]| {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args);
        command
    };
    // One unreachable source fails the update, and need not keep the packages from installing.
    if let Err(error) = run(&mut apt(&["update"])) {
        eprintln!("warning: {error}");
    }
    run(apt(&["install", "-y", "--no-install-recommends"]).args(packages)).map_err(|error| {
        format!("{error}\nInstall {} by hand (apt.llvm.org also has LLVM), and try again.", packages.join(", ")).into()
    })
}

/// A Python environment, made when something is first wanted from it.
pub struct Venv(PathBuf);

impl Venv {
    pub fn at(root: PathBuf) -> Self {
        Self(root)
    }

    /// The folder that holds NVRTC.
    pub fn nvrtc(&self) -> Result<PathBuf> {
        let find = || {
            let ask = ["-c", "import sysconfig; print(sysconfig.get_path('platlib'))"];
            let folder = PathBuf::from(answer(self.program("python").args(ask))?).join("nvidia/cu13/lib");
            folder.join("libnvrtc.so.13").exists().then_some(folder)
        };
        if find().is_none() {
            let advice = "Set LOWBIT_NVRTC to an NVRTC library, and try again.";
            self.install(NVRTC_WHEEL).map_err(|error| format!("{error}\n{advice}"))?;
        }
        find().ok_or_else(|| format!("{NVRTC_WHEEL} has no libnvrtc.so.13 for this system").into())
    }

    /// A program that has its package's name.
    pub fn tool(&self, name: &str) -> Result<Command> {
        if answer(self.program(name).arg("--version")).is_none() {
            self.install(name)?;
        }
        Ok(self.program(name))
    }

    fn install(&self, requirement: &str) -> Result<()> {
        if answer(self.program("pip").arg("--version")).is_none() {
            if answer(Command::new("python3").args(["-c", "import ensurepip, venv"])).is_none() {
                apt_install(&["python3-venv"])?;
            }
            run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&self.0))?;
        }
        run(self.program("pip").args(["install", "--quiet", "--disable-pip-version-check", requirement]))
    }

    fn program(&self, name: &str) -> Command {
        Command::new(self.0.join("bin").join(name))
    }
}

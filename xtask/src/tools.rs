//! Installs the tools that are missing: LLVM from Debian, and the rest into the build folder.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::rocm;
use crate::shell::{Result, answer, run};

pub const CLANG: &str = "clang++-22";
pub const CLANG_FORMAT: &str = "clang-format-22";
const HEADERS: &str = "LOWBIT_TEST_ROCM_HEADERS";
/// Each wheel and its library. The older one is for the GPUs before Turing.
const NVRTC: [(&str, &str); 2] = [
    ("nvidia-cuda-nvrtc==13.0.88", "nvidia/cu13/lib/libnvrtc.so.13"),
    ("nvidia-cuda-nvrtc-cu12==12.9.86", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
];

/// The oldest release that lowbit supports.
const OLDEST_NVRTC: &str = "nvidia-cuda-nvrtc-cu12==12.0.76";

pub struct Tools {
    pub venv: Venv,
    /// Where the tests find the tools. Naming one makes its tests fail, rather than be skipped, if it does not work.
    pub variables: Vec<(&'static str, OsString)>,
    pub target: PathBuf,
}

impl Tools {
    /// Installs into `target` whatever the user's own variables do not name.
    pub fn install(target: &Path) -> Result<Self> {
        install_llvm()?;
        let venv = Venv::at(target.join("venv"));
        let mut variables = Vec::new();
        // A variable that would name nothing is left unset, and the tests that need it are skipped.
        let mut provide = |name, default: &dyn Fn() -> Result<Vec<PathBuf>>| -> Result<()> {
            let value = match env::var_os(name) {
                Some(value) => value,
                None => env::join_paths(default()?)?,
            };
            if !value.is_empty() {
                variables.push((name, value));
            }
            Ok(())
        };
        provide("LOWBIT_CLANG", &|| Ok(vec![CLANG.into()]))?;
        provide("LOWBIT_CACHE", &|| Ok(vec![target.join("kernels")]))?;
        provide("LOWBIT_NVRTC", &|| NVRTC.iter().map(|(wheel, file)| venv.library(wheel, file)).collect())?;
        provide("LOWBIT_ROCM", &|| Ok(Vec::from_iter(rocm::runtime(target)?)))?;
        provide(HEADERS, &|| rocm::headers(&venv, target))?;
        Ok(Self { venv, variables, target: target.into() })
    }

    /// The library of the oldest NVRTC. Its wheel has the name of a newer one, so it gets a folder of its own.
    pub fn oldest_nvrtc(&self) -> Result<PathBuf> {
        let folder = self.target.join("oldest-nvrtc");
        let library = folder.join(NVRTC[1].1);
        if !library.exists() {
            run(self.venv.pip("install")?.args([OLDEST_NVRTC, "--target"]).arg(&folder))?;
        }
        Ok(library)
    }

    /// Builds the stand-in for ROCm, with the first of the headers that have hiprtc's, and gives its folder.
    pub fn stand_in(&self) -> Result<PathBuf> {
        let lists = self.variables.iter().filter(|(name, _)| *name == HEADERS);
        let found = lists.flat_map(|(_, list)| env::split_paths(list)).find(|path| path.join("hip/hiprtc.h").exists());
        rocm::stand_in(&found.ok_or(format!("no folder in {HEADERS} has hip/hiprtc.h"))?, &self.target)
    }
}

/// The start of a command that makes an environment from conda-forge, if there is a program for that.
pub fn conda() -> Option<Command> {
    let works = |program: &&str| answer(Command::new(program).arg("--version")).is_some();
    let mut command = Command::new(["micromamba", "mamba", "conda"].into_iter().find(works)?);
    command.args(["create", "-q", "-y", "-c", "conda-forge"]);
    Some(command)
}

fn install_llvm() -> Result<()> {
    let programs = [
        (CLANG, "clang-22"),
        ("ld.lld-22", "lld-22"),
        ("llvm-objdump-22", "llvm-22"),
        (CLANG_FORMAT, "clang-format-22"),
    ];
    let missing = programs.iter().filter(|(program, _)| answer(Command::new(program).arg("--version")).is_none());
    apt_install(&missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

pub fn apt_install(packages: &[&str]) -> Result<()> {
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
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The path of a file that a wheel holds.
    fn library(&self, wheel: &str, file: &str) -> Result<PathBuf> {
        let find = || {
            let ask = ["-c", "import sysconfig; print(sysconfig.get_path('platlib'))"];
            Some(PathBuf::from(answer(self.program("python").args(ask))?).join(file)).filter(|path| path.exists())
        };
        if find().is_none() {
            run(self.pip("install")?.arg(wheel))?;
        }
        find().ok_or_else(|| format!("{wheel} has no {file} for this system").into())
    }

    /// A program that has its package's name.
    pub fn tool(&self, name: &str) -> Result<Command> {
        if answer(self.program(name).arg("--version")).is_none() {
            run(self.pip("install")?.arg(name))?;
        }
        Ok(self.program(name))
    }

    pub fn pip(&self, subcommand: &str) -> Result<Command> {
        if answer(self.program("pip").arg("--version")).is_none() {
            if answer(Command::new("python3").args(["-c", "import ensurepip, venv"])).is_none() {
                apt_install(&["python3-venv"])?;
            }
            run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&self.0))?;
        }
        let mut pip = self.program("pip");
        pip.args([subcommand, "--quiet", "--disable-pip-version-check"]);
        Ok(pip)
    }

    pub fn program(&self, name: &str) -> Command {
        Command::new(self.0.join("bin").join(name))
    }
}

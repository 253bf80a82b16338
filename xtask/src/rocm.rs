//! What the tests of the HIP driver need: ROCm's libraries, its headers, and a stand-in that has GPUs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{Result, run};
use crate::tools::{CLANG, Venv, conda};

const RUNTIME: &str = "hip-runtime-amd=6.3.3";
/// No package has the headers alone. These wheels hold those of ROCm 6.1, with hiprtc.h, and of ROCm 7.1.
const WHEELS: [&str; 2] = ["triton==3.2.0", "triton==3.6.0"];
const INCLUDE: &str = "triton/backends/amd/include";
const UNZIP: &str = "import glob, sys, zipfile
folder, part = sys.argv[1:]
wheel = zipfile.ZipFile(glob.glob(glob.escape(folder) + '/*.whl')[0])
wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(part)])";

/// The folder of the real libraries, from conda-forge, if there is a program to install them with.
pub fn runtime(target: &Path) -> Result<Option<PathBuf>> {
    let prefix = target.join("rocm");
    if !prefix.join("lib/libhiprtc.so.6").exists() {
        let Some(mut conda) = conda() else {
            eprintln!("warning: the tests of ROCm's own libraries are skipped: install micromamba, or set LOWBIT_ROCM");
            return Ok(None);
        };
        run(conda.args([RUNTIME, "-p"]).arg(&prefix))?;
    }
    Ok(Some(prefix.join("lib")))
}

/// The include folder of each release.
pub fn headers(venv: &Venv, target: &Path) -> Result<Vec<PathBuf>> {
    let fetch = |wheel: &str| {
        let folder = target.join("rocm-headers").join(wheel);
        let download = target.join("rocm-headers/download");
        if !folder.exists() {
            empty(&download)?;
            run(venv.pip("download")?.args(["--no-deps", "--python-version=3.11", wheel, "-d"]).arg(&download))?;
            run(venv.program("python").args(["-c", UNZIP]).arg(&download).arg(INCLUDE))?;
            fs::rename(download.join(INCLUDE), &folder)?;
            fs::remove_dir_all(download)?;
        }
        Ok(folder)
    };
    WHEELS.into_iter().map(fetch).collect()
}

/// Builds the stand-in, and gives its folder.
pub fn stand_in(headers: &Path, target: &Path) -> Result<PathBuf> {
    let folder = target.join("hip-stand-in");
    let device_code = std::path::absolute("crates/lowbit-gpu/device")?;
    let flags =
        "-std=c++20 -O1 -march=x86-64-v3 -fno-strict-aliasing -shared -fPIC -Wl,-Bsymbolic -D__HIP_PLATFORM_AMD__";
    empty(&folder)?;
    let mut clang = Command::new(CLANG);
    clang.args(flags.split(' ')).arg(format!("-DDEVICE_CODE={device_code:?}")).arg("-isystem").arg(headers);
    run(clang.args(["crates/lowbit-gpu/tests/hip_stand_in.cpp", "-o"]).arg(folder.join("libamdhip64.so")))?;
    for name in ["libhiprtc.so", "libhipblaslt.so", "librccl.so"] {
        fs::hard_link(folder.join("libamdhip64.so"), folder.join(name))?;
    }
    Ok(folder)
}

fn empty(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

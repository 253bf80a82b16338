//! NVIDIA's run-time compiler. It is bound here because cudarc can load it only from the loader's own path.

use std::cmp::min_by_key;
use std::ffi::{c_int, c_void};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use libloading::Library;

use super::rtc::{Getters, Rtc};
use super::{Compiler, Output, nvrtc_search, report};
use crate::{Arch, Error, Result};

const INVALID_OPTION: c_int = 5;
/// No flag of NVRTC's. It asks for PTX in place of a cubin, and is among the flags so that the cache's key has it.
const WANTS_PTX: &str = "--lowbit-ptx";
/// CUDA 13 renamed this target, so a later driver may not know its PTX.
const RENAMED_TARGET: c_int = 101;
/// What the assembler says of `mma` on fp8, which came with CUDA 12.4, and of conversions to fp8 on `sm_89`.
const FP8_REFUSALS: [&str; 2] = ["Unexpected instruction types specified for 'mma'", ".e4m3x2"];
/// A kernel that spills is compiled again with one more of these each time, and the attempt that spills least is kept.
const SPILL_REMEDIES: [&str; 2] = [
    // Left to choose, ptxas sometimes spills a register or two so as to fit one more block on an SM.
    "-DLOWBIT_MIN_BLOCKS=1",
    // At this level, ptxas leaves out the optimizations that spend registers.
    "--ptxas-options=--register-usage-level=0",
];

pub(super) struct Nvrtc {
    /// Major and minor.
    pub release: (c_int, c_int),
    version: String,
    /// The compute capabilities that it compiles for.
    targets: Vec<c_int>,
    rtc: Rtc<*mut c_void>,
    ptx: Getters<*mut c_void>,
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    /// A release that can compile for `arch`.
    pub fn get(arch: &Arch) -> Result<&'static Self> {
        static NEWEST: LazyLock<Result<Nvrtc>> = LazyLock::new(|| nvrtc_search::find(i32::MAX));
        static TWELVE: LazyLock<Result<Nvrtc>> = LazyLock::new(|| nvrtc_search::find(12));
        let found = if arch.needs_cuda_12() { &TWELVE } else { &NEWEST };
        found.as_ref().map_err(Error::clone)
    }

    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC's initialisers have no preconditions, and each type here is that of nvrtc.h.
        unsafe {
            let library = Library::new(path)?;
            let (mut major, mut minor) = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            // NVRTC opens this by its bare name, which outside the loader's path works only if it is already loaded.
            let builtins = Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))).ok();
            // NVRTC does not tell its patch level, so the file's size stands in for it.
            let size = fs::metadata(path).map_or(0, |file| file.len());
            let mut count = 0;
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut targets = vec![0; count as usize];
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("nvrtcGetSupportedArchs")?(targets.as_mut_ptr());
            Ok(Self {
                targets,
                ptx: (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?),
                release: (major, minor),
                version: format!("NVRTC {major}.{minor}, {size} bytes"),
                rtc: Rtc {
                    create: *library.get("nvrtcCreateProgram")?,
                    compile: *library.get("nvrtcCompileProgram")?,
                    destroy: *library.get("nvrtcDestroyProgram")?,
                    log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                    binary: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                },
                _libraries: (library, builtins),
            })
        }
    }

    pub fn flags(&self, arch: &Arch) -> Vec<String> {
        let mut flags = match self.older_target(arch) {
            // The block-scaled `mma` belongs to a target that serves this one architecture.
            None if arch.nvfp4 => vec![format!("-arch={}a", arch.name)],
            None => vec![format!("-arch={}", arch.name)],
            Some(target) => vec![format!("-arch=sm_{target}"), WANTS_PTX.into()],
        };
        flags.extend(["-std=c++20".into(), "--ptxas-options=-v".into()]);
        // Without this, a generic lambda counts as host code.
        flags.push("-default-device".into());
        // A hit in NVRTC's own cache would skip the assembler, and its report with it.
        if self.release >= (12, 9) {
            flags.push("--no-cache".into());
        }
        flags
    }

    /// For a GPU that this release does not know, the newest earlier target that it does. The driver compiles that
    /// target's PTX for the GPU.
    pub fn older_target(&self, arch: &Arch) -> Option<c_int> {
        let capability: c_int = arch.name.trim_start_matches("sm_").trim_end_matches('a').parse().ok()?;
        if self.targets.contains(&capability) {
            return None;
        }
        self.targets.iter().copied().filter(|&target| target < capability && target != RENAMED_TARGET).max()
    }
}

impl Compiler for Nvrtc {
    fn version(&self) -> &str {
        &self.version
    }

    fn run(&self, source: &str, flags: &[String]) -> Result<Output, String> {
        let (major, minor) = self.release;
        let wants_ptx = flags.iter().any(|flag| flag == WANTS_PTX);
        let rtc = if wants_ptx { Rtc { binary: self.ptx, ..self.rtc } } else { self.rtc };
        let flags = &Vec::from_iter(flags.iter().filter(|flag| *flag != WANTS_PTX).cloned())[..];
        let run = |flags: &[String]| {
            // SAFETY: the functions are those of the library that this keeps loaded.
            unsafe { rtc.run(source, flags) }.map_err(|(status, log)| match status {
                INVALID_OPTION => format!("{log}NVRTC {major}.{minor} is too old: install a newer one"),
                _ if self.release < (12, 4) && FP8_REFUSALS.iter().any(|refusal| log.contains(refusal)) => {
                    format!("fp8 activations need NVRTC 12.4 or later on this GPU, and this is {major}.{minor}")
                }
                _ => format!("{log}(NVRTC {major}.{minor}, status {status})"),
            })
        };
        // ptxas reports some spills only as a stack.
        let spilled = |output: &Output| report::stack_bytes(&output.log);
        let mut flags = flags.to_vec();
        let mut best = run(&flags)?;
        for remedy in SPILL_REMEDIES {
            if spilled(&best) == 0 {
                break;
            }
            flags.push(remedy.into());
            best = min_by_key(best, run(&flags)?, spilled);
        }
        Ok(best)
    }
}

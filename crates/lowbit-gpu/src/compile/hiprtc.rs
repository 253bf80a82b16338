//! AMD's run-time compiler.

use std::sync::OnceLock;

use super::rtc::Rtc;
use super::{Compiler, Output, clang};
use crate::rocm::Rocm;
use crate::rocm::sys::Handle;
use crate::{Arch, Error, Result};

pub(super) struct Hiprtc {
    rtc: Rtc<Handle>,
    release: (i32, i32),
    version: String,
}

impl Hiprtc {
    /// Refuses a target that this release does not know, since asking it would crash the process.
    pub fn get(arch: &Arch) -> Result<&'static Self> {
        static HIPRTC: OnceLock<Hiprtc> = OnceLock::new();

        let rocm = Rocm::get()?;
        let (major, minor, build) = rocm.release;
        let needed @ (first_major, first_minor) = first_release(arch.name);
        if (major, minor) < needed {
            return Err(Error::NoCompiler(format!(
                "the hiprtc of ROCm {major}.{minor} is too old for {}: install ROCm {first_major}.{first_minor} or later",
                arch.name
            )));
        }
        let api = rocm.hiprtc()?;
        let rtc = Rtc {
            create: api.hiprtcCreateProgram,
            compile: api.hiprtcCompileProgram,
            destroy: api.hiprtcDestroyProgram,
            log: (api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog),
            binary: (api.hiprtcGetCodeSize, api.hiprtcGetCode),
        };
        Ok(HIPRTC.get_or_init(|| Self {
            rtc,
            release: (major, minor),
            version: format!("hiprtc {major}.{minor}.{build}"),
        }))
    }

    pub fn flags(&self, arch: &Arch) -> Vec<String> {
        let mut flags = clang::amd_target_flags(arch);
        // Its own header takes longer to read than most kernels take to compile. Later releases may drop this flag.
        if ((6, 3)..(8, 0)).contains(&self.release) {
            // With the header goes hiprtc's own `-nogpuinc`, without which clang wants the host's C++ headers.
            flags.extend(["--hiprtc-no-builtin-header".into(), "-nogpuinc".into()]);
        }
        flags
    }
}

/// The first ROCm that has a target and the builtins of its matrix cores.
fn first_release(target: &str) -> (i32, i32) {
    match target {
        "gfx908" | "gfx90a" | "gfx942" => (6, 0),
        _ if ("gfx1030"..="gfx1036").contains(&target) => (6, 0),
        // RDNA 3 shares a file with RDNA 4, whose builtins the compiler must know even where they are not used.
        "gfx1100" | "gfx1101" | "gfx1102" | "gfx1103" | "gfx1150" | "gfx1151" | "gfx1200" | "gfx1201" => (6, 3),
        _ => (7, 0),
    }
}

impl Compiler for Hiprtc {
    fn version(&self) -> &str {
        &self.version
    }

    fn run(&self, source: &str, flags: &[String]) -> Result<Output, String> {
        // SAFETY: the functions are hiprtc's, which is never unloaded.
        let output = unsafe { self.rtc.run(source, flags) };
        output.map_err(|(status, log)| format!("{log}({}, status {status})", self.version))
    }
}

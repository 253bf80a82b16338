//! Finds and binds AMD's ROCm, for the HIP driver and for hiprtc.

mod binding;
pub(crate) mod sys;

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};
use std::{fs, iter};

use libloading::Library;

use self::sys::{Compiler, Runtime};
use crate::installed::{open_library, rocm_folders, variable};
use crate::{Error, Result};

const OLDEST_MAJOR: i32 = 6;
const RUNTIME: &str = "libamdhip64.so";
/// Wheels, such as PyTorch's, name their copies without a version.
const SUFFIXES: [&str; 3] = [".7", ".6", ""];

pub(crate) struct Rocm {
    pub runtime: Runtime,
    /// Major, minor and build. hiprtc tells no version of its own, so it is taken from beside the runtime.
    pub release: (i32, i32, i32),
    hiprtc_path: PathBuf,
    hiprtc: OnceLock<Result<Compiler>>,
}

impl Rocm {
    pub fn get() -> Result<&'static Self> {
        static ROCM: LazyLock<Result<Rocm>> = LazyLock::new(Rocm::find);
        ROCM.as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        let mut missing = "was not found".to_owned();
        let files: Box<dyn Iterator<Item = PathBuf>> = if let Some(folder) = variable("LOWBIT_ROCM") {
            missing = format!("is not in {} (LOWBIT_ROCM)", folder.display());
            Box::new(runtimes_in(folder))
        } else if let Some(loaded) = loaded_runtime() {
            Box::new(iter::once(loaded))
        } else {
            // With no folder, the loader searches its own path.
            Box::new(iter::once(PathBuf::new()).chain(rocm_folders()).flat_map(runtimes_in))
        };
        for path in files {
            match open_library(&path) {
                Ok(library) => return Self::new(library, hiprtc_beside(&path)),
                Err(why) if path.is_absolute() && path.exists() => missing = format!("cannot be loaded: {why}"),
                Err(_) => {}
            }
        }
        Err(Error::NoDriver(format!("AMD's runtime (libamdhip64, of ROCm 6 or 7) {missing}")))
    }

    fn new(library: Library, hiprtc_path: PathBuf) -> Result<Self> {
        // SAFETY: a test holds these types against ROCm's headers. Older releases lack one of the functions.
        let runtime = unsafe { Runtime::bind(library) }
            .map_err(|name| Error::NoDriver(format!("AMD's runtime lacks {name}; install ROCm 6 or 7")))?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer, which stays zero on a failure.
        unsafe { (runtime.hipRuntimeGetVersion)(&mut version) };
        let release @ (major, minor, _) = (version / 10_000_000, version / 100_000 % 100, version % 100_000);
        if major < OLDEST_MAJOR {
            return Err(Error::NoDriver(format!("AMD's runtime is of ROCm {major}.{minor}; install ROCm 6 or 7")));
        }
        Ok(Self { runtime, release, hiprtc_path, hiprtc: OnceLock::new() })
    }

    /// Another of ROCm's libraries, from the runtime's folder.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.hiprtc_path.with_file_name(name)
    }

    /// It is loaded when a kernel is first asked for.
    pub fn hiprtc(&self) -> Result<&Compiler> {
        let load = || {
            let library = open_library(&self.hiprtc_path)?;
            // SAFETY: a test holds these types against ROCm's headers.
            unsafe { Compiler::bind(library) }.map_err(|name| format!("it lacks {name}"))
        };
        let explain =
            |why| Error::NoCompiler(format!("cannot load hiprtc, which comes with ROCm's HIP runtime: {why}"));
        self.hiprtc.get_or_init(|| load().map_err(explain)).as_ref().map_err(Error::clone)
    }
}

fn runtimes_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    SUFFIXES.into_iter().map(move |suffix| folder.join(format!("{RUNTIME}{suffix}")))
}

/// The runtime that this process has loaded already, as PyTorch has its own. Another would not know its memory and
/// streams.
fn loaded_runtime() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    files.find(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(RUNTIME))).map(Into::into)
}

/// The compiler of the same release as a runtime.
fn hiprtc_beside(runtime: &Path) -> PathBuf {
    let name = runtime.file_name().unwrap_or_default().to_string_lossy();
    let version = name.trim_start_matches(RUNTIME);
    // A loaded runtime goes by its full version, such as `.6.3.42134`, which need not be hiprtc's.
    let major = SUFFIXES.into_iter().find(|suffix| version.starts_with(suffix)).unwrap_or_default();
    runtime.with_file_name(format!("libhiprtc.so{major}"))
}

/// C that compiles after hip_runtime_api.h, and after hiprtc.h, only if the binding agrees with them.
///
/// It needs `const` defined as nothing.
#[doc(hidden)]
pub fn rocm_assertions() -> [String; 2] {
    [Runtime::assertions() + &sys::runtime_constants(), Compiler::assertions() + &sys::compiler_constants()]
}

//! Finds and binds AMD's ROCm, for the HIP driver and for hiprtc.

mod binding;
pub(crate) mod sys;

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use libloading::Library;

use self::sys::{Compiler, Runtime};
use crate::compile::variable;
use crate::{Error, Result};

const OLDEST_MAJOR: i32 = 6;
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
        let (folders, mut missing) = match variable("LOWBIT_ROCM") {
            Some(folder) => (vec![folder.clone()], format!("is not in {} (LOWBIT_ROCM)", folder.display())),
            None => {
                let prefixes =
                    ["ROCM_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable).chain(["/opt/rocm".into()]);
                // With no folder, the loader searches its own path.
                let folders = [PathBuf::new()].into_iter().chain(prefixes.map(|prefix| prefix.join("lib")));
                (folders.collect(), "was not found".into())
            }
        };
        let mut places = folders.iter().flat_map(|folder| SUFFIXES.map(|suffix| (folder, suffix)));
        let found = places.find_map(|(folder, suffix)| {
            let path = folder.join(format!("libamdhip64.so{suffix}"));
            let library = open(&path).inspect_err(|why| {
                if folder.is_absolute() && path.exists() {
                    missing = format!("cannot be loaded: {why}");
                }
            });
            let library = library.ok()?;
            Some(Self::new(library, folder.join(format!("libhiprtc.so{suffix}"))))
        });
        found.unwrap_or_else(|| Err(Error::NoDriver(format!("AMD's runtime (libamdhip64, of ROCm 6 or 7) {missing}"))))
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
            let library = open(&self.hiprtc_path)?;
            // SAFETY: a test holds these types against ROCm's headers.
            unsafe { Compiler::bind(library) }.map_err(|name| format!("it lacks {name}"))
        };
        let explain =
            |why| Error::NoCompiler(format!("cannot load hiprtc, which comes with ROCm's HIP runtime: {why}"));
        self.hiprtc.get_or_init(|| load().map_err(explain)).as_ref().map_err(Error::clone)
    }
}

pub(crate) fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the initialisers of the vendors' libraries have no preconditions.
    let library = unsafe { Library::new(path) };
    library.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string()).inspect_err(|why| {
        tracing::trace!("cannot load {}: {why}", path.display());
    })
}

/// C that compiles after hip_runtime_api.h, and after hiprtc.h, only if the binding agrees with them.
///
/// It needs `const` defined as nothing.
#[doc(hidden)]
pub fn rocm_assertions() -> [String; 2] {
    [Runtime::assertions() + &sys::runtime_constants(), Compiler::assertions() + &sys::compiler_constants()]
}

//! NVIDIA's run-time compiler. It is bound here because cudarc can load it only from the loader's own path.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, ptr};

use libloading::Library;

use super::{Compiler, Output, nvrtc_search};
use crate::{Arch, Error, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

const SUCCESS: c_int = 0;
const INVALID_OPTION: c_int = 5;

pub(super) struct Nvrtc {
    /// Major and minor.
    pub release: (c_int, c_int),
    version: String,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(nvrtc_search::find);
        NVRTC.as_ref().map_err(Error::clone)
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
            Ok(Self {
                release: (major, minor),
                version: format!("NVRTC {major}.{minor}, {size} bytes"),
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: (library, builtins),
            })
        }
    }

    pub fn flags(&self, arch: &Arch) -> Vec<String> {
        let mut flags = vec![format!("-arch={}", arch.name), "-std=c++20".into(), "--ptxas-options=-v".into()];
        // Without this, a generic lambda counts as host code.
        flags.push("-default-device".into());
        // A hit in NVRTC's own cache would skip the assembler, and its report with it.
        flags.extend((self.release >= (12, 9)).then(|| "--no-cache".into()));
        flags
    }
}

/// # Safety
/// The program is live, and the two functions size and fill the same output.
unsafe fn fetch(program: Program, (get_size, get_bytes): (GetSize, GetBytes)) -> Option<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    (unsafe { get_size(program, &mut size) } == SUCCESS && size > 0).then_some(())?;
    let mut bytes = vec![0; size];
    // SAFETY: there is room for the whole output.
    (unsafe { get_bytes(program, bytes.as_mut_ptr()) } == SUCCESS).then_some(bytes)
}

impl Compiler for Nvrtc {
    fn version(&self) -> &str {
        &self.version
    }

    fn run(&self, source: &str, flags: &[String]) -> Result<Output, String> {
        let c_string = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = c_string(source)?;
        let flags = flags.iter().map(|flag| c_string(flag)).collect::<Result<Vec<_>, _>>()?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();

        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which only this thread uses, and only until it is destroyed.
        let (status, log, cubin) = unsafe {
            let status =
                (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null());
            if status != SUCCESS {
                return Err(format!("nvrtcCreateProgram failed with status {status}"));
            }
            let status = (self.compile)(program, flags.len() as c_int, flags.as_ptr());
            let outputs = (status, fetch(program, self.log), fetch(program, self.cubin));
            (self.destroy)(&mut program);
            outputs
        };
        let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace('\0', "");
        let (major, minor) = self.release;
        match cubin {
            Some(binary) if status == SUCCESS => Ok(Output { binary, log }),
            _ if status == INVALID_OPTION => Err(format!("{log}NVRTC {major}.{minor} is too old: install a newer one")),
            _ => Err(format!("{log}(NVRTC {major}.{minor}, status {status})")),
        }
    }
}

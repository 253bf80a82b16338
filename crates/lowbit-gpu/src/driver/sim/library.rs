//! The simulator's library (device/sim), and the kernels that link to it.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::LazyLock;

use libloading::Library;
use memmap2::{MmapMut, MmapOptions};

use super::memory::Range;
use super::system_error;
use crate::compile::{self, Compiled, Shape};
use crate::installed::loader_message;
use crate::{Error, Result, WaveOrder};

/// `Launch` in device/sim/block.cpp.
#[repr(C)]
struct Launch {
    program: *const c_void,
    args: Range,
    buffers: *const Range,
    buffer_count: usize,
    blocks: u32,
    threads: u32,
    wave: u32,
    shared_bytes: u32,
    order: u32,
    failure: [u8; 508],
}

struct Simulator {
    run: unsafe extern "C" fn(*mut Launch, *mut u8),
    workspace_bytes: usize,
    _library: Library,
}

impl Simulator {
    fn get() -> Result<&'static Self> {
        static SIMULATOR: LazyLock<Result<Simulator>> = LazyLock::new(Simulator::load);
        SIMULATOR.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let library = open(&compile::simulator_library()?, Symbols::Shared)?;
        // SAFETY: these are the types in device/sim/scheduler.cpp.
        unsafe {
            let run = *library.get("lowbit_run").map_err(link_error)?;
            let size: unsafe extern "C" fn() -> usize = *library.get("lowbit_workspace_bytes").map_err(link_error)?;
            Ok(Self { run, workspace_bytes: size(), _library: library })
        }
    }
}

/// The stacks and shared memory of one simulated block. Only the pages in use cost memory.
pub(super) struct Workspace(MmapMut);

impl Workspace {
    pub fn new() -> Result<Self> {
        let pages = MmapOptions::new().len(Simulator::get()?.workspace_bytes).no_reserve_swap().map_anon();
        pages.map(Self).map_err(|error| system_error("mapping the simulator's stacks", error))
    }
}

/// A kernel, compiled for the host.
pub(super) struct Program {
    name: String,
    address: usize,
    shape: Shape,
    wave: u32,
    simulator: &'static Simulator,
    _library: Library,
}

impl Program {
    pub fn load(entry: &str, compiled: &Compiled, wave: u32) -> Result<Self> {
        let simulator = Simulator::get()?;
        let library = open(compiled.binary(), Symbols::Private)?;
        // SAFETY: only the symbol's address is taken.
        let address = unsafe { library.get::<*const c_void>(entry) }.map_err(link_error)?.expose_provenance();
        Ok(Self { name: entry.into(), address, shape: compiled.shape, wave, simulator, _library: library })
    }

    /// # Safety
    /// `args` holds this kernel's arguments, and the kernel may read and write those of `buffers` that it touches.
    pub unsafe fn run(
        &self,
        blocks: u32,
        args: Range,
        buffers: &[Range],
        order: WaveOrder,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut launch = Launch {
            program: std::ptr::with_exposed_provenance(self.address),
            args,
            buffers: buffers.as_ptr(),
            buffer_count: buffers.len(),
            blocks,
            threads: self.shape.threads,
            wave: self.wave,
            shared_bytes: self.shape.shared_bytes,
            order: order as u32,
            failure: [0; _],
        };
        // SAFETY: the caller's promise; the workspace has the size that the library asked for.
        unsafe { (self.simulator.run)(&mut launch, workspace.0.as_mut_ptr()) };
        match CStr::from_bytes_until_nul(&launch.failure).unwrap_or_default().to_string_lossy() {
            reason if reason.is_empty() => Ok(()),
            reason => Err(Error::Simulation { kernel: self.name.clone(), reason: reason.into() }),
        }
    }
}

/// Whether libraries that are opened later can link to this one.
#[derive(Clone, Copy)]
enum Symbols {
    Shared,
    Private,
}

/// Loads a copy of the image, so that nothing that later happens to the cache can reach running code.
fn open(image: &[u8], symbols: Symbols) -> Result<Library> {
    let file = tempfile::Builder::new().prefix("lowbit-").rand_bytes(16).tempfile();
    let file = file.and_then(|mut file| file.write_all(image).map(|()| file));
    let file = file.map_err(|error| system_error("writing a simulated kernel to a temporary file", error))?;
    // SAFETY: the image was compiled from device code, which has no initialisers.
    unsafe {
        match symbols {
            #[cfg(unix)]
            Symbols::Shared => {
                use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
                Library::open(Some(file.path()), RTLD_NOW | RTLD_GLOBAL).map(Into::into)
            }
            _ => Library::new(file.path()),
        }
    }
    .map_err(link_error)
}

fn link_error(error: libloading::Error) -> Error {
    system_error("loading a simulated kernel", loader_message(&error))
}

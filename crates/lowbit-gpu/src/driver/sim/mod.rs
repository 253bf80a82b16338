//! A simulated GPU. Its kernels are compiled for the host, and its work is done before each call returns.

mod library;
mod memory;
mod queue;
mod shared;

use std::fmt::Display;
use std::ptr;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;

use self::library::Program;
use self::memory::{CAPACITY, Memory, Range};
use self::shared::SharedMemory;
use super::{Backend, Contents, Description, Opaque, Queue, host_words};
use crate::compile::{Compiled, Toolchain};
use crate::{Arch, Error, MemoryHandle, Result, WaveOrder};

/// Few, so that small tests reach the paths that share work among SMs.
pub(crate) const SM_COUNT: u32 = 4;
const GUARD_BYTES: usize = 4096;
/// NaN in every float type.
const POISON: u8 = 0xFF;
/// A huge buffer is poisoned only this far from each end, so that its untouched pages cost nothing.
const POISONED_BYTES: usize = 64 << 20;

struct Sim {
    arch: &'static Arch,
    /// Also held during transfers, which safe code may aim at one buffer from several threads.
    memory: Mutex<Memory>,
    shared: Mutex<SharedMemory>,
}

pub(crate) fn open(arch: &'static Arch) -> Result<(Box<dyn Backend>, Description)> {
    let unsupported = |what: &str| Err(Error::Unsupported { device: "the simulator".into(), what: what.into() });
    if !arch.can_be_simulated() {
        return unsupported("Hopper's TMA, clusters and wgmma; sim:sm_80 runs the portable kernels");
    }
    if !host_is_supported() {
        return unsupported("this host: it needs Linux on x86-64 with AVX2");
    }
    let arch = arch.simulated();
    let name = format!("simulated {}", arch.name);
    let description = Description {
        name,
        release: None,
        arch,
        sm_count: SM_COUNT,
        toolchain: Some(Toolchain::Simulator),
        guard_bytes: GUARD_BYTES,
    };
    Ok((Box::new(Sim { arch, memory: Mutex::default(), shared: Mutex::default() }), description))
}

fn host_is_supported() -> bool {
    cfg_select! {
        all(target_os = "linux", target_arch = "x86_64") => {
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
        }
        _ => { false }
    }
}

fn system_error(call: &'static str, error: impl Display) -> Error {
    Error::Driver { call, message: error.to_string() }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for Sim {
    fn memory(&self) -> Result<(usize, usize)> {
        Ok((self.memory.lock().free_bytes(), CAPACITY))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        Ok(self.memory.lock().reserve(bytes))
    }

    unsafe fn release(&self, address: u64) -> Result<()> {
        self.memory.lock().release(address);
        Ok(())
    }

    unsafe fn buffer_created(&self, address: u64, bytes: usize, contents: Contents) {
        if contents == Contents::Uninitialised {
            let head = bytes.min(POISONED_BYTES);
            let tail = (bytes - head).min(POISONED_BYTES);
            // SAFETY: both ends lie in the new buffer, which nothing else can reach yet.
            unsafe {
                pointer(address).write_bytes(POISON, head);
                pointer(address).add(bytes - tail).write_bytes(POISON, tail);
            }
        }
        self.memory.lock().allow(Range::new(address, bytes));
    }

    fn buffer_dropped(&self, address: u64, bytes: usize) {
        self.memory.lock().forbid(Range::new(address, bytes));
    }

    fn mapped_words(&self, count: usize) -> Result<(&'static [AtomicU32], u64)> {
        let (words, address) = host_words(count);
        self.memory.lock().allow(Range::new(address, size_of_val(words)));
        Ok((words, address))
    }

    fn load(&self, entry: &str, compiled: &Compiled) -> Result<Box<Opaque>> {
        Ok(Box::new(Program::load(entry, compiled, self.arch.wave)?))
    }

    fn queue(&'static self, order: WaveOrder) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::Stream::new(self, order)))
    }

    fn reserve_shared(&self, bytes: usize) -> Result<Option<u64>> {
        let fits = bytes <= self.memory.lock().free_bytes();
        let address = fits.then(|| self.shared.lock().reserve(bytes)).transpose();
        address.map_err(|error| system_error("making shared memory", error))
    }

    fn export(&self, address: u64) -> Option<Result<MemoryHandle>> {
        self.shared.lock().export(address).map(Ok)
    }

    fn import(&self, handle: MemoryHandle) -> Option<Result<(u64, usize)>> {
        Some(shared::import(handle).map_err(|error| system_error("opening another process's memory", error)))
    }
}

//! A device that runs nothing, and so can stand for any GPU while a program shows which kernels it would launch.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use super::{Backend, Command, Description, Fence, Opaque, Queue, host_words};
use crate::compile::Compiled;
use crate::{Arch, Result, TensorMap, TensorMapSpec, WaveOrder};

const CAPACITY: usize = 80 << 30;
const ALIGNMENT: usize = 256;

/// Its memory is only addresses.
struct Survey {
    next_address: AtomicU64,
}

struct Idle;

pub(crate) fn open(arch: &'static Arch, sm_count: u32) -> (Box<dyn Backend>, Description) {
    let arch = crate::compile::within_reach(arch);
    let name = format!("survey of {}", arch.name);
    let description = Description { name, release: None, arch, sm_count, toolchain: None, guard_bytes: 0 };
    (Box::new(Survey { next_address: AtomicU64::new(ALIGNMENT as u64) }), description)
}

impl Backend for Survey {
    fn memory(&self) -> Result<(usize, usize)> {
        Ok((CAPACITY, CAPACITY))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        let take = || self.next_address.fetch_add(bytes.next_multiple_of(ALIGNMENT) as u64, Ordering::Relaxed);
        Ok((bytes <= CAPACITY).then(take))
    }

    unsafe fn release(&self, _address: u64) -> Result<()> {
        Ok(())
    }

    fn mapped_words(&self, count: usize) -> Result<(&'static [AtomicU32], u64)> {
        Ok(host_words(count))
    }

    fn load(&self, _entry: &str, _compiled: &Compiled) -> Result<Box<Opaque>> {
        Ok(Box::new(()))
    }

    fn queue(&'static self, _order: WaveOrder) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Idle))
    }

    fn tensor_map(&self, _spec: &TensorMapSpec) -> Option<Result<TensorMap>> {
        Some(Ok(TensorMap::NULL))
    }
}

impl Queue for Idle {
    unsafe fn upload(&self, _from: &[u8], _to: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _from: u64, to: &mut [u8]) -> Result<()> {
        to.fill(0);
        Ok(())
    }

    unsafe fn submit(&self, _command: Command<'_>) -> Result<()> {
        Ok(())
    }

    unsafe fn replay(&self, _graph: &Opaque) -> Result<()> {
        Ok(())
    }

    fn begin_capture(&self) -> Result<()> {
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<Opaque>> {
        Ok(Box::new(()))
    }

    fn record(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(Instant::now()))
    }

    fn wait(&self, _fence: &dyn Fence) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
